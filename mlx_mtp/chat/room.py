"""Estimates a request's memory before it runs, since running out on Metal can abort the process."""

from bisect import bisect_right
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..cache import arrays_of
from ..engine import Options
from ..engine.reuse import snapshot_limit
from ..errors import MTPError
from ..files import readable_size
from ..loading.memory import usable_bytes
from ..models import Target

USABLE_SHARE = 0.9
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


class Room:
    """The memory beside the weights, which the running request and the prefix cache share."""

    def __init__(self, model: nn.Module, limit: int | None, cache_bytes: int) -> None:
        self.free = max(0, (limit or int(USABLE_SHARE * usable_bytes())) - mx.get_active_memory())
        self.cache_bytes = min(cache_bytes, self.free)
        target = Target(model)
        caches = target.fresh_caches()
        caches.begin(1, provisional=False)
        logits, _ = target(mx.zeros(1, mx.uint32), caches)  # never run: the shapes are enough
        caches.commit(1)
        rows = [sum(map(_row_bytes, arrays_of([cache]))) for cache in caches.cuttable_rows()]
        self._row, self._head_row = sum(rows), max(rows, default=0)
        self._bits = 8 * logits.itemsize
        state = sum(map(_state_bytes, caches.states()))
        self._states = state * (3 + snapshot_limit(self.cache_bytes, state))
        args = getattr(getattr(model, "language_model", model), "args", None)
        # MLX's attention does not always avoid holding a chunk's scores, masked and normalised.
        self._score = 3 * logits.itemsize * getattr(args, "num_attention_heads", 32) * bool(rows)
        # Latent attention expands each key and value, which costs about what 128 more rows would.
        self._expansion = 128 * hasattr(args, "kv_lora_rank")
        self._activations = ACTIVATIONS * logits.itemsize * getattr(args, "hidden_size", 4096)

    def held(self, tokens: int, options: Options) -> int:
        """The bytes of a text's caches and snapshots."""
        tokens = plain = tokens + 256  # buffers grow in such steps
        packed = 0.0
        if options.kv_bits and tokens > options.quantized_kv_start:
            plain = options.quantized_kv_start
            packed = tokens * (options.kv_bits / self._bits + 2 / options.kv_group_size)
        # One layer's rows are the head's, and one is held twice while its buffer grows.
        return int((plain + packed) * self._row) + 2 * tokens * self._head_row + self._states

    def working(self, prompt: int, done: int, options: Options) -> int:
        """The bytes that a chunk of the prompt needs while it runs."""
        chunk = min(options.prefill_step_size, prompt - done)
        return chunk * self._activations + (chunk + self._expansion) * prompt * self._score

    def fit(self, prompt: int, options: Options, must_reach: bool) -> None:
        """Lower the prefill's step to what fits, and `max_tokens` too unless it `must_reach` it."""
        for_prompt, reply = self.held(prompt, options), options.max_tokens if must_reach else 1
        spare = (self.free - for_prompt) // 2  # the rest is left to the prefix cache
        while options.prefill_step_size > MIN_STEP and self.working(prompt, 0, options) > spare:
            options.prefill_step_size //= 2
        reading = for_prompt + self.working(prompt, 0, options)
        if (needed := max(reading, self.held(prompt + reply, options))) > self.free:
            raise TooLong(
                f"{prompt + reply:,} tokens of prompt and reply need about {readable_size(needed)} "
                f"of memory, and {readable_size(self.free)} is free; "
                "shorten either, use --kv-bits, or raise --memory-limit"
            )
        replies = range(1, 1 + options.max_tokens)
        options.max_tokens = bisect_right(
            replies, self.free, key=lambda reply: self.held(prompt + reply, options)
        )


def _row_bytes(array: mx.array) -> int:
    return array.nbytes // array.shape[-2]


def _state_bytes(cache: Any) -> int:
    """Of a recurrent state, or of a window once it is full."""
    window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
    return sum(window * _row_bytes(a) if window else a.nbytes for a in arrays_of([cache]))
