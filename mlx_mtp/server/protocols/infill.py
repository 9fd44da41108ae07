"""llama.cpp's code completion: `POST /infill`."""

from contextlib import suppress
from functools import reduce
from operator import getitem

from pydantic import Field

from ...chat import Text
from ..fields import MAX_MESSAGES, Fields, TextParameters, read_fields
from ..infill import Gap
from ..output import Output
from ..parameters import request_schema
from ..planner import Plan
from ..request import CompletionRequest
from .base import Json, Protocol


class _File(Fields):
    text: str
    filename: str = "tmp"


class _Fields(TextParameters):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = Field([], max_length=MAX_MESSAGES)
    prompt: str = ""
    response_fields: list[str] = Field([], max_length=256)


class Infill(Protocol):
    def __init__(self, body: bytes) -> None:
        self._fields = fields = read_fields(_Fields, body)
        files = [(file.filename, file.text) for file in fields.input_extra]
        gap = Gap(fields.input_prefix, fields.input_suffix, fields.prompt, files)
        super().__init__(CompletionRequest(fields, [gap], True, request_schema(fields), None, 1))
        self._content = ""

    def begin(self, plans: list[Plan]) -> None:
        self._reply: Json = {"index": 0, "model": plans[0].model, "truncated": plans[0].truncated}

    def add(self, output: Output) -> None:
        text = "".join(event.text for event in output.events if isinstance(event, Text))
        self._content += text
        if text or output.report:
            self.send({"index": 0, "content": text, "stop": False} | (output.report or {}))
        if ending := output.ending:
            stop_type = "eos" if ending.at_end_token else "word"
            self._reply |= {
                "content": "" if self.stream else self._content,
                "stop": True,
                "stop_type": "limit" if ending.reason == "length" else stop_type,
                "has_new_line": "\n" in self._content,
                "tokens_evaluated": ending.prompt_tokens,
                "tokens_predicted": ending.output_tokens,
                "tokens_cached": ending.prompt_tokens + ending.output_tokens - 1,
                "timings": ending.timings,
            }
            self.send(self.whole())

    def whole(self) -> Json:
        """`response_fields` picks values by their paths, such as `timings/prompt_n`."""
        picked = {}
        for path in self._fields.response_fields:
            with suppress(KeyError, TypeError):
                picked[path] = reduce(getitem, path.split("/"), self._reply)
        return picked if self._fields.response_fields else self._reply
