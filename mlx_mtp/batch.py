"""`batch_generate`, in the shape of mlx-lm's."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchResponse, BatchStats
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .api import Prompt, device_stream, make_request, run_to_end, stream_generate, wrapped
from .cache import PrefixCache
from .engine import Request, Response, Scheduler
from .engine.reuse import copy_prompt_cache
from .errors import MTPError, require_number
from .models import Target
from .sharding import group_of
from .vision import ImageSource


def batch_generate(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    prompt_caches: Sequence[list[Any] | None] | None = None,
    max_tokens: int | Sequence[int] = 128,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    *,
    completion_batch_size: int = 32,
    prefill_batch_size: int = 8,
    seed: int | Sequence[int] | None = None,
    images: Sequence[Sequence[ImageSource] | None] | None = None,
    stream: Any = None,
    **kwargs: Any,
) -> BatchResponse:
    """Generate for all `prompts` together, as `mlx_lm.batch_generate` does, and with drafts.

    It takes the keywords of `stream_generate`. `max_tokens` and `seed` may be lists, with one for
    each prompt, and `images` has a list for each. Each text is the one that its prompt gives alone.
    """
    require_number("completion_batch_size", completion_batch_size, 1, whole=True)
    require_number("prefill_batch_size", prefill_batch_size, 1, whole=True)
    if isinstance(prompts, str):
        raise MTPError("prompts is one text; pass a list of prompts, or call generate")
    limits, seeds, caches, pictures = (
        _one_each(name, value, len(prompts))
        for name, value in (
            ("max_tokens", max_tokens),
            ("seed", seed),
            ("prompt_caches", prompt_caches),
            ("images", images),
        )
    )
    target = Target(model)
    # As in mlx-lm, the caller's stay as they are, so one cache may serve several prompts.
    caches = [cache and copy_prompt_cache(target, cache) for cache in caches]
    if return_prompt_caches:
        size = kwargs.pop("max_kv_size", None)
        caches = [cache or make_prompt_cache(model, size) for cache in caches]
    keywords = [
        kwargs | {"max_tokens": limit, "seed": own_seed, "prompt_cache": cache, "images": own}
        for limit, own_seed, cache, own in zip(limits, seeds, caches, pictures, strict=True)
    ]
    tokenizer, stream = wrapped(tokenizer), device_stream(stream)
    sizes = max(completion_batch_size, prefill_batch_size), prefill_batch_size
    texts, ids, logprobs = ([list[Any]() for _ in prompts] for _ in range(3))
    stats, began, finished = BatchStats(), time.perf_counter(), 0
    with closing(_batch(target, tokenizer, prompts, keywords, *sizes, stream, stats)) as outputs:
        for index, response in outputs:
            stats.generation_tokens += 1
            texts[index].append(response.text)
            if response.token not in tokenizer.eos_token_ids:
                ids[index].append(response.token)
                if return_logprobs:
                    logprobs[index].append(response.logprobs[response.token].item())
            if response.finish_reason:
                stats.prompt_tokens += response.prompt_tokens
                finished += 1
                if verbose:
                    print(f"Finished {finished} of {len(prompts)}", end="\r", flush=True)
    stats.wall_time, stats.peak_memory = time.perf_counter() - began, mx.get_peak_memory() / 1e9
    if verbose:
        print(f"\nPrompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.1f} tokens/s")
        print(f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.1f} tokens/s")
        print(f"Peak memory: {stats.peak_memory:.3f} GB")
    return BatchResponse(
        ["".join(segments) for segments in texts],
        stats,
        caches if return_prompt_caches else None,
        ids if return_token_ids else None,
        logprobs if return_logprobs else None,
    )


def _batch(
    target: Target,
    tokenizer: TokenizerWrapper,
    prompts: Sequence[Prompt],
    keywords: list[dict[str, Any]],
    max_requests: int,
    max_prefills: int,
    stream: Any,
    stats: BatchStats,
) -> Generator[tuple[int, Response], None, None]:
    """Each response, with the index of its prompt."""
    calls = list(zip(prompts, keywords, strict=True))
    if group_of(target.model):  # a model that is split serves a batch of one
        for index, (prompt, own) in enumerate(calls):
            responses = stream_generate(target.model, tokenizer, prompt, stream=stream, **own)
            yield from ((index, response) for response in responses)
        return
    sharing = PrefixCache(0)  # it keeps nothing, but lets running requests share their prefixes
    for own in keywords:
        if not any(map(own.get, ("prompt_cache", "prefix_cache", "max_kv_size", "kv_bits"))):
            own["prefix_cache"] = sharing
        own.setdefault("keep_leading_space", True)  # as mlx-lm's batches do
    indices: dict[Request, int] = {}

    def requests() -> Iterator[Request]:
        for index, call in enumerate(calls):
            indices[request := make_request(target, tokenizer, *call)] = index
            yield request

    scheduler = Scheduler(target, max_requests, max_prefills=max_prefills, stats=stats)
    with mx.stream(stream):
        scheduler.add_lazily(requests())
        for call in calls[max_requests:]:  # refuse a bad one now, and not after hours of work
            make_request(target, tokenizer, *call)
    with closing(run_to_end(scheduler, stream)) as outputs:
        for request, response in outputs:
            yield indices.pop(request) if response.finish_reason else indices[request], response


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise MTPError(f"{name} has {len(value)} entries for {count} prompts; give one for each")
    return list(value)
