"""Drives a scheduler step by step."""

from collections import defaultdict

from mlx_mtp.api import make_request
from mlx_mtp.engine import PLAIN, Controller, Scheduler
from mlx_mtp.models import Target


class NeverDrafts(Controller):
    """As when the controller finds that drafts do not pay."""

    def choose(self, requests):
        return [PLAIN] * len(super().choose(requests))


class Batch:
    """A scheduler, and each request's responses and error."""

    def __init__(self, loaded, size=4, **options):
        self.target, self.tokenizer = Target(loaded[0]), loaded[1]
        self.scheduler = Scheduler(self.target, size, **options)
        self.responses, self.errors = defaultdict(list), {}

    def add(self, prompt, max_tokens=12, **keywords):
        keywords = {"max_tokens": max_tokens, "depth": 3, "drafter": "mtp"} | keywords
        request = make_request(self.target, self.tokenizer, prompt, keywords)
        self.scheduler.add(request)
        return request

    def step(self, hang_up=lambda: False):
        """`hang_up` says after each token whether its request is closed there and then."""
        for request, response in self.scheduler.step():
            if isinstance(response, Exception):
                self.errors[request] = response
            else:
                self.responses[request].append(response)
                if hang_up():
                    request.close()

    def finish(self):
        while self.scheduler.busy:
            self.step()

    def tokens(self, request):
        return [response.token for response in self.responses[request]]
