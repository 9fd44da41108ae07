"""Turns keywords, or the callables that mlx-lm makes from them, into one description."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils

from ..errors import MTPError, require_number
from ..kernels import SamplingParams
from .xtc import Xtc

Processor = Callable[[mx.array, mx.array], mx.array]

SAMPLER_KEYWORDS = tuple(inspect.signature(sample_utils.make_sampler).parameters)
PROCESSOR_KEYWORDS = tuple(inspect.signature(sample_utils.make_logits_processors).parameters)

# What a top-p of 0 means elsewhere; to mlx-lm it is no filter. The best token always has more.
ONLY_THE_BEST = 1e-6


@dataclass(frozen=True)
class ReplyPenalty:
    """One of mlx-lm's penalties, over the whole reply and none of the prompt, as OpenAI's."""

    penalty: Processor
    prompt_length: int

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        return self.penalty(tokens[self.prompt_length :], logits)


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
    return from_mlx_lm or isinstance(processor, ReplyPenalty)


def make_settings(
    vocab_size: int,
    sampler: Callable[[mx.array], mx.array] | None = None,
    logits_processors: Sequence[Processor] | None = None,
    seed: int | None = None,
    penalty_start: int | None = None,
    **keywords: Any,
) -> Settings:
    """`keywords` are those of mlx-lm's `make_sampler` and `make_logits_processors`.

    A presence or frequency penalty with no context size counts from `penalty_start`, if given.
    """
    if unknown := keywords.keys() - {*SAMPLER_KEYWORDS, *PROCESSOR_KEYWORDS}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    sampling = {name: given.pop(name) for name in SAMPLER_KEYWORDS if name in given}
    if sampler is not None:
        if sampling:
            raise MTPError(f"both sampler and {min(sampling)} are given; pass only one of them")
        if (recognised := _recognised(sampler)) is not None:
            sampler, sampling = None, recognised
    params, xtc = _checked_params(sampling, vocab_size)
    processors = (
        *_checked_processors(given, vocab_size, penalty_start),
        *(logits_processors or ()),
    )
    if seed is not None:
        require_number("seed", seed, whole=True)
        if sampler is not None:  # the caller's sampler draws from MLX's own generator
            mx.random.seed(int(seed) % 2**64)
    elif params.temp > 0:
        seed = int(mx.random.randint(0, 2**31 - 1))
    return Settings(params, xtc, processors, sampler, int(seed or 0), vocab_size)


def _recognised(sampler: Callable[..., Any]) -> dict[str, Any] | None:
    """The arguments that `make_sampler` was given, read from its closures."""
    if sampler is sample_utils.greedy_sampler:
        return {}
    if getattr(sampler, "__code__", None) is not sample_utils.make_sampler(1.0).__code__:
        return None
    found = dict(inspect.getclosurevars(sampler).nonlocals)
    for method in found.pop("sampling_methods"):
        found |= inspect.getclosurevars(method).nonlocals
    return found


def _checked_params(sampling: dict[str, Any], vocab_size: int) -> tuple[SamplingParams, Xtc | None]:
    params = SamplingParams(
        **{name: sampling[name] for name in SamplingParams._fields if name in sampling}
    )
    require_number("temp", params.temp, 0)
    require_number("top_p", params.top_p, 0, 1)
    require_number("min_p", params.min_p, 0, 1)
    require_number("min_tokens_to_keep", params.min_tokens_to_keep, 1, vocab_size, whole=True)
    require_number("top_k", params.top_k, -1, whole=True)
    # Dividing by a smaller temperature overflows float32, and the token is the greedy one anyway.
    temp = params.temp if params.temp >= 1e-20 else 0.0
    params = params._replace(temp=temp, top_k=params.top_k if 0 < params.top_k < vocab_size else 0)
    xtc = Xtc(
        sampling.get("xtc_probability", 0.0),
        sampling.get("xtc_threshold", 0.1),
        tuple(sampling.get("xtc_special_tokens", ())),
    )
    require_number("xtc_probability", xtc.probability, 0, 1)
    require_number("xtc_threshold", xtc.threshold, 0, 0.5)
    for token in xtc.spared:
        require_number("a token in xtc_special_tokens", token, 0, vocab_size - 1, whole=True)
    return params, xtc if xtc.probability and params.temp else None


def _checked_processors(
    given: dict[str, Any], vocab_size: int, penalty_start: int | None
) -> list[Processor]:
    for name, value in given.items():
        if name.endswith("_context_size"):
            require_number(name, value, 0, whole=True)
        elif name.endswith("_penalty"):
            require_number(name, value, 0 if name == "repetition_penalty" else -math.inf)
    for token, bias in given.get("logit_bias", {}).items():
        if not (isinstance(token, Integral) and 0 <= int(token) < vocab_size):
            raise MTPError(f"logit_bias names token {token!r}; use ids from 0 to {vocab_size - 1}")
        if bias != -math.inf:
            require_number(f"the logit_bias of token {token}", bias)
    over_reply: list[Processor] = []
    for kind in ("presence", "frequency"):
        name, size = f"{kind}_penalty", f"{kind}_context_size"
        if penalty_start is not None and given.get(name) and size not in given:
            (penalty,) = sample_utils.make_logits_processors(**{name: given.pop(name), size: 0})
            over_reply.append(ReplyPenalty(penalty, penalty_start))
    return [*sample_utils.make_logits_processors(**given), *over_reply]
