"""The process behind `MlxEngine`. It answers each line of JSON with one: [error, answer]."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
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

from ...api import stream_generate
from ...engine import Stats
from ...errors import first_line
from ...loading.load import load
from ...loading.memory import weight_bytes
from ...sampling.settings import PROCESSOR_KEYWORDS, SAMPLER_KEYWORDS
from ..curve import measure_curve
from .base import Outcome


class Worker:
    def __init__(self, folder: str, depth: int | str | None, **loading: Any) -> None:
        self.depth = depth
        config = {"trust_remote_code": loading["trust_remote_code"]}
        loader = mlx_lm.load if depth is None else load
        self.model, self.tokenizer = loader(folder, config, **loading)

    def facts(self) -> dict[str, Any]:
        size, notes = weight_bytes(self.model), []
        if ours := getattr(self.model, "mtp", None):
            size += 0 if ours.head is None else weight_bytes(ours.head)
            if self.depth and ours.head is None:
                notes.append(f"mlx_mtp drafted by n-grams only: {ours.why_no_head}.")
            if ours.kernels.name == "stock":
                notes.append("mlx_mtp ran without its kernels; 'mlx_mtp doctor' says why.")
        return {"weight_bytes": size, "notes": notes}

    def run(self, ids: list[int], tokens: int, options: dict[str, Any]) -> dict[str, Any]:
        if "logit_bias" in options:
            options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
        marks, arrivals, written = list[float](), list[float](), []
        # Both libraries make the last of these calls when the first token is known.
        options["prompt_progress_callback"] = lambda *_: marks.append(time.perf_counter())
        responses = self._responses(ids, tokens, options)
        mx.reset_peak_memory()
        began = time.perf_counter()
        for response in responses:
            written.append(response.token)
            arrivals.append(time.perf_counter())
        mx.synchronize(generation_stream)  # or a queued pass would run in the next engine's time
        # We hold the first token back while the next pass is queued: both clocks count that time.
        outcome = Outcome(written, arrivals[0] - began, arrivals[-1] - marks[-1])
        outcome.mlx_peak_bytes = mx.get_peak_memory()
        stats: Stats = getattr(response, "stats", Stats("stock"))
        outcome.drafted, outcome.accepted = stats.drafted, stats.accepted
        outcome.acceptance = stats.kept_by_position
        return asdict(outcome)

    def curve(self, options: dict[str, Any]) -> list[tuple[int, float]]:
        curve = measure_curve(self.model, 5, options.get("kv_bits"))
        mx.clear_cache()
        return [(tokens, round(ms, 2)) for tokens, ms in curve.ms.items()]

    def _responses(self, ids: list[int], tokens: int, options: dict[str, Any]) -> Iterator[Any]:
        if not self.depth:
            options.pop("drafter", None)
        arguments = self.model, self.tokenizer, ids, tokens
        if self.depth is not None:
            return stream_generate(*arguments, depth=self.depth, **options)

        def take(names: tuple[str, ...]) -> dict[str, Any]:
            return {name: options.pop(name) for name in names if name in options}

        mx.random.seed(options.pop("seed") % 2**64)
        options["sampler"] = make_sampler(**take(SAMPLER_KEYWORDS))
        options["logits_processors"] = make_logits_processors(**take(PROCESSOR_KEYWORDS))
        return mlx_lm.stream_generate(*arguments, **options)


def _answers() -> Iterator[Any]:
    worker = Worker(**json.loads(sys.argv[2]))
    yield worker.facts()
    for verb, arguments in map(json.loads, sys.stdin):
        yield getattr(worker, verb)(**arguments)


def main() -> None:
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)  # whatever a library prints goes to the log
        try:
            for answer in _answers():
                print(json.dumps([None, answer]), file=parent, flush=True)
        except Exception as error:  # any failure is the cell's, which the parent records
            print(json.dumps([first_line(error), None]), file=parent)


if __name__ == "__main__":
    main()
