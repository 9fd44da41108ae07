"""Turns a request's tokens into events. An output holds no array, so any thread can use it."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..chat import Event, Text, summary
from ..engine import Response
from .planner import Plan, Planner

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5  # between the log's lines about one prefill
IMPOSSIBLE = -9999.0  # OpenAI's log-probability where JSON would need an infinity

Reason = Literal["stop", "length", "tool_calls"]


class Ending(NamedTuple):
    reason: Reason  # "length" also stands for a call that is not complete
    stop: str | None  # the stop string that ended a chat reply
    at_end_token: bool
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    timings: dict[str, Any]


class Output(NamedTuple):
    """What one token, or one chunk of the prompt, adds to one choice."""

    choice: int
    events: list[Event]
    logprobs: dict[str, Any] | None
    ending: Ending | None
    report: dict[str, Any] | None = None  # llama.cpp's `prompt_progress` or `timings`, if asked for
    prompt_logprobs: Sequence[dict[str, Any]] = ()  # with the first token, under `echo`


class OutputProcessor:
    """Follows one choice's responses, on the model's thread."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._planner, self.plan, self._reasoning_tokens = planner, plan, 0
        self._end_ids = {*planner.engine.tokenizer.eos_token_ids, *plan.end_ids}
        self.processed, self.speed = 0, 0.0  # tokens of the prompt, and tokens/s of the reply
        self._tokens = list[int]()
        self.scores_prompt = plan.echo is not None and plan.top_logprobs is not None
        self._scores = list[dict[str, Any]]()  # of the prompt's tokens after the first

    def score(self, position: int, logits: mx.array) -> None:
        """The request's `prompt_logits_callback`. After a preemption, chunks come again."""
        tokens = self.plan.prompt.ids[position + 1 : position + 1 + len(logits)]
        rows = nn.log_softmax(logits[: len(tokens)].astype(mx.float32))
        if tokens and not self._tokens:
            self._scores[position:] = self._logprobs(rows, tokens)

    def prefill_callback(self, put: Callable[[Output], None]) -> Callable[[int, int], None]:
        """The request's `prompt_progress_callback`, whose first call says what was cached."""
        cached, began, logged = 0, 0.0, 0.0

        def report(done: int, total: int) -> None:
            nonlocal cached, began, logged
            self.processed, now = done, time.monotonic()
            if not began:
                cached, began, logged = done, now, now
            if self.plan.return_progress:
                progress = {"total": total, "cache": cached, "processed": done}
                progress["time_ms"] = round(1000 * (now - began))
                put(Output(self.plan.choice, [], None, None, {"prompt_progress": progress}))
            if now - logged >= PROGRESS_SECONDS and cached < done < total:
                logged, speed = now, (done - cached) / (now - began)
                said = f"read {done:,} of {total:,} tokens ({done / total:.0%}) at {speed:,.0f}/s"
                log.info("%s %s: %s", time.strftime("%X"), self.plan.model, said)

        return report

    def process(self, response: Response) -> Output:
        plan, reply, logprobs = self.plan, self.plan.reply, None
        if limits := plan.line_limits:
            text = limits.add(response.text)
            if limits.reached:
                response.text, response.finish_reason = text, "length"
        events: list[Event] = [Text(response.text)] if response.text else []
        self._tokens.append(response.token)
        if reply:
            self._reasoning_tokens += reply.thinking
            events = reply.add(response.text, response.finish_reason)
        # Those who score a prompt take the last entry for the reply's, even if that is its end.
        if self.scores_prompt or (
            plan.top_logprobs is not None and response.token not in self._end_ids
        ):
            (logprobs,) = self._logprobs(response.logprobs[None], [response.token])
        ended = reply.ended if reply else response.finish_reason
        ending, report = self._ending(response) if ended else None, None
        self.speed = response.generation_tps
        if plan.timings_per_token:
            report = {"timings": _timings(response) | {"draft_depth": response.stats.last_depth}}
        output = Output(plan.choice, events, logprobs, ending, report)
        return self._after_echo(output) if len(self._tokens) == 1 else output

    def _after_echo(self, first: Output) -> Output:
        if (text := self.plan.echo) is None:
            return first
        if self.plan.only_echo and first.ending:
            ending = first.ending._replace(reason="length", output_tokens=0)
            first = first._replace(events=[], logprobs=None, ending=ending)
        tokenizer, opening = self._planner.engine.tokenizer, self.plan.prompt.ids[0]
        added = opening == tokenizer.bos_token_id and not text.startswith(tokenizer.bos_token)
        scores = self._scores
        if self.scores_prompt and not added:  # nothing foretells the first token
            scores = [self._entry(opening, None) | {"top_logprobs": []}, *scores]
        return first._replace(events=[Text(text), *first.events], prompt_logprobs=scores)

    def _logprobs(self, rows: mx.array, tokens: list[int]) -> list[dict[str, Any]]:
        """For each row of log-probabilities: its token's entry, with those of the likeliest."""
        ids, count = mx.array(tokens, mx.uint32)[:, None], self.plan.top_logprobs
        if count:
            ids = mx.concatenate([ids, mx.argpartition(-rows, count - 1)[:, :count]], axis=1)
        values = mx.maximum(mx.take_along_axis(rows, ids, axis=1), IMPOSSIBLE)
        entries = []
        for pairs in zip(np.array(ids).tolist(), np.array(values).tolist(), strict=True):
            own, *top = map(self._entry, *pairs)
            entries.append(own | {"top_logprobs": sorted(top, key=lambda one: -one["logprob"])})
        return entries

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        data = self._planner.vocabulary.table.decode_bytes([token])
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def _ending(self, last: Response) -> Ending:
        reply, stop = self.plan.reply, self.plan.reply.stop if self.plan.reply else None
        reason: Reason = "tool_calls" if reply and reply.calls else "stop"
        if (last.finish_reason == "length" and stop is None) or (reply and reply.incomplete):
            reason = "length"
        said = "an incomplete call" if reply and reply.incomplete else reason
        log.info("%s %s: %s; %s", time.strftime("%X"), self.plan.model, summary(last), said)
        counts = last.prompt_tokens, last.cached_tokens, last.generation_tokens
        timings = _timings(last) | (_stats(last, self._tokens) if self.plan.return_stats else {})
        at_end = last.token in self._end_ids
        predicted = _prediction_counts(self.plan.keywords["prediction"], self._tokens)
        return Ending(reason, stop, at_end, *counts, self._reasoning_tokens, *predicted, timings)


