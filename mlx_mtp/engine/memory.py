"""Estimates requests' memory before they run, since running out on Metal can abort the process."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..cache import DrafterCache, PrefixCache, VlmCache, arrays_of
from ..errors import MTPError
from ..files import readable_size
from ..models import Hidden, Segment, Target, resident_bytes
from .options import Options
from .request import Request

ACTIVATIONS = 32  # arrays of the model's width that a layer holds at once, its MLP's included
MIN_STEP = 64  # tokens of a prefill chunk


class TooLong(MTPError):
    """A shorter conversation would be served."""

    @classmethod
    def for_context(cls, length: str, size: int) -> "TooLong":
        # Agents know llama.cpp's words for this, and answer them by compacting the conversation.
        return cls(
            f"the request exceeds the available context size: its prompt has {length}, and "
            f"{size:,} tokens must hold the reply too; shorten it"
        )


class MemoryBudget:
    """The memory beside the weights, which the running requests and the prefix cache share.

    `sample` is a request of two tokens that will never run. It shows what its drafters hold.
    `disk` has the prefix cache's other arguments.
    """

    def __init__(
        self, target: Target, sample: Request | None, limit: int, cache_bytes: int, **disk: Any
    ) -> None:
        self.free = max(0, limit - resident_bytes(target.model))
        self.reserved = 0  # of `free`, what other models hold for now
        self.prefix_cache = PrefixCache(min(cache_bytes, self.free), **disk)
        caches, layers = target.fresh_caches(), sample.layers if sample else set()
        [(logits, hidden)] = target.forward([Segment(mx.zeros(1, mx.uint32), caches)], layers)
        assert logits is not None
        snapshots = _drafter_caches(sample, hidden) if sample else []
        by_layer = [*map(_token_bytes, caches.kv())]
        self._token, self._bits = sum(by_layer), 8 * logits.itemsize
        # The drafters' are never quantised, and one layer's is held twice while its buffer grows.
        self._other = sum(_token_bytes(c) for s in snapshots for c in s.kv)
        self._other += max(by_layer, default=0)
        # A pass holds a recurrent state as it was, and as it will be.
        states = [*caches.states(), *(cache for own in snapshots for cache in own.states)]
        self._states = 2 * sum(_state_bytes(c) for c in states if not isinstance(c, VlmCache))
        self._growing = [cache for cache in caches.layers if isinstance(cache, VlmCache)]
        args = getattr(getattr(target.model, "language_model", target.model), "args", None)
        # MLX's attention does not always avoid holding a chunk's scores, masked and normalised.
        heads = getattr(args, "num_attention_heads", 32)
        self._score = 3 * logits.itemsize * heads * bool(by_layer or self._growing)
        # Latent attention expands each key and value, which costs about what 128 more queries do.
        self._expansion = 128 * hasattr(args, "kv_lora_rank")
        width = getattr(args, "hidden_size", 4096)
        self._activations = (ACTIVATIONS + 2 * len(layers)) * logits.itemsize * width

    def kv_bytes(self, tokens: int, options: Options) -> int:
        """Of a text's caches."""
        tokens = plain = tokens + 256  # buffers grow in such steps
        packed = 0.0
        if options.kv_bits and tokens > options.quantized_kv_start:
            plain = options.quantized_kv_start
            packed = tokens * (options.kv_bits / self._bits + 2 / options.kv_group_size)
        states = self._states + 2 * sum(cache.bytes_at(tokens) for cache in self._growing)
        return int((plain + packed) * self._token) + tokens * self._other + states

    def activation_bytes(self, prompt: int, left: int, options: Options) -> int:
        """Of a chunk of the prompt while it runs, when so many tokens are `left` to read."""
        chunk = min(options.prefill_step_size, left)
        own = chunk * self._activations + (chunk + self._expansion) * prompt * self._score
        tower = options.images.activation_bytes(prompt - left) if options.images else 0
        return chunk and own + tower

    def fit(self, prompt: int, options: Options) -> None:
        """Fit the prefill's step and `max_tokens` to the memory, or refuse a prompt that cannot."""

        def activations() -> int:
            return self.activation_bytes(prompt, prompt, options)

        for_prompt = self.kv_bytes(prompt, options)
        spare = (self.free - for_prompt) // 2  # the rest is left to the prefix cache
        while options.prefill_step_size > MIN_STEP and activations() > spare:
            options.prefill_step_size //= 2
        needed = max(for_prompt + activations(), self.kv_bytes(prompt + 1, options))
        if needed > self.free:
            raise TooLong(
                f"the prompt's {prompt:,} tokens need about {readable_size(needed)} "
                f"of memory, and {readable_size(self.free)} is free; "
                "shorten it, use --kv-bits, or raise --memory-limit"
            )
        replies = range(1, 1 + options.max_tokens)
        options.max_tokens = bisect_right(
            replies, self.free, key=lambda reply: self.kv_bytes(prompt + reply, options)
        )

    def holds(self, requests: Sequence[Request], lookahead: int = 0) -> bool:
        """Whether these can run together, for so many more tokens each."""
        return self.needed(requests, lookahead) <= self.free - self.reserved

    def make_way(self, requests: Sequence[Request]) -> None:
        """What they do not need goes to their snapshots, and the rest to earlier prefixes."""
        spare = self.free - self.reserved - self.needed(requests)
        for request in requests:
            spare -= request.reuse.tracker.fit_snapshots(spare) if request.reuse.tracker else 0
        self.prefix_cache.shrink(spare)

    def needed(self, requests: Sequence[Request], lookahead: int = 0) -> int:
        total = 0
        for request in requests:
            length, options = len(request.known_tokens), request.options
            ahead = int(min(lookahead, request.reply.max_tokens - request.reply.sent))
            total += self.kv_bytes(length + ahead, options)
            total += self.activation_bytes(length, request.prefill_left, options)
        return total


def _drafter_caches(sample: Request, hidden: Hidden) -> list[DrafterCache]:
    """After one token, on a graph that is never run."""
    sample.start()
    sample.position = 1
    sample.update_drafters(hidden)
    for drafter in sample.drafters.values():
        drafter.catch_up(sample)
    return [*sample.reuse.snapshots(sample).values()]


def _token_bytes(cache: Any) -> int:
    return sum(array.nbytes // array.shape[-2] for array in arrays_of([cache]))


def _state_bytes(cache: Any) -> int:
    """Of a recurrent state, or of a window once it is full."""
    window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
    return window * _token_bytes(cache) if window else sum(a.nbytes for a in arrays_of([cache]))
