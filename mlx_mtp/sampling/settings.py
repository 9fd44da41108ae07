"""Turns options, or the callables that mlx-lm makes from them, into one description."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils

from ..errors import MTPError, require_number
from ..kernels import SamplingParams
from ..options import GenerationOptions
from .xtc import Xtc

Processor = Callable[[mx.array, mx.array], mx.array]

SAMPLER_KEYWORDS = tuple(inspect.signature(sample_utils.make_sampler).parameters)
PROCESSOR_KEYWORDS = tuple(inspect.signature(sample_utils.make_logits_processors).parameters)


@dataclass(frozen=True)
class From:
    """A processor that sees none of the text before `start`."""

    start: int
    processor: Processor

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        # mlx-lm calls no processor without a token, so a caller's may rely on having one.
        ready = len(tokens) > self.start or is_pure(self.processor)
        return self.processor(tokens[self.start :], logits) if ready else logits


@dataclass(frozen=True)
class Settings:
    params: SamplingParams
    xtc: Xtc | None
    processors: tuple[Processor, ...]
    custom_sampler: Callable[[mx.array], mx.array] | None
    seed: int
    vocab_size: int

    @property
    def stateful(self) -> bool:
        """Whether some callable is the caller's own, which may count or remember its calls."""
        return self.custom_sampler is not None or not all(map(is_pure, self.processors))


def is_pure(processor: Processor) -> bool:
    """Whether it keeps no state, so that it may be run on drafts that are later rejected."""
    from_mlx_lm = getattr(processor, "__globals__", None) is vars(sample_utils)
    return from_mlx_lm or (isinstance(processor, From) and is_pure(processor.processor))


def make_settings(options: GenerationOptions, vocab_size: int) -> Settings:
    """Refuses what is out of range for this vocabulary."""
    if (recognised := _recognised(options.sampler)) is not None:
        options = replace(options, sampler=None, **recognised)
    require_number("min_tokens_to_keep", options.min_tokens_to_keep, 1, vocab_size, whole=True)
    for token in options.xtc_special_tokens:
        require_number("a token in xtc_special_tokens", token, 0, vocab_size - 1, whole=True)
    # Dividing by a smaller temperature overflows float32, and the token is the greedy one anyway.
    temp = options.temp if options.temp >= 1e-20 else 0.0
    top_k = options.top_k if 0 < options.top_k < vocab_size else 0
    params = SamplingParams(temp, options.top_p, options.min_p, options.min_tokens_to_keep, top_k)
    xtc = Xtc(options.xtc_probability, options.xtc_threshold, tuple(options.xtc_special_tokens))
    excludes = temp and xtc.probability and xtc.threshold < 0.5
    processors = *_penalties(options, vocab_size), *options.logits_processors
    if skipped := options.placeholders:  # a grammar counts them, and reads none of the prompt
        processors = tuple(p if hasattr(p, "follow") else From(skipped, p) for p in processors)
    seed, sampler = options.seed, options.sampler
    if seed is None:
        seed = int(mx.random.randint(0, 2**31 - 1)) if temp else 0
    elif sampler is not None:  # the caller's sampler draws from MLX's own generator
        mx.random.seed(int(seed) % 2**64)
    return Settings(params, xtc if excludes else None, processors, sampler, int(seed), vocab_size)


def _recognised(sampler: Any) -> dict[str, Any] | None:
    """The arguments that `make_sampler` was given, read from its closures."""
    if sampler is sample_utils.greedy_sampler:
        return {}
    if getattr(sampler, "__code__", None) is not sample_utils.make_sampler(1.0).__code__:
        return None
    found = dict(inspect.getclosurevars(sampler).nonlocals)
    for method in found.pop("sampling_methods"):
        found |= inspect.getclosurevars(method).nonlocals
    return found


def _penalties(options: GenerationOptions, vocab_size: int) -> list[Processor]:
    given = {n: own for n in PROCESSOR_KEYWORDS if (own := getattr(options, n)) is not None}
    if options.repetition_penalty == 1:  # it would cost time for nothing
        del given["repetition_penalty"]
    for token, bias in given.get("logit_bias", {}).items():
        if not (isinstance(token, Integral) and 0 <= int(token) < vocab_size):
            raise MTPError(f"logit_bias names token {token!r}; use ids from 0 to {vocab_size - 1}")
        if bias != -math.inf:
            require_number(f"the logit_bias of token {token}", bias)
    over_reply: list[Processor] = []  # OpenAI's count the whole reply, and none of the prompt
    for kind in ("presence", "frequency"):
        name, size = f"{kind}_penalty", f"{kind}_context_size"
        if options.penalty_start is not None and given.get(name) and size not in given:
            (penalty,) = sample_utils.make_logits_processors(**{name: given.pop(name), size: 0})
            over_reply.append(From(options.penalty_start, penalty))
    return [*sample_utils.make_logits_processors(**given), *over_reply]
