"""What `mlx_lm.generate` offers as a module, so that a program only changes its import."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generation_stream

from .api import Prompt, device_stream, generate, run_to_end, schedule_one, stream_generate
from .batch import batch_generate
from .errors import MTPError

__all__ = ["batch_generate", "generate", "generate_step", "stream_generate"]


class _NoText:
    """A tokenizer and its detokenizer, with no end token and no text."""

    eos_token_ids, last_segment = (), ""
    detokenizer = _tokenizer = property(lambda self: self)
    add_token = finalize = encode = decode = staticmethod(lambda *_, **__: None)

    def __len__(self) -> int:
        return 0


def generate_step(
    prompt: Prompt,
    model: nn.Module,
    stream: Any = generation_stream,
    *,
    max_tokens: int = 256,
    **kwargs: Any,
) -> Generator[tuple[int, mx.array], None, None]:
    """Yield each token with its log-probabilities, as mlx-lm's does, and go on past end tokens.

    It takes the keywords of `stream_generate`. With `max_tokens=0` it only fills `prompt_cache`.
    """
    of_text = {"stop", "json_schema", "keep_leading_space", "prediction"}
    if isinstance(prompt, str) or kwargs.keys() & of_text:
        raise MTPError(
            "generate_step has no tokenizer; for anything to do with text, use stream_generate"
        )
    stream, keywords = device_stream(stream), kwargs | {"max_tokens": max_tokens or 1}
    scheduler, request = schedule_one(model, _NoText(), prompt, stream, keywords)
    if max_tokens:
        with closing(run_to_end(scheduler, stream)) as outputs:
            yield from ((response.token, response.logprobs) for _, response in outputs)
        return
    with mx.stream(stream), closing(scheduler):
        while request.position < len(request.prompt) and not request.finished:
            list(scheduler.step())  # a token is not sent until a pass has read it
    if request.error:
        raise request.error
