"""Turns messages into a prompt, and finds where the next prompts are likely to part from it."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..engine import TooLong
from ..errors import MTPError, first_line
from ..tokenizing import ChatEncoder, encode_raw, unescaped
from ..vision import PromptImages
from .images import Message, in_parts
from .tools import Tool, ToolStyle, spelt_out

# These steer the renderer rather than the template. One of them would replace the template.
_RESERVED = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_CHARACTERS_PER_TOKEN = 32  # a longer text is refused without the wait for its tokens


class Prompt(NamedTuple):
    ids: list[int]
    breakpoints: Sequence[int] = ()
    thinking: bool = False  # whether it ends by opening the reasoning
    images: PromptImages | None = None


def _said(role: str, content: str = "\a") -> Message:
    return {"role": role, "content": content}


class Template:
    def __init__(self, tokenizer: Any, context_size: int | None) -> None:
        self._tokenizer, self._context_size = tokenizer, context_size
        self._encoder = ChatEncoder(tokenizer)
        probe = {"name": "probed", "description": "", "parameters": {"type": "object"}}
        self.takes_tools = tokenizer.has_tool_calling and self._shows(
            "probed", [_said("user")], [{"type": "function", "function": probe}]
        )
        turns = [_said("user"), _said("assistant"), _said("system", "probed"), _said("user")]
        self._takes_system = self._shows("probed", turns[2:], [])
        self._takes_late_system = self._shows("probed", turns, [])
        own = tokenizer.tool_call_start, tokenizer.tool_call_end, tokenizer.tool_parser
        call = {"id": "probed123", "function": {"name": "probed", "arguments": {"a": True}}}
        called = [_said("user"), _said("assistant") | {"tool_calls": [call]}]
        python_words = self.takes_tools and self._shows("\nTrue\n", called, [])
        self.tool_style = ToolStyle(*own, python_words) if self.takes_tools else ToolStyle()

    def chat(self, messages: list[Message], tools: list[Tool], kwargs: dict[str, Any]) -> Prompt:
        """A last message from the assistant is the start of the reply."""
        if not self._tokenizer.has_chat_template:
            raise MTPError("this model has no chat template; use its instruction-tuned form")
        if reserved := _RESERVED & kwargs.keys():
            raise MTPError(f"{min(reserved)!r} is not a variable of the template; leave it out")
        messages = self._encoder.escape_messages(messages)
        tools, kwargs = self._encoder.escape([tools, kwargs])
        if not self.takes_tools:
            messages, tools = spelt_out(messages, tools), []
        messages = self._with_one_system(messages)
        kwargs = self._with_known_effort(kwargs)
        text = self._render(messages, tools, kwargs)
        ids, breakpoints = self.encode(text), []
        for other in _likely_changes(messages):
            with suppress(MTPError):
                shared = _common(text, self._render(other, tools, kwargs))
                breakpoints.append(self._tokens_before(text, len(shared), ids))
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
        length = len(unescaped(text))
        if self._context_size and length > MAX_CHARACTERS_PER_TOKEN * self._context_size:
            raise TooLong.for_context(f"{length:,} characters", self._context_size)
        return text

    def _render(self, messages: list[Message], tools: list[Tool], kwargs: dict[str, Any]) -> str:
        last = messages[-1]
        begun = last["role"] == "assistant" and not last.get("tool_calls")
        if begun and not last["content"] and len(messages) > 1:
            messages, begun = messages[:-1], False
        ending = {"continue_final_message" if begun else "add_generation_prompt": True}
        try:
            return self._tokenizer.apply_chat_template(
                [*map(in_parts, messages)], tools=tools or None, tokenize=False, **ending, **kwargs
            )
        except Exception as error:  # a template may raise anything
            cause = unescaped(first_line(error))
            raise MTPError(
                f"the chat template failed ({cause}); change the messages to suit it"
            ) from None

    def _shows(self, text: str, messages: list[Message], tools: list[Tool]) -> bool:
        try:
            return text in self._render(messages, tools, {})
        except MTPError:
            return False

    def _with_known_effort(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Qwen3.8's template refuses all but three efforts. It gets the nearest, or the higher."""
        if (effort := kwargs.get("reasoning_effort")) not in _EFFORTS:
            return kwargs
        for other in sorted(
            _EFFORTS, key=lambda e: abs(_EFFORTS.index(e) - _EFFORTS.index(effort) - 0.1)
        ):
            with suppress(MTPError):
                self._render([_said("user")], [], changed := kwargs | {"reasoning_effort": other})
                return changed
        return kwargs

    def _with_one_system(self, messages: list[Message]) -> list[Message]:
        """Agents send several, some late. Qwen3.5's template takes one, and Gemma 2's none."""
        first = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
        rest = messages[len(first) :]
        if not self._takes_late_system:
            rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
        if first and not self._takes_system and rest and rest[0]["role"] == "user":
            return [rest[0] | {"content": "\n\n".join([*first, rest[0]["content"]])}, *rest[1:]]
        return [_said("system", "\n\n".join(first)), *rest] if first else rest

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


def _likely_changes(messages: list[Message]) -> list[list[Message]]:
    """Another conversation, an edited last message, and the next turn."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    return [
        [*system, _said("user")],
        [*messages[:-1], messages[-1] | {"content": "\a"}],
        [*messages, _said("assistant"), _said("user")],
    ]