def _prediction_counts(prediction: Sequence[int], reply: list[int]) -> tuple[int, int]:
    """As OpenAI defines them: the prediction's tokens that appear in the reply, and the others.

    A token has appeared if it lies in a run of three that the reply has too.
    """
    size = min(3, len(prediction))

    def runs(tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        return zip(*(tokens[start:] for start in range(size)), strict=False)

    written = set(runs(reply))
    starts = (at for at, run in enumerate(runs(prediction)) if run in written)
    accepted = min(len(reply), len({at + n for at in starts for n in range(size)}))
    return accepted, len(prediction) - accepted


def _timings(last: Response) -> dict[str, Any]:
    """llama.cpp's."""
    timings: dict[str, Any] = {"cache_n": last.cached_tokens}
    for phase, count, speed in (
        ("prompt", last.prompt_tokens - last.cached_tokens, last.prompt_tps),
        ("predicted", last.generation_tokens, last.generation_tps),
    ):
        timings |= {f"{phase}_n": count, f"{phase}_ms": 1000 * count / speed}
        timings |= {f"{phase}_per_token_ms": 1000 / speed, f"{phase}_per_second": speed}
    return timings | {"draft_n": last.stats.drafted, "draft_n_accepted": last.stats.accepted}


def _stats(last: Response, tokens: list[int]) -> dict[str, Any]:
    """What `mlx_mtp compare` records, beyond llama.cpp's timings."""
    stats = last.stats
    ms = [(n, np.median([c.ms for c in stats.trace if len(c.drafts) == n])) for n in stats.depths]
    facts = {"tokens": tokens, "peak_bytes": mx.get_peak_memory(), "backend": stats.backend}
    drafts = {"draft_by_position": stats.kept_by_position, "cycle_ms": ms, "mtp_off": stats.mtp_off}
    return facts | drafts
