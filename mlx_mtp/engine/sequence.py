"""One generation's caches and limits. The loaded model is shared, and never changes."""

import math
import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ..cache import Caches
from ..errors import MTPError, first_line
from ..models import Target
from ..sampling import Pick
from .options import MAX_DEPTH, Options
from .reuse import Reuse

Outputs = tuple[mx.array, mx.array | None]
Reader = Callable[[mx.array | None, list[int]], None]


class Sequence:
    """A row of the current pass stays in the caches only if `keep` is called for it."""

    def __init__(self, target: Target, prompt: list[int], options: Options, end_ids: Set[int]):
        self._target, self._prompt, self._options, self._end_ids = target, prompt, options, end_ids
        self.caches = target.caches(_stock_caches(target, options))
        self.cached = self.caches.length
        self.limit = self._token_limit()
        self.generated = 0
        self.first_token_at = 0.0
        self._kept = 0
        self._quantise_at = options.quantized_kv_start if options.kv_bits else math.inf
        self._callers_cache = options.prompt_cache is not None
        self._reuse = options.prefix_cache and Reuse(target, self.caches, prompt, options)
        self.reused = 0  # tokens of the prompt that came from the prefix cache
        self._text = list(prompt)
        self._hidden: mx.array | None = None  # of the current pass
        # How much of the text the ended passes hold, the last one's states, and its rows kept.
        self._ended: tuple[int, mx.array | None, int] = 0, None, 0

    def prefill(self, read: Reader) -> Outputs:
        """Read the prompt in mlx-lm's chunks, and return the outputs for its last token.

        `read` gets each earlier chunk's states, and the token that follows each.
        """
        prompt, last = self._prompt, len(self._prompt) - 1
        reuse, step = self._reuse, self._options.prefill_step_size
        start = self._resume(reuse, read) if reuse else 0
        while start < last:
            self._report(start)
            end = int(min(start + step, last, reuse.next_halt(start) if reuse else last))
            read(self._commit(prompt[start:end])[1], prompt[start + 1 : end + 1])
            self.caches.evaluate()
            if reuse:
                self._end_pass()
                reuse.note(end, self._last_state())
            mx.clear_cache()
            start = end
        self._report(last)
        return self._commit(prompt[last:])

    def start(self, first: Pick) -> None:
        """Wait for the first token, which ends the prefill."""
        _ = first.id
        self.first_token_at = time.perf_counter()
        self._report(len(self._prompt))

    def max_depth(self, unkept: int) -> int:
        """The most drafts that may follow the `unkept` tokens that are picked but not yet kept."""
        generated = self.generated + unkept
        depth = min(MAX_DEPTH, self.limit - generated - 1)
        # Plain decoding quantises the cache between two given tokens, so no pass may span them.
        to_quantising = self._quantise_at - (self.cached + len(self._prompt) + generated)
        return int(max(0, min(depth, to_quantising) if to_quantising >= 0 else depth))

    def verify(self, anchor: Pick, drafts: mx.array | None) -> Outputs:
        if drafts is None:
            return self._run(anchor.token, provisional=False)
        return self._run(mx.concatenate([anchor.token, drafts]), provisional=True)

    def ends_at(self, anchor: Pick) -> bool:
        """Whether `anchor` is known to be the last token, without waiting for it."""
        return self.generated + 1 >= self.limit or anchor.known_id in self._end_ids

    def keep(self, pick: Pick) -> Pick:
        # This waits first, so that an interrupt finds the token neither kept nor yielded.
        self._text.append(pick.id)
        if self.generated % 256 == 255:
            mx.clear_cache()  # as in mlx-lm: the buffers that a growing context outgrew pile up
        self._kept += 1
        self.generated += 1
        return pick

    def keep_last(self, pick: Pick) -> Pick:
        if self._callers_cache:
            self.verify(pick, None)
            return self.keep(pick)
        self.generated += 1
        return pick

    @contextmanager
    def settled_on_exit(self, then: Callable[[Caches], None]) -> Iterator[None]:
        """On any exit, leave the caller's caches as mlx-lm would after the last token kept."""
        try:
            yield
        except (RuntimeError, MemoryError):
            self._reuse = None  # how the device fails, after which its buffers cannot be trusted
            raise
        finally:
            if self._callers_cache or self._reuse:
                self._end_pass()
                self.caches.settle()
                then(self.caches)
                self._save()

    def _resume(self, reuse: Reuse, read: Reader) -> int:
        self.reused, hidden = reuse.resume()
        self._ended = self.reused, hidden, 1
        if hidden is not None:
            read(hidden, self._prompt[self.reused : self.reused + 1])
        if self.caches.quantised:
            self._quantise_at = math.inf
        elif self.reused:
            self._quantise_if_due()
        return self.reused

    def _save(self) -> None:
        if self._reuse:
            self._reuse.save(self._text[: self._ended[0]], self._last_state())

    def _last_state(self) -> mx.array | None:
        _, hidden, kept = self._ended
        return None if hidden is None else mx.contiguous(hidden[:, kept - 1 : kept])

    def _commit(self, tokens: list[int]) -> Outputs:
        outputs = self._run(mx.array(tokens, mx.uint32), provisional=False)
        self._kept = len(tokens)
        return outputs

    def _run(self, tokens: mx.array, provisional: bool) -> Outputs:
        self._end_pass()
        self.caches.begin(len(tokens), provisional)
        logits, self._hidden = self._target(tokens, self.caches)
        return logits, self._hidden

    def _end_pass(self) -> None:
        self.caches.commit(self._kept)
        if kept := self._kept:
            self._ended, self._kept = (self._ended[0] + kept, self._hidden, kept), 0
            self._quantise_if_due()

    def _quantise_if_due(self) -> None:
        if self._quantise_at < math.inf and self.caches.length >= self._quantise_at:
            self._quantise_at = math.inf
            self._save()  # a prompt that parts before this token needs the plain rows
            self.caches.quantise(self._options.kv_bits or 0, self._options.kv_group_size)

    def _report(self, done: int) -> None:
        if self._options.prompt_progress_callback:
            self._options.prompt_progress_callback(done, len(self._prompt))

    def _token_limit(self) -> float:
        limit = math.inf if self._options.max_tokens == -1 else self._options.max_tokens
        size, used = self._target.attachment.context_size, self.cached + len(self._prompt)
        if size is None or self._options.max_kv_size is not None:
            return limit
        if used >= size:
            raise MTPError(
                f"the prompt has {used:,} tokens, which leaves no room in the model's context of "
                f"{size:,}; shorten it"
            )
        return min(limit, size - used)


