"""Runs `mlx_mtp serve` in a process of its own, on loopback.

As a script it is the command, with a model that obeys the orders below when a prompt holds one.
"""

import http.client
import json
import math
import re
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

SLOW, FAIL = "@slow@", "@fail@"  # a pause before each chunk of the prompt; an error at token 3
STUCK, OVERFLOW = "@stuck@", "@overflow@"  # planning that never ends; logits that are not finite
HOLD = "hold"  # a model does not finish loading while its folder has this file


def say(text):
    return f"@say {text.encode().hex()}@"


class Server:
    def __init__(self, process, log, key):
        import openai

        self.process, self.log = process, log
        self.port = int(self.wait_for(r"Serving .* at http://127\.0\.0\.1:(\d+)/v1")[1])
        url = f"http://127.0.0.1:{self.port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}

    def wait_for(self, pattern, after=0):
        """A match in the log, beyond its first `after` characters."""
        while not (found := re.search(pattern, self.log.read_text()[after:])):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.02)
        return found

    def chat(self, messages, **fields):
        messages = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        )
        return self.client.chat.completions.create(messages=messages, **{"model": "", **fields})

    def complete(self, prompt, **fields):
        with warnings.catch_warnings(action="ignore"):  # OpenAI has deprecated this route
            return self.client.completions.create(prompt=prompt, **{"model": "", **fields})

    def send(self, body=None, path="/v1/chat/completions", method=None, headers=None):
        """A connection with a request on it, for what the client library would not send."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {k: v for k, v in (self._headers | (headers or {})).items() if v is not None}
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def raw(self, *request, **more):
        response = self.send(*request, **more).getresponse()
        response.text = response.read().decode()
        return response


@contextmanager
def serving(folder, *flags, key="none", model=True):
    log = Path(folder, "server.log")
    command = [sys.executable, __file__, "serve", *["--model", folder] * model, "--port", 0, *flags]
    with log.open("w") as errors:
        process = subprocess.Popen(list(map(str, command)), stderr=errors)
    try:
        yield Server(process, log, key)
    finally:
        process.kill()
        process.wait()


def _obeying(make_request):
    from scripted import forcing

    def obey(target, tokenizer, prompt, keywords):
        text, keywords = tokenizer.decode(prompt), dict(keywords)
        processors = keywords["logits_processors"] = [*keywords.get("logits_processors", ())]
        if scripts := re.findall(r"@say (\w*)@", text):
            reply = tokenizer.encode(bytes.fromhex(scripts[-1]).decode() + "<|end|>" * 2)
            processors.append(forcing(reply, prompt))
        if FAIL in text:
            processors.append(lambda seen, logits: logits if len(seen) < len(prompt) + 3 else 1 / 0)
        if OVERFLOW in text:
            processors.append(lambda seen, logits: logits * math.nan)
        if SLOW in text:
            report = keywords["prompt_progress_callback"]
            keywords["prompt_progress_callback"] = lambda *done: report(*done) or time.sleep(0.1)
        return make_request(target, tokenizer, prompt, keywords)

    return obey


def _held(admit):
    def held(engine, prompt, *others):
        while STUCK in engine.tokenizer.decode(prompt.ids[:99]) or (
            Path(engine.tokenizer.name_or_path, HOLD).exists()
        ):
            print("Held.", file=sys.stderr)
            time.sleep(0.05)
        return admit(engine, prompt, *others)

    return held


if __name__ == "__main__":
    sys.modules["torch"] = None  # or transformers would spend seconds on importing it
    from mlx_mtp.chat import engine
    from mlx_mtp.cli import main
    from mlx_mtp.server import output, routes

    engine.make_request, routes.KEEP_ALIVE = _obeying(engine.make_request), 0.05
    engine.Engine.admit = _held(engine.Engine.admit)
    output.PROGRESS_SECONDS = 0.05
    main()
