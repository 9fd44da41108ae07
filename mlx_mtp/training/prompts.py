"""Endless streams of prompts, as token ids: the built-in ones, or those in the user's files."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any

from ..errors import MTPError, first_line
from ..tokenizing import ChatEncoder, encode_raw
from .topics import SLOTS

MAX_LINE = 1 << 24  # characters
COMMON_TOKENS = 20_000  # beyond these, a vocabulary's words are mostly fragments
FORMS = 'give each line an object with "messages", "prompt" or "text", as for mlx_lm.lora'

# Text to continue, or messages and their tools.
Prompt = str | tuple[list[dict[str, Any]], Any]


def stream(
    tokenizer: Any, files: Sequence[Path], used: int, rng: random.Random
) -> Iterator[list[int]]:
    """The prompts in `files` after the `used` ones, or with no files, built-in ones."""
    return from_files(tokenizer, files, used) if files else built_in(tokenizer, rng)


def built_in(tokenizer: Any, rng: random.Random) -> Iterator[list[int]]:
    pieces = tokenizer.batch_decode([[i] for i in range(min(COMMON_TOKENS, tokenizer.vocab_size))])
    words = [piece.strip() for piece in pieces if re.fullmatch(r" ?[a-z]{5,}", piece)]
    spaced = [piece[1:] for piece in pieces if re.fullmatch(r" [a-z]{5,}", piece)]
    slots = SLOTS | {"word": spaced or words or SLOTS["method"]}

    def filled(text: str) -> str:
        return re.sub(r"{(\w+)}", lambda slot: filled(rng.choice(slots[slot[1]])), text)

    encoder = ChatEncoder(tokenizer)
    while True:
        yield _encode(tokenizer, encoder, _as_chat(filled("{prompt}")))


def from_files(tokenizer: Any, files: Sequence[Path], skip: int) -> Iterator[list[int]]:
    """The files' prompts in order, again and again. Only one is in memory at a time."""
    endless = chain.from_iterable(map(read_prompts, repeat(files)))
    encoder = ChatEncoder(tokenizer)
    for where, prompt in islice(endless, skip, None):
        try:
            ids = _encode(tokenizer, encoder, prompt)
        except Exception as error:  # a template may raise anything
            raise MTPError(
                f"{where} does not suit this model ({first_line(error)}); correct or remove it"
            ) from None
        yield ids


def read_prompts(files: Sequence[Path]) -> Iterator[tuple[str, Prompt]]:
    """Each prompt, after its file and line. A file is JSON lines, or text with a prompt a line."""
    for file in files:
        is_json = None
        for where, line in _lines(file):
            if is_json is None:
                is_json = file.suffix.lower() in (".jsonl", ".json") or line.startswith('{"')
            yield where, _parse(line, where) if is_json else _as_chat(line)
        if is_json is None:
            raise MTPError(f"{file} holds no prompts; write one on each line")


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as source:
        for number, line in zip(count(1), iter(partial(source.readline, MAX_LINE), "")):
            where = f"{file}, line {number}"
            if len(line) == MAX_LINE:
                raise MTPError(f"{where} has over {MAX_LINE:,} characters; split it")
            if re.search("[\0\udc80-\udcff]", line):
                raise MTPError(f"{where} is not UTF-8 text; save the file as UTF-8")
            if line.strip():
                yield where, line.strip()


def _parse(line: str, where: str) -> Prompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise MTPError(
            f"{where} is not JSON ({getattr(error, 'msg', 'too deep')}); {FORMS}"
        ) from None
    match {key.lower(): value for key, value in record.items()} if type(record) is dict else None:
        case {"messages": list(turns), **rest} if all(map(_is_message, turns)):
            messages = [turn | {"role": turn["role"].strip().lower()} for turn in turns]
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()  # the head must learn this model's answer, not the file's
            if messages:
                return messages, rest.get("tools")
        case {"prompt": str(prompt)} if prompt.strip():
            return _as_chat(prompt)
        case {"text": str(text)} if text.strip():
            return text
    raise MTPError(f"{where} holds no prompt; {FORMS}")


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("role"), str)


def _as_chat(text: str) -> Prompt:
    return [{"role": "user", "content": text}], None


def _encode(tokenizer: Any, encoder: ChatEncoder, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        return encode_raw(tokenizer, prompt)
    messages, tools = prompt
    if not tokenizer.has_chat_template:
        return encode_raw(tokenizer, "\n\n".join(str(message["content"]) for message in messages))
    return encoder.encode(encoder.render(messages, tools=tools))