def _stock_caches(target: Target, options: Options) -> list[Any]:
    given = options.prompt_cache
    if options.max_kv_size is not None and (given or hasattr(target.model, "make_cache")):
        raise MTPError(
            "max_kv_size has no effect on a prompt_cache, or on a model that makes its own cache "
            "as this one does; leave it out"
        )
    fresh = make_prompt_cache(target.model, options.max_kv_size)
    if options.kv_bits:
        _check_quantisable(target, options.kv_bits, options)
    if given is None:
        return fresh
    if not isinstance(given, list) or len(given) != len(fresh):
        raise MTPError(
            f"prompt_cache is not a list of this model's {len(fresh)} caches; "
            "make it with mlx_lm.models.cache.make_prompt_cache(model)"
        )
    return given


def _check_quantisable(target: Target, bits: int, options: Options) -> None:
    """Refuse now, not thousands of tokens on. The graph that shows it is never run."""
    caches = target.fresh_caches(options.max_kv_size)
    try:
        caches.quantise(bits, options.kv_group_size)
        caches.begin(1, provisional=False)
        target(mx.zeros(1, mx.uint32), caches)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise MTPError(
            f"this model's cache cannot be quantised so ({first_line(error)}); "
            "leave out kv_bits, or try a smaller kv_group_size"
        ) from None
