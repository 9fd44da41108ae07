"""What OpenAI's chat and text completions share: choices, chunks and usage."""

import time
from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from ..fields import MAX_CHOICES, Fields, Parameters
from ..output import Ending, Output
from ..planner import Plan
from .base import Json, Protocol, new_id

_DETAILS = "reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"


class _StreamOptions(Fields):
    include_usage: bool = False


class ChoicesFields(Parameters):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = Field(
        1, validation_alias=AliasChoices("n", "n_cmpl")
    )
    stream_options: _StreamOptions = _StreamOptions()


class Choices(Protocol):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    no_text: ClassVar[Json]  # a choice of a chunk that adds nothing
    fields: ChoicesFields

    @abstractmethod
    def add_to_choice(self, output: Output) -> Json | None:
        """Records an output, and returns what it adds to its choice, if anything."""

    @abstractmethod
    def whole_choice(self, index: int) -> Json: ...

    def begin(self, plans: list[Plan]) -> None:
        self._head = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": plans[0].model,
        }
        self._count = len(plans)
        self._endings: dict[int, Ending] = {}

    def add(self, output: Output) -> None:
        if (added := self.add_to_choice(output)) or output.report:
            self.send(self.chunk(output.choice, added or self.no_text) | (output.report or {}))
        if not output.ending:
            return
        self._endings[output.choice] = output.ending
        last = self.chunk(output.choice, self.no_text | {"finish_reason": output.ending.reason})
        finished = len(self._endings) == self._count
        if finished and self.fields.stream_options.include_usage:
            self.send(last)
            last = last | {"choices": [], "usage": self._usage()}
        self.send(last | {"timings": output.ending.timings})
        if finished:
            self.send("[DONE]")

    def whole(self) -> Json:
        choices = [
            {"index": index, "finish_reason": ending.reason} | self.whole_choice(index)
            for index, ending in sorted(self._endings.items())
        ]
        totals = {"usage": self._usage(), "timings": self._endings[0].timings}
        return self._head | {"object": self.whole_object, "choices": choices} | totals

    def chunk(self, index: int, added: Json) -> Json:
        choice = {"index": index, "finish_reason": None, "logprobs": None} | added
        return self._head | {"object": self.chunk_object, "choices": [choice]}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        endings = self._endings.values()
        firsts = [self._endings[index] for index in range(0, self._count, self.fields.n)]
        read, written = sum(e.prompt_tokens for e in firsts), sum(e.output_tokens for e in endings)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(e.cached_tokens for e in firsts)},
            "completion_tokens_details": {
                name: sum(getattr(ending, name) for ending in endings) for name in _DETAILS
            },
        }
