"""`generate` and `stream_generate`, in the shape of mlx-lm's."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from numbers import Integral
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generation_stream, wired_limit
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import does_model_support_input_embeddings

from .engine import Options, Request, Response, Scheduler
from .engine.interrupts import DeferredInterrupt
from .engine.options import effective_keywords
from .errors import MTPError
from .loading.tuning import Usage, check_kernels
from .models import Target
from .sharding import group_of, in_lockstep
from .tokenizing import encode_prediction, encode_raw
from .vision import PromptImages, place_images

Prompt = str | mx.array | Sequence[int]


def stream_generate(
    model: nn.Module,
    tokenizer: Any,
    prompt: Prompt,
    max_tokens: int = 256,
    draft_model: nn.Module | None = None,
    stream: Any = generation_stream,
    **kwargs: Any,
) -> Generator[Response, None, None]:
    """Yield a response for each token, as `mlx_lm.stream_generate` does.

    Besides mlx-lm's keywords it takes `prefix_cache`, `images`, and every one of
    `GenerationOptions`, such as `depth`, `json_schema`, `stop`, `seed` and `temp`.
    """
    keywords = kwargs | {"max_tokens": max_tokens, "draft_model": draft_model}
    stream = device_stream(stream)
    scheduler, _ = schedule_one(model, wrapped(tokenizer), prompt, stream, keywords)
    with closing(run_to_end(scheduler, stream)) as outputs:
        yield from (response for _, response in outputs)


def generate(
    model: nn.Module, tokenizer: Any, prompt: Prompt, verbose: bool = False, **kwargs: Any
) -> str:
    """Return the whole text. `verbose` also prints it as it comes, then the statistics."""
    rule = "=" * 10
    segments = []
    verbose = verbose and not ((group := group_of(model)) and group.rank())
    if verbose:
        print(rule)
    for response in stream_generate(model, tokenizer, prompt, **kwargs):
        segments.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose:
        print(f"\n{rule}\n{response.summary()}")
    return "".join(segments)


def schedule_one(
    model: nn.Module, tokenizer: Any, prompt: Prompt, stream: Any, keywords: dict[str, Any]
) -> tuple[Scheduler, Request]:
    target = Target(model)
    with mx.stream(stream):
        if group := group_of(model):
            scheduler, request = in_lockstep(
                group, target, tokenizer, lambda: _read_call(target, tokenizer, prompt, keywords)
            )
            _check_kernels(target, request)
        else:
            scheduler = Scheduler(target)
            request = make_request(target, tokenizer, prompt, keywords)
    scheduler.add(request)
    return scheduler, request


def make_request(
    target: Target, tokenizer: Any, prompt: Prompt, keywords: dict[str, Any]
) -> Request:
    """A request for a scheduler, from the keywords of `stream_generate`."""
    request = Request(target, tokenizer, *_read_call(target, tokenizer, prompt, keywords))
    _check_kernels(target, request)
    return request


def run_to_end(
    scheduler: Scheduler, stream: Any
) -> Generator[tuple[Request, Response], None, None]:
    """Step until every request has ended. An error in any of them ends them all."""
    # A cache that is kept must end at the last token yielded, so no token may be half committed.
    interrupt = DeferredInterrupt(any(own.options.keeps_caches for own in scheduler.waiting))

    def close() -> None:
        with mx.stream(stream):
            scheduler.close()

    with ExitStack() as stack:
        stack.callback(interrupt.deliver)
        running = stack.enter_context(ExitStack())
        running.enter_context(wired_limit(scheduler.target.model, [stream]))
        running.callback(close)
        while scheduler.busy:
            outputs = scheduler.step()
            while True:
                interrupt.deliver()
                # The stream is left before yielding, or the consumer would run on it too.
                with interrupt:
                    with mx.stream(stream):
                        output = next(outputs, None)
                    if output is None:
                        break
                    request, response = output
                    if isinstance(response, Exception):
                        raise response
                    if not scheduler.busy:
                        running.close()  # for a consumer that stops at this response
                yield request, response


def device_stream(stream: Any = None) -> Any:
    stream = stream or generation_stream
    if stream is generation_stream and stream.device != mx.default_device():
        return mx.default_stream(mx.default_device())  # the device changed after mlx-lm's import
    return stream


def wrapped(tokenizer: Any) -> TokenizerWrapper:
    return tokenizer if isinstance(tokenizer, TokenizerWrapper) else TokenizerWrapper(tokenizer)


def _check_kernels(target: Target, request: Request) -> None:
    options = request.options
    tokens = Usage().tokens if options.depth == "auto" else 1 + int(options.depth)
    kv = (options.kv_bits, options.kv_group_size) if options.kv_bits else None
    check_kernels(target.model, Usage(tokens, len(request.prompt), kv))


def _read_call(
    target: Target, tokenizer: TokenizerWrapper, prompt: Prompt, keywords: dict[str, Any]
) -> tuple[list[int], Options]:
    target.refresh()
    keywords = effective_keywords(target, keywords)
    images = keywords.pop("images", None)
    options = Options.of(keywords)
    ids = _prompt_ids(prompt, tokenizer, target.vocab_size, options.prompt_cache)
    options.prediction = _prediction_ids(options.prediction, tokenizer, target.vocab_size)
    if options.input_embeddings is not None:
        options.input_embeddings = _fitted(target, options.input_embeddings, ids)
        options.placeholders = 0 if ids else len(options.input_embeddings)
    if not (ids := ids or [0] * options.placeholders):
        raise MTPError("the prompt is empty; give it at least one token")
    if images is not None and not (isinstance(images, list | tuple) and not images):
        breakpoints = options.prefix_marks
        if not isinstance(images, PromptImages):  # the commands have placed theirs already
            ids, images = place_images(target, ids, images)
            breakpoints = [*map(images.moved, breakpoints)]
        options = replace(options, images=images, prefix_marks=breakpoints)
        images.load()
    if options.json_schema is not None:
        from .grammar.constraint import Vocabulary, json_constraint

        own = json_constraint(options.json_schema, Vocabulary(tokenizer, target.vocab_size), ids)
        options.logits_processors = [*options.logits_processors, own]
    return ids, options


def _fitted(target: Target, embeddings: Any, ids: list[int]) -> mx.array:
    if not does_model_support_input_embeddings(target.model):
        raise MTPError("this model takes no input_embeddings; pass token ids")
    if not isinstance(embeddings, mx.array) or embeddings.ndim != 2:
        raise MTPError("input_embeddings is not a matrix; pass an mx.array of [tokens, width]")
    if len(ids) not in (0, len(embeddings)):
        counts = f"input_embeddings has {len(embeddings)} rows for {len(ids)} tokens"
        raise MTPError(f"{counts}; give a row for each token, or an empty prompt")
    own = target.embed(mx.array([0])) if target.shows_states else embeddings
    if (width := embeddings.shape[-1]) != own.shape[-1]:
        raise MTPError(f"input_embeddings has a width of {width}; use {own.shape[-1]}")
    return embeddings.astype(own.dtype)


def _prompt_ids(
    prompt: Any, tokenizer: TokenizerWrapper, vocab_size: int, cache: list[Any] | None
) -> list[int]:
    if isinstance(prompt, str):
        continues = any(not layer.empty() for layer in cache or ())
        prompt = encode_raw(tokenizer, prompt, continues)
    if (ids := _token_ids(prompt, vocab_size)) is None:
        raise MTPError(
            f"the prompt is neither text nor a flat list of token ids from 0 to {vocab_size - 1}; "
            "turn chat messages into one with encode_chat or tokenizer.apply_chat_template"
        )
    return ids


def _prediction_ids(prediction: Any, tokenizer: TokenizerWrapper, vocab_size: int) -> list[int]:
    if isinstance(prediction, str):
        return encode_prediction(tokenizer, prediction)
    if (ids := _token_ids(prediction, vocab_size)) is None:
        raise MTPError("the prediction is neither text nor a list of token ids; pass its text")
    return ids


def _token_ids(given: Any, vocab_size: int) -> list[int] | None:
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = list(ids) if isinstance(ids, Iterable) else [None]
    valid = all(isinstance(token, Integral) and 0 <= int(token) < vocab_size for token in ids)
    return [int(token) for token in ids] if valid else None
