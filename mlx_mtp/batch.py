"""`batch_generate`, in the shape of mlx-lm's."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchResponse, BatchStats
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .api import Prompt, device_stream, make_request, run_to_end, stream_generate, wrapped
from .cache import PrefixCache
from .engine import Request, Response, Scheduler, Stats
from .engine.reuse import copy_prompt_cache
from .errors import MTPError, require_number
from .models import Target
from .options import OPTIONS
from .sharding import group_of
from .vision import ImageSource


@dataclass
class DraftStats(BatchStats):
    """mlx-lm's statistics, with those of the drafts."""

    drafted: int = 0
    accepted: int = 0
    by_prompt: dict[int, Stats] = field(default_factory=dict, repr=False)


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
    input_embeddings: Sequence[mx.array | None] | None = None,
    prediction: str | Sequence[str | None] | None = None,
    stream: Any = None,
    **kwargs: Any,
) -> BatchResponse:
    """Generate for all `prompts` together, as `mlx_lm.batch_generate` does, and with drafts.

    It takes the keywords of `stream_generate`. `max_tokens`, `seed` and `prediction` may be lists,
    with one for each prompt, as `images` and `input_embeddings` are. Each text is its prompt's
    alone.
    """
    require_number("completion_batch_size", completion_batch_size, 1, whole=True)
    require_number("prefill_batch_size", prefill_batch_size, 1, whole=True)
    if isinstance(prompts, str):
        raise MTPError("prompts is one text; pass a list of prompts, or call generate")
    for name in OPTIONS.keys() & kwargs.keys():  # a fault in one of these is no prompt's
        if kwargs[name] is not None:
            OPTIONS[name].kind.check(name, kwargs[name])
    caches = _one_each("prompt_caches", prompt_caches, len(prompts))
    target = Target(model)
    # As in mlx-lm, the caller's stay as they are, so one cache may serve several prompts.
    caches = [cache and copy_prompt_cache(target, cache) for cache in caches]
    if return_prompt_caches:
        size = kwargs.pop("max_kv_size", None)
        caches = [cache or make_prompt_cache(model, size) for cache in caches]
    keywords = [kwargs | {"prompt_cache": cache} for cache in caches]
    lists = {"images": images, "input_embeddings": input_embeddings, "prediction": prediction}
    for name, given in (lists | {"max_tokens": max_tokens, "seed": seed}).items():
        for own, value in zip(keywords, _one_each(name, given, len(prompts)), strict=True):
            own[name] = value
    tokenizer, stream = wrapped(tokenizer), device_stream(stream)
    sizes = max(completion_batch_size, prefill_batch_size), prefill_batch_size
    texts, ids, logprobs = ([list[Any]() for _ in prompts] for _ in range(3))
    stats, began = DraftStats(), time.perf_counter()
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
                stats.drafted += response.stats.drafted
                stats.accepted += response.stats.accepted
                stats.by_prompt[index] = response.stats
                if verbose:
                    print(
                        f"Finished {len(stats.by_prompt)} of {len(prompts)}", end="\r", flush=True
                    )
    stats.wall_time, stats.peak_memory = time.perf_counter() - began, mx.get_peak_memory() / 1e9
    if verbose:
        print(f"\nPrompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.1f} tokens/s")
        print(f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.1f} tokens/s")
        print(f"Drafts: {stats.accepted} of {stats.drafted} accepted")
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
            with _naming(index):
                yield from ((index, response) for response in responses)
        return
    sharing = PrefixCache(0)  # it keeps nothing, but lets running requests share their prefixes
    for own in keywords:
        apart = "prompt_cache", "prefix_cache", "max_kv_size", "kv_bits", "input_embeddings"
        if all(own.get(name) is None for name in apart):
            own["prefix_cache"] = sharing
        own.setdefault("keep_leading_space", True)  # as mlx-lm's batches do
    indices: dict[Request, int] = {}

    def request_for(index: int) -> Request:
        with _naming(index):
            return make_request(target, tokenizer, *calls[index])

    def requests() -> Iterator[Request]:
        for index in range(len(calls)):
            indices[request := request_for(index)] = index
            yield request

    scheduler = Scheduler(target, max_requests, max_prefills=max_prefills, stats=stats)
    with mx.stream(stream):
        scheduler.add_lazily(requests())
        for index in range(max_requests, len(calls)):
            request_for(index)  # refuse a bad one now, and not after hours of work
    try:
        with closing(run_to_end(scheduler, stream)) as outputs:
            for made, response in outputs:
                yield indices.pop(made) if response.finish_reason else indices[made], response
    except Exception as error:
        failed = [index for request, index in indices.items() if request.error is error]
        with _naming(*failed):
            raise


@contextmanager
def _naming(*indices: int) -> Iterator[None]:
    """An error in this block says which prompts it is about."""
    names = ", ".join(f"prompts[{index}]" for index in indices)
    try:
        yield
    except Exception as error:
        if names and isinstance(error, MTPError):
            error.args = (f"{names}: {error}",)
        elif names:
            error.add_note(f"It arose in {names}.")
        raise


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise MTPError(f"{name} has {len(value)} entries for {count} prompts; give one for each")
    return list(value)
