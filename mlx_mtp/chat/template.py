"""Turns messages into a prompt, and finds where the next prompts are likely to part from it."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..engine import TooLong
from ..errors import MTPError, first_line
from ..tokenizing import ChatEncoder, encode_raw, unescaped
from ..vision import PromptImages
from .history import History, calls_as_text, fitted, said, with_one_system, with_paired_results
from .images import IMAGE_MARK, Message, in_parts
from .tools import Tool, ToolStyle, in_words, with_plain_schema

# These steer the renderer rather than the template. One of them would replace the template.
_RESERVED = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_CHARACTERS_PER_TOKEN = 32  # a longer text is refused without the wait for its tokens
_HUGE, _PIECE = 2**20, 2**15  # bytes, and characters
_SPLIT_TOKENS = 32  # the most that a cut between two pieces is taken to add

_QUESTION = said("user", "\a")
# A tool whose schema has a word at two places that a template may skip.
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "a", "pattern": "innerword"}},
    "required": ["a"],
    "$defs": {"rootword": {"type": "string"}},
}
_PROBE = {
    "type": "function",
    "function": {"name": "probed", "description": "a", "parameters": _SCHEMA},
}


class Prompt(NamedTuple):
    ids: list[int]
    breakpoints: Sequence[int] = ()
    thinking: bool = False  # whether it ends by opening the reasoning
    images: PromptImages | None = None


class Template:
    def __init__(self, tokenizer: Any, context_size: int | None) -> None:
        self._tokenizer, self._context_size = tokenizer, context_size
        self._encoder = ChatEncoder(tokenizer)
        offered = self._try([_QUESTION], [_PROBE], {})
        self.takes_tools = tokenizer.has_tool_calling and "probed" in offered
        self._shows_schemas = "rootword" in offered and "innerword" in offered
        pictured = self._try([said("user", f"\a{IMAGE_MARK}\a")], [], {})
        self._image = pictured.partition("\a")[2].partition("\a")[0].strip()  # as it writes one
        call = {"id": "probed123", "function": {"name": "probed", "arguments": {"a": True}}}
        called = self._try(
            [_QUESTION, said("assistant", "") | {"tool_calls": [call]}], [_PROBE], {}
        )
        own = tokenizer.tool_call_start, tokenizer.tool_call_end, tokenizer.tool_parser
        self.tool_style = ToolStyle(*own, "\nTrue\n" in called) if self.takes_tools else ToolStyle()

    def chat(self, messages: History, tools: list[Tool], kwargs: dict[str, Any]) -> Prompt:
        """A last message from the assistant is the start of the reply."""
        if not self._tokenizer.has_chat_template:
            raise MTPError("this model has no chat template; use its instruction-tuned form")
        if reserved := _RESERVED & kwargs.keys():
            raise MTPError(f"{min(reserved)!r} is not a variable of the template; leave it out")
        kwargs = self._with_known_effort(self._encoder.escape(kwargs))
        messages, tools = self._shaped(messages, tools, kwargs)
        text = self._render(messages, tools, kwargs)
        ids, breakpoints = self.encode(text), []
        for other in _likely_changes(messages):
            if changed := self._try(other, tools, kwargs):
                breakpoints.append(self._tokens_before(text, len(_common(text, changed)), ids))
        opener = self._tokenizer.think_start
        return Prompt(ids, breakpoints, bool(opener) and text.rstrip().endswith(opener))

    def raw(self, text: str) -> list[int]:
        return encode_raw(self._tokenizer, self._not_too_long(text))

    def encode(self, text: str) -> list[int]:
        """The ids of a part of a prompt, with no BOS."""
        return self._encoder.encode(self._not_too_long(text))

    def literal(self, text: str) -> list[int]:
        """The ids of text as a message holds it, where no special token can be spelt."""
        return self.encode(self._encoder.escape(text))

    def _not_too_long(self, text: str) -> str:
        """Tokenising takes much memory, so a huge text is first counted piece by piece."""
        if not (size := self._context_size):
            return text
        if (length := len(unescaped(text))) > MAX_CHARACTERS_PER_TOKEN * size:
            raise TooLong.for_context(f"{length:,} characters", size)
        if len(text.encode(errors="replace")) > _HUGE:
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = (len(self._encoder.encode(piece)) - _SPLIT_TOKENS for piece in pieces)
            if any(total > size for total in accumulate(counts)):
                raise TooLong.for_context(f"over {size:,} tokens", size)
        return text

    def _shaped(
        self, messages: History, tools: list[Tool], kwargs: dict[str, Any]
    ) -> tuple[History, list[Tool]]:
        """The messages and the tools, escaped, in a shape of which the template loses nothing."""
        escape = self._encoder.escape
        messages = self._encoder.escape_messages(with_paired_results(messages))
        messages = [*map(self._with_quoted_markers, messages)]
        if not self.takes_tools:
            offer = [said("system", in_words(escape(tools)))] if tools else []
            messages, tools = [*offer, *calls_as_text(messages)], []
        elif tools and not (self._shows_schemas and self._try([_QUESTION], tools, kwargs)):
            tools = [*map(with_plain_schema, tools)]

        def render(outline: History) -> str:
            text = self._try(outline, [_PROBE] if tools else [], kwargs)
            images = sum(str(message["content"]).count(IMAGE_MARK) for message in outline)
            has_tools = "probed" in text or not tools
            return text if has_tools and text.count(self._image) >= images else ""

        return fitted(with_one_system(messages), render), escape(tools)

    def _with_quoted_markers(self, message: Message) -> Message:
        """Templates cut an earlier reply at the reasoning's markers, even at quoted ones."""
        start, end = self._tokenizer.think_start, self._tokenizer.think_end
        if message["role"] != "assistant" or not start:
            return message
        text = message["content"]
        reasoning, closer, answer = text.partition(end)
        # A client may send the reasoning back inside the text, less an opener that the prompt had.
        laid_out = reasoning.endswith("\n") and answer[:1] == "\n" and start not in reasoning
        inline = text.lstrip().startswith((start, end)) or laid_out
        if message.get("reasoning_content") or not inline:
            reasoning, closer, answer = "", "", text
        for marker in (start, end):
            answer = answer.replace(marker, self._encoder.escape(marker))
        return message | {"content": reasoning + closer + answer}

    def _render(self, messages: History, tools: list[Tool], kwargs: dict[str, Any]) -> str:
        last = messages[-1]
        begun = last["role"] == "assistant" and not last.get("tool_calls")
        if begun and not last["content"] and len(messages) > 1:
            messages, begun = messages[:-1], False
        ending = {"continue_final_message" if begun else "add_generation_prompt": True}
        messages = [in_parts(m) if IMAGE_MARK in m["content"] else m for m in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, **ending, **kwargs
            )
        except Exception as error:  # a template may raise anything
            cause = unescaped(first_line(error))
            raise MTPError(
                f"the chat template failed ({cause}); change the messages to suit it"
            ) from None

    def _try(self, messages: History, tools: list[Tool], kwargs: dict[str, Any]) -> str:
        """The prompt, or "" if the template fails."""
        try:
            return self._render(messages, tools, kwargs)
        except MTPError:
            return ""

    def _with_known_effort(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Qwen3.8's template refuses all but three efforts. It gets the nearest, or the higher."""
        if (effort := kwargs.get("reasoning_effort")) not in _EFFORTS:
            return kwargs
        for other in sorted(
            _EFFORTS, key=lambda e: abs(_EFFORTS.index(e) - _EFFORTS.index(effort) - 0.1)
        ):
            if self._try([_QUESTION], [], changed := kwargs | {"reasoning_effort": other}):
                return changed
        return kwargs

    def _tokens_before(self, text: str, cut: int, ids: list[int]) -> int:
        """Counted from the nearer end, and less one, which may join with what follows it."""
        if cut < len(text) / 2:
            before = len(_common(ids, self.encode(text[:cut])))
        else:
            rest = self.encode(text[cut:])[::-1]
            after = len(_common(ids[::-1], rest))
            before = len(ids) - after - (after < len(rest))  # the cut may split a token
        return max(0, before - 1)


def _common(one: Any, other: Any) -> Any:
    return commonprefix([one, other])  # noqa: RUF071


def _likely_changes(messages: History) -> list[History]:
    """Another conversation, an edited last message, and the next turn."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    return [
        [*system, _QUESTION],
        [*messages[:-1], messages[-1] | {"content": "\a"}],
        [*messages, said("assistant", "\a"), _QUESTION],
    ]
