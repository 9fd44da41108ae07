"""A loaded model with its prefix cache, which answers one prompt at a time."""

import secrets
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import fields
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..api import Response, stream_generate
from ..engine import Options, PrefixCache
from ..errors import MTPError
from ..models import Target
from ..presets import Preset
from ..sampling import make_settings, spared_by_xtc
from .room import Room, TooLong
from .template import Prompt, Template

AHEAD = 512  # tokens of a reply for which the prefix cache makes way at a time
ENDLESS = 2**24  # tokens, for a model that states no context


class Engine:
    def __init__(
        self, model: nn.Module, tokenizer: Any, cache_bytes: int, memory_limit: int | None = None
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.vocab_size = Target(model).vocab_size
        self._room = Room(model, memory_limit, cache_bytes)
        self.cache = PrefixCache(self._room.cache_bytes)
        self.template = Template(tokenizer, model.mtp.context_size)

    def context_size(self, preset: Preset) -> int | None:
        return min(filter(None, (self.model.mtp.context_size, preset.context_size)), default=None)

    def admit(self, prompt: Prompt, preset: Preset, asked: dict[str, Any]) -> dict[str, Any]:
        """The keywords for `generate`, or a refusal. It never waits for a running generation."""
        keywords = {"max_tokens": -1, "seed": secrets.randbits(63)} | preset.options | asked
        keywords["penalty_start"] = len(prompt.ids)
        if keywords.get("xtc_probability"):
            keywords["xtc_special_tokens"] = spared_by_xtc(self.tokenizer)
        options, sampling = split_keywords({"prefix_cache": self.cache} | keywords)
        make_settings(self.vocab_size, **sampling)
        size, length = self.context_size(preset), len(prompt.ids)
        if not length:
            raise MTPError("the prompt is empty; give it at least one token")
        if size and length >= size:
            raise TooLong.for_context(f"{length:,} tokens", size)
        # Clients say "no limit" with a number beyond the context, too.
        must_reach = 0 < options.max_tokens < (size or ENDLESS) - length
        if not must_reach:
            options.max_tokens = (size or ENDLESS) - length
        self._room.fit(length, options, must_reach)
        return sampling | vars(options) | {"prefix_marks": prompt.marks}

    def generate(
        self, prompt: Prompt, keywords: dict[str, Any], check: Callable[[], None] = lambda: None
    ) -> Generator[Response, None, None]:
        """`check` is called before each chunk of the prompt, and may raise to give up."""
        room, (options, _) = self._room, split_keywords(keywords)

        def make_way(generated: int, working: int = 0) -> None:
            tokens = len(prompt.ids) + min(generated + AHEAD, options.max_tokens)
            self.cache.shrink(room.free - room.held(tokens, options) - working)

        def on_chunk(done: int, total: int) -> None:
            check()
            # Not sooner, or the very prefix that this prompt needs might go.
            make_way(0, room.working(total, done, options))

        keywords = keywords | {"prompt_progress_callback": on_chunk}
        try:
            with closing(
                stream_generate(self.model, self.tokenizer, prompt.ids, **keywords)
            ) as run:
                for response in run:
                    yield response
                    if response.generation_tokens % AHEAD == 0 and not response.finish_reason:
                        make_way(response.generation_tokens)
        finally:
            mx.clear_cache()

    def try_out(self, preset: Preset) -> None:
        """Refuse now what this model cannot do with these options, and check its kernels."""
        prompt = Prompt([0])
        list(self.generate(prompt, self.admit(prompt, preset, {"max_tokens": 1})))


def split_keywords(keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The loop's options, and sampling's keywords."""
    names = {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in keywords.items() if name in names})
    return options, {name: value for name, value in keywords.items() if name not in names}
