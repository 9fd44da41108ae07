"""Turns text into token ids. A raw prompt may spell special tokens, and a message may not.

A chat template returns one string, in which nothing tells the template's `<|im_end|>` from one that
a message quotes. So before rendering, a separator goes inside each quoted spelling. The tokenizer
then finds no added token there, and its normaliser drops the separator before the text is split.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from .errors import MTPError, require_utf8

# Digits pass unchanged through tojson, repr and upper, and no text can know these in advance.
SEPARATOR = f"{secrets.randbits(64):020}"

MAX_PREDICTION = 1_000_000  # characters

_SYMBOL = re.compile(r"[^\w\s]")
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
_EXAMPLE = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": _CALL["id"]},
]


def encode_raw(tokenizer: Any, text: str, continues: bool = False) -> list[int]:
    """A raw prompt. It gets BOS unless it spells that itself, or `continues` a cached text."""
    bos = tokenizer.decode(tokenizer.encode("")[:1])  # GLM's is not its `bos_token`
    has_bos = continues or (bool(bos) and text.startswith(bos))
    return tokenizer.encode(require_utf8(text), add_special_tokens=not has_bos)


def encode_prediction(tokenizer: Any, text: str) -> list[int]:
    """Text that the reply is expected to resemble."""
    if len(text) > MAX_PREDICTION:
        raise MTPError(f"the prediction has over {MAX_PREDICTION:,} characters; shorten it")
    return tokenizer.encode(require_utf8(text, "prediction"), add_special_tokens=False)


def encode_chat(tokenizer: Any, messages: list[dict[str, Any]], **kwargs: Any) -> list[int]:
    """The prompt for a reply to `messages`, in which a special token's spelling stays text.

    `kwargs` are those of `apply_chat_template`, such as `tools` and `enable_thinking`.
    """
    encoder = ChatEncoder(tokenizer)
    return encoder.encode(encoder.render(messages, **kwargs))


class ChatEncoder:
    """Escape what goes into the template, and then encode what comes out of it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = dict(sorted(getattr(tokenizer, "added_tokens_decoder", {}).items()))
        example = ""
        with suppress(Exception):  # a template may raise anything
            example = tokenizer.apply_chat_template(_EXAMPLE, tokenize=False)
        own = _reply_markup(tokenizer, example)
        markup = f"{tokenizer.chat_template}\n{example}\n{own}"
        # Qwen's <tool_response> and DeepSeek's turn markers are not flagged as special. Other added
        # tokens, such as Gemma's HTML tags and runs of spaces, are ordinary text.
        self._controls = {
            token.content
            for token in self._added.values()
            if len(token.content) > 1
            and (token.special or (token.content in markup and _SYMBOL.search(token.content)))
        }
        self._in_text = _starts_of(self._controls)
        self._in_reply = _starts_of(text for text in self._controls if text not in own)

    def render(self, messages: list[dict[str, Any]], **kwargs: Any) -> str:
        """`apply_chat_template` on escaped arguments. Only `encode` can read the result."""
        kwargs = {"add_generation_prompt": not kwargs.get("continue_final_message")} | {
            name: value if name == "chat_template" else self.escape(value)
            for name, value in kwargs.items()
        }
        messages = self.escape_messages(messages)
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **kwargs)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, none of whose strings or keys spells a control token."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return _separated(self._in_text, value) if isinstance(value, str) else value

    def escape_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What the model itself said keeps its reasoning and call markers, as it wrote them."""

        def field(role: Any, key: str, value: Any) -> Any:
            said = role == "assistant" and key in ("content", "reasoning_content")
            own = said and isinstance(value, str)
            return _separated(self._in_reply, value) if own else self.escape(value)

        return [{k: field(m.get("role"), k, v) for k, v in m.items()} for m in messages]

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered template. With nothing escaped, they are the tokenizer's own."""
        pieces = require_utf8(text).split(SEPARATOR)
        if len(pieces) == 1 or not hasattr(self._tokenizer, "backend_tokenizer"):
            encode = self._tokenizer.encode
            return [i for piece in pieces for i in encode(piece, add_special_tokens=False)]
        literal, ids = self._literal, list[int]()
        # Unlike `encode`, this lets other threads run.
        (encoding,) = literal.encode_batch([text], add_special_tokens=False)
        # The copy numbers its added tokens without gaps, which the original need not.
        added = {token.content: i for i, token in self._added.items()}
        for i, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            token = literal.id_to_token(i) or ""
            if token in self._controls and SEPARATOR in text[start:end]:
                # A Unigram vocabulary, for one, reaches its control tokens from plain text too.
                ids += [part.id for letter in token for part in literal.model.tokenize(letter)]
            else:
                ids.append(added.get(token, i))
        return ids

    @cached_property
    def _literal(self) -> Tokenizer:
        """The tokenizer, but dropping separators. It shares the original's vocabulary."""
        original = self._tokenizer.backend_tokenizer
        literal = Tokenizer(original.model)
        steps = [normalizers.Replace(SEPARATOR, ""), original.normalizer]
        literal.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        literal.pre_tokenizer = original.pre_tokenizer
        literal.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and token.content not in self._controls,
                )
                for token in self._added.values()
            ]
        )
        return literal


def unescaped(text: str) -> str:
    return text.replace(SEPARATOR, "")


def _reply_markup(tokenizer: Any, example: str) -> str:
    """The markers of reasoning and of a call, and what the template writes inside a call."""
    names = "think_start", "think_end", "tool_call_start", "tool_call_end"
    *_, start, end = markers = [getattr(tokenizer, name, None) or "" for name in names]
    if start and end and start in example:
        markers.append(example.rpartition(start)[2].partition(end)[0])
    return "\n".join(markers)


def _separated(starts: re.Pattern[str], text: str) -> str:
    return starts.sub(lambda first: first[0] + SEPARATOR, text)


def _starts_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of the `words`, also where they overlap."""
    return re.compile(f"(?={_trie(sorted(words))}).", re.DOTALL)


def _trie(words: Collection[str]) -> str:
    """As a plain list of alternatives, a thousand reserved tokens would be tried at every "<"."""
    if "" in words:
        return ""
    branches = [
        re.escape(first) + _trie([word[1:] for word in group])
        for first, group in groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
