"""Stock mlx-lm behind HTTP. Its own server takes no token ids, and reports no timings.

python -m mlx_mtp.bench.engines.stock DEVICE SETUP --host HOST --port PORT
"""

import json
import sys
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from ...device import use_device

if __name__ == "__main__":
    use_device(sys.argv[1])
    # transformers imports PyTorch wherever it finds it, which would count as this engine's memory.
    sys.modules["torch"] = None  # type: ignore[assignment]

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generation_stream
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from ...errors import MTPError, first_line
from ...loading.memory import evaluate_gradually
from ...loading.target import load_target, load_tokenizer
from ...options import in_groups
from ...sampling import PROCESSOR_KEYWORDS, SAMPLER_KEYWORDS

Json = dict[str, Any]


class Stock:
    """With `seconds`, a reply is cut short once it has been decoded for so long."""

    def __init__(self, loading: Json, depth: int, seconds: float | None) -> None:
        path, trust = Path(loading["model"]), loading["trust_remote_code"]
        # mlx-lm's own modules, from a GGUF too, which its loader does not read.
        self._model, config = load_target(path, None, loading["adapter_path"], trust)
        self._tokenizer = load_tokenizer(path, config, None, trust)
        evaluate_gradually(self._model)
        self._seconds, self._drafting = seconds, {}
        if depth:
            draft, _ = load_target(Path(loading["draft_model"]), None, None, trust)
            self._drafting = {"draft_model": draft, "num_draft_tokens": depth}

    def run(self, prompts: list[Any], max_tokens: int, ends: list[int], options: Json) -> Any:
        def take(names: Sequence[str]) -> Json:
            return {name: options[name] for name in names if name in options}

        if "logit_bias" in options:
            options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
        mx.random.seed(options["seed"] % 2**64)
        options = take(in_groups("cache")) | {
            "sampler": make_sampler(**take(SAMPLER_KEYWORDS)),
            "logits_processors": make_logits_processors(**take(PROCESSOR_KEYWORDS)),
            "max_tokens": max_tokens,
            **self._drafting,
        }
        several = len(prompts) > 1
        replies = self._batch(prompts, ends, options) if several else self._one(prompts[0], options)
        mx.synchronize(generation_stream)  # or a queued pass would run in the next engine's time
        return replies

    def _one(self, prompt: list[int], options: Json) -> list[Json]:
        began, arrivals, tokens = time.perf_counter(), [], []
        for response in mlx_lm.stream_generate(self._model, self._tokenizer, prompt, **options):
            tokens.append(response.token)
            arrivals.append(time.perf_counter())
            if self._seconds and arrivals[-1] - arrivals[0] > self._seconds:
                break
        return [_reply(prompt, tokens, arrivals[0] - began, arrivals[-1] - arrivals[0])]

    def _batch(self, prompts: list[list[int]], ends: list[int], options: Json) -> list[Json]:
        if options.get("kv_bits"):
            raise MTPError("mlx-lm's batches cannot quantise the KV cache, so leave out mlx-lm")
        options |= {"completion_batch_size": len(prompts), "return_token_ids": True}
        result = mlx_lm.batch_generate(self._model, self._tokenizer, prompts, **options)
        seconds = result.stats.prompt_time, result.stats.generation_time
        # The result leaves out a reply's end token, which every other count includes.
        replies = ((ids + ends[:1])[: options["max_tokens"]] for ids in result.token_ids)
        return [_reply(*pair, *seconds) for pair in zip(prompts, replies, strict=True)]


def _reply(prompt: list[int], tokens: list[int], prefill: float, decode: float) -> Json:
    timings: Json = {"prompt_n": len(prompt), "prompt_ms": 1000 * prefill}
    timings |= {"predicted_n": len(tokens), "predicted_ms": 1000 * decode}
    return {"timings": timings | {"tokens": tokens, "peak_bytes": mx.get_peak_memory()}}


def main(setup: str, host: str, port: str) -> None:
    stock = Stock(**json.loads(setup))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send(200, {})

        def do_POST(self) -> None:
            job = self.rfile.read(int(self.headers["Content-Length"]))
            try:
                self._send(200, stock.run(**json.loads(job)))
            except Exception as error:  # any failure is the run's, which the client records
                self._send(500, {"error": {"message": first_line(error)}})

        def _send(self, status: int, reply: Any) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    HTTPServer((host, int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[2::2])
