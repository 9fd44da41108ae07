"""A loaded model with its prefix cache and memory budget, as `serve` and `chat` use it."""

import secrets
from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..api import device_stream, make_request, run_to_end
from ..engine import MemoryBudget, Options, Request, Response, Scheduler, TooLong
from ..errors import MTPError
from ..loading.memory import default_memory_limit
from ..models import Target
from ..presets import Preset
from ..sampling import make_settings, spared_by_xtc
from ..vision import place_images, sees_images, tower_of, usable_images
from .history import with_paired_results
from .images import Message, take_images, with_notes
from .template import Prompt, Template
from .tools import Tool

ENDLESS = 2**24  # tokens, for a model that states no context


class Engine:
    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        cache_bytes: int,
        memory_limit: int | None = None,
        **disk: Any,
    ) -> None:
        self.model, self.tokenizer, self._target = model, tokenizer, Target(model)
        self.vocab_size = self._target.vocab_size
        limit = memory_limit or default_memory_limit()
        sample = make_request(self._target, tokenizer, [0, 0], {})
        self.memory = MemoryBudget(self._target, sample, limit, cache_bytes, **disk)
        self.cache = self.memory.prefix_cache
        self.template = Template(tokenizer, model.mtp.context_size)
        self._alone = self.scheduler(1)

    def context_size(self, preset: Preset) -> int | None:
        return min(filter(None, (self.model.mtp.context_size, preset.context_size)), default=None)

    @cached_property
    def sees_images(self) -> bool:
        return sees_images(self._target)

    def prompt(self, messages: list[Message], tools: list[Tool], kwargs: dict[str, Any]) -> Prompt:
        """`Template.chat`, for messages that may have images."""
        if files := take_images(messages)[1]:
            messages = with_notes(messages, usable_images(self._target, files))
            messages, files = take_images(with_paired_results(messages))  # in the prompt's order
        if not files:
            return self.template.chat(messages, tools, kwargs)
        tower_of(self._target)  # for this refusal, not that of a template which knows no images
        prompt = self.template.chat(messages, tools, kwargs)
        ids, images = place_images(self._target, prompt.ids, files)
        return Prompt(ids, [*map(images.moved, prompt.breakpoints)], prompt.thinking, images)

    def admit(self, prompt: Prompt, preset: Preset, parameters: dict[str, Any]) -> dict[str, Any]:
        """The keywords for `request`, or a refusal. It never waits for a running generation."""
        keywords = {"max_tokens": -1, "seed": secrets.randbits(63)} | preset.options | parameters
        keywords["penalty_start"] = len(prompt.ids)
        if keywords.get("xtc_probability"):
            keywords["xtc_special_tokens"] = spared_by_xtc(self.tokenizer)
        own = {"prefix_cache": self.cache, "images": prompt.images}
        options = Options.of(own | keywords)
        make_settings(options, self.vocab_size)
        size, length = self.context_size(preset), len(prompt.ids)
        if not length:
            raise MTPError("the prompt is empty; give it at least one token")
        if size and length >= size:
            raise TooLong.for_context(f"{length:,} tokens", size)
        # Clients say "no limit" with a number beyond the context, too.
        if not 0 < options.max_tokens < (size or ENDLESS) - length:
            options.max_tokens = (size or ENDLESS) - length
        self.memory.fit(length, options)
        return vars(options) | {"prefix_marks": prompt.breakpoints}

    def scheduler(self, parallel: int) -> Scheduler:
        return Scheduler(self._target, parallel, interactive=True, memory=self.memory)

    def request(self, prompt: Prompt, keywords: dict[str, Any]) -> Request:
        """Call on the thread that will run it."""
        return make_request(self._target, self.tokenizer, prompt.ids, keywords)

    def generate(self, prompt: Prompt, keywords: dict[str, Any]) -> Generator[Response, None, None]:
        """Run one request alone."""
        with mx.stream(stream := device_stream()):
            self._alone.add(self.request(prompt, keywords))
        try:
            with closing(run_to_end(self._alone, stream)) as outputs:
                yield from (response for _, response in outputs)
        finally:
            mx.clear_cache()

    def describe(self, preset: Preset) -> str:
        """The drafters and the context that a request with this preset's options would get."""
        prompt = Prompt([0])
        keywords = self.admit(prompt, preset, {"max_tokens": -1})
        request = self.request(prompt, keywords)
        names = ", ".join(request.drafters)
        drafts = f"drafts with {names} at depth {request.options.depth}" if names else "no drafts"
        size = self.context_size(preset)
        context = f"a context of {size:,} tokens" if size else "no stated context"
        fitting = 1 + keywords["max_tokens"]
        if fitting < (size or ENDLESS):
            context += f" (memory for about {fitting:,})"
        return f"{drafts}; {context}; {self._target.kernels.name} kernels"

    def try_out(self, preset: Preset) -> None:
        """Refuse now what this model cannot do with these options, and check its kernels."""
        prompt = Prompt([0])
        list(self.generate(prompt, self.admit(prompt, preset, {"max_tokens": 1})))
