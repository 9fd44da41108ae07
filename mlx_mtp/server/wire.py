"""A reply in OpenAI's shapes, whole or in chunks."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ..chat import Arguments, CallStart, Event, Reasoning, Text
from .planner import Plan
from .steps import Step

Json = dict[str, Any]


def event(data: Json) -> str:
    # In ASCII, since some clients split lines at characters such as U+2028.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Wire:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._chat = plan, plan.reply is not None
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": plan.model}
        self._begun, self._calls, self._offset = False, 0, 0

    def whole(self, steps: list[Step]) -> Json:
        choice, ending = self._choice(steps), steps[-1].ending
        assert ending is not None
        if self._chat:
            said = choice.pop("delta")
            for call in said.get("tool_calls", ()):
                del call["index"]
            choice["message"] = {"role": "assistant", "content": None if self._calls else ""} | said
        totals = {"usage": ending.usage, "timings": ending.timings}
        return self._object("chat.completion", [choice]) | totals

    def chunks(self, step: Step) -> Iterator[Json]:
        kind = "chat.completion.chunk"
        if self._chat and not self._begun:
            opening = {"delta": {"role": "assistant", "content": ""}}
            yield self._object(kind, [self._choice([]) | opening])
        self._begun = True
        if step.events or step.logprobs:
            yield self._object(kind, [self._choice([step._replace(ending=None)])])
        if ending := step.ending:
            last = self._object(kind, [self._choice([Step([], None, ending)])])
            if self._plan.fields.stream_options.include_usage:
                yield last
                last = self._object(kind, []) | {"usage": ending.usage}
            yield last | {"timings": ending.timings}

    def _object(self, chat_kind: str, choices: list[Json]) -> Json:
        kind = chat_kind if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, steps: list[Step]) -> Json:
        events = [event for step in steps for event in step.events]
        entries = [step.logprobs for step in steps if step.logprobs]
        ending = steps[-1].ending if steps else None
        choice: Json = {"index": 0, "finish_reason": ending and ending.reason}
        if not self._chat:
            text = "".join(event.text for event in events if isinstance(event, Text))
            return choice | {"text": text, "logprobs": self._columns(entries) if entries else None}
        delta: Json = {}
        for field, kind in (("reasoning_content", Reasoning), ("content", Text)):
            if text := "".join(event.text for event in events if isinstance(event, kind)):
                delta[field] = text
        if calls := self._call_deltas(events):
            delta["tool_calls"] = calls
        return choice | {"delta": delta, "logprobs": {"content": entries} if entries else None}

    def _call_deltas(self, events: list[Event]) -> list[Json]:
        deltas: list[Json] = []
        for event in events:
            if isinstance(event, CallStart):
                self._calls += 1
                names = {"index": self._calls - 1, "id": f"call_{secrets.token_hex(12)}"}
                function = {"name": event.name, "arguments": ""}
                deltas.append(names | {"type": "function", "function": function})
            elif isinstance(event, Arguments):
                deltas = deltas or [{"index": self._calls - 1, "function": {"arguments": ""}}]
                deltas[-1]["function"]["arguments"] += event.text
        return deltas

    def _columns(self, entries: list[Json]) -> Json:
        """Log-probabilities as the older route has them."""
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in reversed(entry["top_logprobs"])}
                for entry in entries
            ],
            "text_offset": offsets,
        }
