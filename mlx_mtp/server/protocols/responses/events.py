"""Writes a response's output items, and the events that build them."""

import time
from itertools import count
from typing import Any

from ....chat import CallEnd, CallStart, Event, Reasoning, Text
from ...failures import Failure
from ...fields import read_fields
from ...output import Ending, Output
from ...planner import Plan
from ..base import Json, Protocol, new_id, pack_reasoning
from ..openai_types import CustomInput, call_text
from .input import ResponsesFields, read_request
from .store import Store

# For each type of item: the name of its text's events, and the field that holds that text.
_TEXTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class Responses(Protocol):
    def __init__(self, store: Store, body: bytes) -> None:
        self._store, self._fields = store, read_fields(ResponsesFields, body)
        previous = self._fields.previous_response_id
        self._inputs = [
            *(store.get(previous).items if previous else ()),
            *store.resolve(self._fields.input),
        ]
        request, self._tools = read_request(self._fields, self._inputs)
        super().__init__(request)
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._item: Json | None = None
        self._holder: Json = {}  # the open item, or its one content part
        self._custom: CustomInput | None = None
        self._logprobs: list[Json] = []  # of tokens whose text has not been sent yet
        fields, self._announced = self._fields, False
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": fields.model or "",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "max_output_tokens": fields.generation.get("max_tokens"),
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
        }
        echoed = "instructions", "tools", "tool_choice", "previous_response_id", "store", "metadata"
        self._response |= {name: getattr(fields, name) for name in echoed}

    def begin(self, plans: list[Plan]) -> None:
        keywords = plans[0].keywords
        sampling = {"temperature": keywords["temp"], "top_p": keywords["top_p"] or 1}
        self._response |= {"model": plans[0].model} | sampling
        self.keep_alive()

    def keep_alive(self) -> None:
        """An event, since a comment does not reset the idle timer of a client such as Codex."""
        if not self._announced:
            self._announced = True
            self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)

    def add(self, output: Output) -> None:
        if output.report and "prompt_progress" in output.report:
            self._emit("response.in_progress", response=self._response, **output.report)
        self._logprobs += [output.logprobs] if output.logprobs else []
        for event in output.events:
            self._add_event(event)
        if output.ending:
            self._end(output.ending)

    def whole(self) -> Json:
        return self._response

    def fail(self, failure: Failure) -> None:
        self.keep_alive()
        code = "server_error" if failure.status >= 500 else failure.code or "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(failure)}}
        self._emit("response.failed", response=self._response)

    def _add_event(self, event: Event) -> None:
        kind = self._item["type"] if self._item else None
        if isinstance(event, Reasoning):
            if kind != "reasoning":
                item = {"type": "reasoning", "id": new_id("rs_"), "summary": []}
                self._open(item, {"type": "reasoning_text"})
            self._write(event.text)
        elif isinstance(event, Text):
            if kind != "message":
                item = {"type": "message", "id": new_id("msg_"), "role": "assistant"}
                self._open(item, {"type": "output_text", "annotations": [], "logprobs": []})
            self._write(event.text, logprobs=self._logprobs)
            self._holder["logprobs"] += self._logprobs
        elif isinstance(event, CallStart):
            self._open_call(event.name)
        else:
            if text := call_text(event, self._custom):
                self._write(text)
            if isinstance(event, CallEnd):
                self._close("completed")
        self._logprobs = []

    def _open_call(self, called: str) -> None:
        tool = self._tools.get(called)
        self._custom = CustomInput() if tool and tool.custom else None
        kind, prefix = ("custom_tool_call", "ctc_") if self._custom else ("function_call", "fc_")
        item = {"type": kind, "id": new_id(prefix), "call_id": new_id("call_")}
        item |= {"name": tool.name if tool else called, _TEXTS[kind][1]: ""}
        self._open(item | ({"namespace": tool.namespace} if tool and tool.namespace else {}))

    def _open(self, item: Json, part: Json | None = None) -> None:
        self._close("completed")
        self._item = item = item | {"status": "in_progress"} | ({"content": []} if part else {})
        self._emit("response.output_item.added", output_index=len(self._output), item=item)
        self._holder = part | {"text": ""} if part else item
        if part:
            item["content"].append(self._holder)
            self._emit_for_item("response.content_part.added", part=self._holder)

    def _write(self, text: str, **more: Any) -> None:
        assert self._item
        name, key = _TEXTS[self._item["type"]]
        self._holder[key] += text
        self._emit_for_item(f"{name}.delta", delta=text, **more)

    def _close(self, status: str) -> None:
        if not (item := self._item):
            return
        name, key = _TEXTS[item["type"]]
        item["status"] = status
        if item["type"] == "reasoning":  # even unasked, since some clients send back nothing else
            item["encrypted_content"] = pack_reasoning(self._holder[key])
        # Agents run a call as soon as it is done, and a custom tool's cut input would look whole.
        if status == "completed" or "call_id" not in item:
            done = {k: self._holder[k] for k in (key, "logprobs", "name") if k in self._holder}
            self._emit_for_item(f"{name}.done", **done)
            if "content" in item:
                self._emit_for_item("response.content_part.done", part=self._holder)
            self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item = None

    def _end(self, ending: Ending) -> None:
        status = "incomplete" if ending.reason == "length" else "completed"
        self._close(status)
        usage = {
            "input_tokens": ending.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": ending.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": ending.output_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": ending.prompt_tokens + ending.output_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "usage": usage, "incomplete_details": details}
        if self._fields.store:
            self._store.add(self._response, self._inputs)
        self._emit(f"response.{status}", response=self._response)

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        assert self._item
        where = {"item_id": self._item["id"], "output_index": len(self._output)}
        self._emit(
            kind, **where, **({"content_index": 0} if "content" in self._item else {}), **fields
        )

    def _emit(self, kind: str, **fields: Any) -> None:
        self.send({"type": kind, "sequence_number": next(self._numbers)} | fields)
