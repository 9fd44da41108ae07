"""How far rounding moves a model's predictions from float32's, for us and for stock mlx-lm."""

import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

import mlx_mtp

TOKENS = 128  # of each text; stock MLX takes a CPU about a minute for the default model


def divergence(folders: dict[str, Path], rounds: int) -> None:
    """The mean KL divergence, on prose and on code that every Python installation has."""
    for name, folder in folders.items():
        model, tokenizer = mlx_mtp.load(folder, head=False)
        texts = topics["exceptions"], inspect.getsource(textwrap.dedent)
        prompts = [mx.array(tokenizer.encode(text)[:TOKENS]) for text in texts]
        ours, stock = (_logprobs(m, prompts) for m in (model, mlx_lm.load(str(folder))[0]))
        model.set_dtype(mx.float32)
        mlx_mtp.generate(model, tokenizer, "a", max_tokens=1)  # has the float32 kernels checked
        exact = _logprobs(model, prompts)
        ours, stock = ((mx.exp(exact) * (exact - x)).sum(axis=-1).mean() for x in (ours, stock))
        sides = f"{ours:.5f} against {stock:.5f}"
        measure = f"{name}, KL divergence from float32 against mlx-lm's"
        print(f"| {measure} | {ours / stock:.2f}x | {sides} | |", flush=True)


def _logprobs(model: nn.Module, prompts: list[mx.array]) -> mx.array:
    logits = [model(ids[None], cache=make_prompt_cache(model))[0] for ids in prompts]
    logprobs = nn.log_softmax(mx.concatenate(logits).astype(mx.float32))
    mx.eval(logprobs)
    return logprobs
