"""Runs a plan on the model's thread. What it yields holds no array, so any thread can use it."""

import logging
import time
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..chat import Event, Text, summary
from ..engine import Response
from .planner import Plan, Planner

log = logging.getLogger(__name__)

IMPOSSIBLE = -9999.0  # OpenAI's log-probability where JSON would need an infinity


class Ending(NamedTuple):
    reason: str
    usage: dict[str, Any]
    timings: dict[str, Any]


class Step(NamedTuple):
    """What one token adds."""

    events: list[Event]
    logprobs: dict[str, Any] | None
    ending: Ending | None


class Steps:
    """Follows one request's responses."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._planner, self.plan, self._thought = planner, plan, 0

    def of(self, response: Response) -> Step:
        plan, reply, text, reason = (
            self.plan,
            self.plan.reply,
            response.text,
            response.finish_reason,
        )
        self._thought += reply is not None and reply.thinking
        events: list[Event] = reply.add(text, reason) if reply else [Text(text)] if text else []
        if reply and reply.ended:
            reason = "length" if reply.incomplete else "stop" if reply.stop else reason or "stop"
        logprobs, ends = None, self._planner.engine.tokenizer.eos_token_ids
        if plan.top_logprobs is not None and response.token not in ends:
            logprobs = _logprobs(self._planner, response, plan.top_logprobs)
        if not reason:
            return Step(events, logprobs, None)
        reason = "tool_calls" if reply and reply.calls and reason == "stop" else reason
        log.info("%s %s: %s; %s", time.strftime("%X"), plan.model, summary(response), reason)
        ending = Ending(reason, _usage(response, self._thought), _timings(response))
        return Step(events, logprobs, ending)


def _logprobs(planner: Planner, response: Response, count: int) -> dict[str, Any]:
    row, ids = response.logprobs, mx.array([response.token], mx.uint32)
    if count:
        ids = mx.concatenate([ids, mx.argpartition(-row, count - 1)[:count]])
    entries: list[dict[str, Any]] = []
    for token, value in zip(np.array(ids).tolist(), np.array(row[ids]).tolist(), strict=True):
        data = planner.vocabulary.table.decode_bytes([token])
        text = data.decode(errors="replace")
        entries.append({"token": text, "logprob": max(IMPOSSIBLE, value), "bytes": list(data)})
    return entries[0] | {"top_logprobs": sorted(entries[1:], key=lambda entry: -entry["logprob"])}


def _usage(last: Response, thought: int) -> dict[str, Any]:
    return {
        "prompt_tokens": last.prompt_tokens,
        "completion_tokens": last.generation_tokens,
        "total_tokens": last.prompt_tokens + last.generation_tokens,
        "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": thought},
    }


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
