"""The process behind `MlxEngine`. It answers each line of JSON with one: [error, answer]."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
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

import mlx_mtp

from ...engine import Stats
from ...errors import MTPError, first_line
from ...loading.memory import evaluate_gradually, weight_bytes
from ...loading.target import load_target, load_tokenizer
from ...sampling.settings import PROCESSOR_KEYWORDS, SAMPLER_KEYWORDS
from ..curve import measure_curve
from ..results.row import OURS
from .base import Job, Outcome


class Worker:
    def __init__(self, engine: str, path: str, depth: int | str, **loading: Any) -> None:
        self._depth, self._ours = depth, engine == OURS
        self._library: Any = mlx_mtp if self._ours else mlx_lm
        if self._ours:
            self.model, self.tokenizer = mlx_mtp.load(path, **loading)
            attachment = self.model.mtp
            drafters = [attachment.head, attachment.block, attachment.draft_model]
        else:
            draft, trust = loading.pop("draft_model", None), loading["trust_remote_code"]
            self.model, self.tokenizer = _load_stock(path, **loading)
            drafters = [_load_stock(draft, trust)[0]] if draft else []
        self._drafters = list(filter(None, drafters))

    def facts(self) -> dict[str, Any]:
        notes = []
        if self._ours and self._depth and not self._drafters:
            notes.append(f"mlx_mtp drafted by n-grams only: {self.model.mtp.why_no_head}.")
        if self._ours and self.model.mtp.kernels.name == "stock":
            notes.append("mlx_mtp ran without its kernels; 'mlx_mtp doctor' says why.")
        size = sum(map(weight_bytes, (self.model, *self._drafters)))
        return {"weight_bytes": size, "notes": notes}

    def run(self, **fields: Any) -> dict[str, Any]:
        job = Job(**fields)
        keywords = self._keywords(job.options)
        mx.reset_peak_memory()
        outcome = (
            self._stream(job, keywords) if len(job.prompts) == 1 else self._batch(job, keywords)
        )
        mx.synchronize(generation_stream)  # or a queued pass would run in the next engine's time
        outcome.mlx_peak_bytes = mx.get_peak_memory()
        return asdict(outcome)

    def _stream(self, job: Job, keywords: dict[str, Any]) -> Outcome:
        progress, arrivals, reply = list[float](), list[float](), []
        # Both libraries make the last of these calls when the first token is known.
        keywords["prompt_progress_callback"] = lambda *_: progress.append(time.perf_counter())
        arguments = self.model, self.tokenizer, job.prompts[0], job.max_tokens
        began = time.perf_counter()
        for response in self._library.stream_generate(*arguments, **keywords):
            reply.append(response.token)
            arrivals.append(time.perf_counter())
        known = progress[-1] if progress else arrivals[0]  # mlx-lm's drafting reports no progress
        # We hold the first token back while the next pass is queued: both clocks count that time.
        outcome = Outcome([reply], arrivals[0] - began, arrivals[-1] - known)
        stats: Stats = getattr(response, "stats", Stats("stock"))
        outcome.drafted, outcome.accepted = stats.drafted, stats.accepted
        outcome.acceptance = stats.kept_by_position
        return outcome

    def _batch(self, job: Job, keywords: dict[str, Any]) -> Outcome:
        if not self._ours and keywords.get("kv_bits"):
            raise MTPError("mlx-lm's batches cannot quantise the KV cache; leave out mlx-lm")
        keywords |= {"max_tokens": job.max_tokens, "completion_batch_size": len(job.prompts)}
        began = time.perf_counter()
        result = self._library.batch_generate(
            self.model, self.tokenizer, job.prompts, return_token_ids=True, **keywords
        )
        seconds, prefill = time.perf_counter() - began, result.stats.prompt_time
        # The result leaves out a reply's end token, which every other count includes.
        replies = [(ids + job.ends[:1])[: job.max_tokens] for ids in result.token_ids]
        return Outcome(replies, prefill, seconds - prefill)

    def curve(self, options: dict[str, Any]) -> list[tuple[int, float]]:
        curve = measure_curve(self.model, 5, options.get("kv_bits"))
        mx.clear_cache()
        return [(tokens, round(ms, 2)) for tokens, ms in curve.ms.items()]

    def _keywords(self, options: dict[str, Any]) -> dict[str, Any]:
        if "logit_bias" in options:
            options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
        if not (self._ours and self._depth):
            options.pop("drafter", None)
        if self._ours:
            return options | {"depth": self._depth}
        if self._drafters:
            options |= {"draft_model": self._drafters[0], "num_draft_tokens": self._depth}

        def take(names: tuple[str, ...]) -> dict[str, Any]:
            return {name: options.pop(name) for name in names if name in options}

        mx.random.seed(options.pop("seed") % 2**64)
        options["sampler"] = make_sampler(**take(SAMPLER_KEYWORDS))
        options["logits_processors"] = make_logits_processors(**take(PROCESSOR_KEYWORDS))
        return options


def _load_stock(path: str, trust_remote_code: bool, adapter_path: str | None = None) -> Any:
    """mlx-lm's own modules and tokenizer, from a GGUF too, which its loader does not read."""
    model, config = load_target(Path(path), None, adapter_path, trust_remote_code)
    evaluate_gradually(model)
    return model, load_tokenizer(Path(path), config, None, trust_remote_code)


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
