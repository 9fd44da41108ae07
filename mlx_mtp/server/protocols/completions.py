"""OpenAI's text completions: `POST /v1/completions`."""

from collections import defaultdict
from typing import Any, ClassVar

from ...chat import Text
from ..failures import bad_field
from ..fields import MAX_CHOICES, TextParameters, Top, read_fields
from ..infill import Gap
from ..output import Output
from ..parameters import request_schema
from ..request import CompletionRequest, Echo
from .base import Json
from .choices import Choices, ChoicesFields


class _Fields(ChoicesFields, TextParameters):
    prompt: Any
    suffix: str = ""
    add_special_tokens: bool = True
    logprobs: Top | None = None
    echo: bool = False
    only_echo: bool

    @classmethod
    def prepared(cls, given: dict[str, Any]) -> dict[str, Any]:
        """To score a text, a client asks for its echo and no token. One is made, and dropped."""
        only = given.get("echo") is True and given.get("max_tokens") == 0
        return super().prepared(given | {"only_echo": only} | ({"max_tokens": 1} if only else {}))


class Completions(Choices):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    no_text: ClassVar[Json] = {"text": ""}

    def __init__(self, body: bytes) -> None:
        self.fields = fields = read_fields(_Fields, body)
        prompts, schema = _prompts(fields.prompt), request_schema(fields)
        if len(prompts) * fields.n > MAX_CHOICES:
            raise bad_field(
                "prompt", f"it asks for over {MAX_CHOICES} choices; send fewer at a time"
            )
        if fields.echo and fields.suffix:
            raise bad_field("echo", "it cannot go with a suffix; leave out one of them")
        texts = [Gap(prompt, fields.suffix) if fields.suffix else prompt for prompt in prompts]
        echo: Echo = "only" if fields.only_echo else "first" if fields.echo else None
        super().__init__(
            CompletionRequest(
                fields, texts, fields.add_special_tokens, schema, fields.logprobs, fields.n, echo
            )
        )
        self._texts: dict[int, str] = defaultdict(str)
        self._entries: dict[int, list[Json]] = defaultdict(list)

    def add_to_choice(self, output: Output) -> Json | None:
        text = "".join(event.text for event in output.events if isinstance(event, Text))
        self._texts[output.choice] += text
        if not (new := [*output.prompt_logprobs, *filter(None, [output.logprobs])]):
            return {"text": text} if text else None
        entries = self._entries[output.choice]
        for entry in new:
            offset = entries[-1]["offset"] + len(entries[-1]["token"]) if entries else 0
            entries.append(entry | {"offset": offset})
        return {"text": text, "logprobs": _columns(entries[-len(new) :])}

    def whole_choice(self, index: int) -> Json:
        entries = self._entries[index]
        return {"text": self._texts[index], "logprobs": _columns(entries) if entries else None}


def _prompts(given: Any) -> list[str | list[int]]:
    def is_prompt(each: Any) -> bool:
        return isinstance(each, str) or (
            isinstance(each, list) and all(type(t) is int for t in each)
        )

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise bad_field("prompt", "send a text or a list of token ids, or a list of those")


def _columns(entries: list[Json]) -> Json:
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in reversed(entry["top_logprobs"])}
            if entry["logprob"] is not None
            else None
            for entry in entries
        ],
        "text_offset": [entry["offset"] for entry in entries],
    }
