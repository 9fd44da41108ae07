"""`generate` and `stream_generate`, in the shape of mlx-lm's."""

import time
from collections.abc import Generator
from collections.abc import Sequence as Tokens
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import GenerationResponse, generation_stream, wired_limit
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .engine import Drafting, Options, Sequence, Stats, TextStream, decode
from .engine.stats import summary_as_html
from .errors import MTPError
from .loading.tuning import check_kernels
from .models import Target
from .sampling import Sampler, make_settings
from .sharding import group_of, in_lockstep, sharing_refusal
from .tokenizing import encode_raw

Prompt = str | mx.array | Tokens[int]


@dataclass
class Response(GenerationResponse):
    """mlx-lm's response, with the drafting statistics so far."""

    stats: Stats = field(kw_only=True)
    cached_tokens: int = field(default=0, kw_only=True)  # of the prompt, from the prefix cache

    def summary(self) -> str:
        """The lines that follow a generation."""
        return (
            f"Prompt: {self.prompt_tokens} tokens, {self.prompt_tps:.1f} tokens/s\n"
            f"Generation: {self.generation_tokens} tokens, {self.generation_tps:.1f} tokens/s\n"
            f"{self.stats.summary()}\n"
            f"Peak memory: {self.peak_memory:.3f} GB"
        )

    def _repr_html_(self) -> str:
        return summary_as_html(self.summary())


def stream_generate(
    model: nn.Module,
    tokenizer: Any,
    prompt: Prompt,
    max_tokens: int = 256,
    draft_model: None = None,
    stream: Any = generation_stream,
    **kwargs: Any,
) -> Generator[Response, None, None]:
    """Yield a response for each token, as `mlx_lm.stream_generate` does.

    Besides mlx-lm's keywords it takes `depth`, `drafter`, `stop`, `seed`, `prefix_cache`, and
    those of `make_sampler` and `make_logits_processors` (`temp`, `top_k`, `repetition_penalty`...).
    """
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    if stream is generation_stream and stream.device != mx.default_device():
        stream = mx.default_stream(mx.default_device())  # the device changed after mlx-lm's import
    with mx.stream(stream):
        with sharing_refusal(group := group_of(model)):
            options, target = _options(max_tokens, draft_model, kwargs), Target(model)
            ids = _prompt_ids(prompt, tokenizer, target.vocab_size, options.prompt_cache)
            sequence = Sequence(target, ids, options, tokenizer.eos_token_ids)
            settings = make_settings(target.vocab_size, **kwargs)
        kv = (options.kv_bits, options.kv_group_size) if options.kv_bits else None
        check_kernels(model, kv)
        if group:
            ends = tokenizer.eos_token_ids
            drafting, picks = in_lockstep(group, target, sequence, settings, ids, options, ends)
        else:
            sampler = Sampler(settings, target.kernels, ids, sequence.cached)
            drafting = Drafting(target, sampler, sequence.caches, ids, options)
            picks = decode(sequence, sampler, drafting)
    text = TextStream(tokenizer.detokenizer, options.stops)
    if options.keep_leading_space:
        text.follow(tokenizer.encode("a", add_special_tokens=False))

    def close() -> None:
        with mx.stream(stream):
            picks.close()

    with ExitStack() as stack:
        stack.enter_context(wired_limit(model, [stream]))
        stack.callback(close)
        began, reason = time.perf_counter(), None
        while reason is None:
            with mx.stream(stream):  # left before yielding, or the consumer would run on it too
                pick = next(picks)
            drafting.count(pick, sequence.generated)
            ended = pick.id in tokenizer.eos_token_ids
            segment = "" if ended else text.add(pick.id)
            if ended or text.stopped or sequence.generated >= sequence.limit:
                segment += text.finish()
                reason = "stop" if ended or text.stopped else "length"
                stack.close()  # the caches are settled for a consumer that stops at this response
            now = time.perf_counter()
            yield Response(
                text=segment,
                token=pick.id,
                logprobs=pick.logprobs,
                from_draft=pick.from_draft,
                prompt_tokens=len(ids),
                prompt_tps=(len(ids) - sequence.reused) / (sequence.first_token_at - began),
                generation_tokens=sequence.generated,
                generation_tps=sequence.generated / (now - sequence.first_token_at),
                peak_memory=mx.get_peak_memory() / 1e9,
                finish_reason=reason,
                stats=drafting.stats,
                cached_tokens=sequence.reused,
            )
            drafting.pause(time.perf_counter() - now)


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


def _options(max_tokens: int, draft_model: Any, kwargs: dict[str, Any]) -> Options:
    """Takes the loop's keywords out of `kwargs`, which leaves sampling's."""
    if draft_model is not None:
        raise MTPError("draft_model is not supported, since the MTP head drafts; leave it out")
    if kwargs.pop("input_embeddings", None) is not None:
        raise MTPError("input_embeddings is not supported; pass tokens, or use mlx_lm.generate")
    depth = kwargs.pop("num_draft_tokens", None)
    if depth is not None and kwargs.setdefault("depth", depth) != depth:
        raise MTPError("depth and num_draft_tokens name the same thing; pass only one of them")
    given = {f.name: kwargs.pop(f.name) for f in fields(Options) if f.name in kwargs}
    return Options(max_tokens, **{k: v for k, v in given.items() if v is not None})


def _prompt_ids(
    prompt: Any, tokenizer: TokenizerWrapper, vocab_size: int, cache: list[Any] | None
) -> list[int]:
    if isinstance(prompt, str):
        continues = any(not layer.empty() for layer in cache or ())
        prompt = encode_raw(tokenizer, prompt, continues)
    ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    if not ids:
        raise MTPError("the prompt is empty; give it at least one token")
    if not all(isinstance(token, Integral) and 0 <= int(token) < vocab_size for token in ids):
        raise MTPError(
            f"the prompt is neither text nor a flat list of token ids from 0 to {vocab_size - 1}; "
            "turn chat messages into one with encode_chat or tokenizer.apply_chat_template"
        )
    return [int(token) for token in ids]
