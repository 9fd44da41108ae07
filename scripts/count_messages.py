"""Counts the collective operations per token, with and without MTP. Run it under mlx.launch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import click
import mlx.core as mx

import mlx_mtp
from mlx_mtp.cli.options import DEFAULT_MODEL
from mlx_mtp.launch import launch_rank

PROMPT = "Write a Python function that merges two sorted lists."


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Counts the model's `sums` and `gathers`, and the `messages` that keep the ranks in step."""
    counts: Counter[str] = Counter()

    def counted(operation: Any, kind: str) -> Any:
        def call(x: mx.array, **options: Any) -> mx.array:
            counts[kind if mx.issubdtype(x.dtype, mx.floating) else "messages"] += 1
            return operation(x, **options)

        return call

    with patch.multiple(
        mx.distributed,
        all_sum=counted(mx.distributed.all_sum, "sums"),
        all_gather=counted(mx.distributed.all_gather, "gathers"),
    ):
        yield counts


def count(loaded: Any, prompt: list[int], tokens: int, depth: int) -> dict[str, int]:
    """What follows the prefill, with the `tokens` that it gives and the `cycles` that it takes."""
    with counting() as counts:
        *_, last = mlx_mtp.stream_generate(
            *loaded,
            prompt,
            tokens,
            depth=depth,
            drafter="mtp",
            prompt_progress_callback=lambda done, total: counts.clear(),
        )
    return {**counts, "tokens": last.generation_tokens - 1, "cycles": last.stats.cycles}


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--tokens", default=128, show_default=True)
def main(model: str, tokens: int) -> None:
    loaded = mlx_mtp.load(model)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = loaded[1].apply_chat_template(chat, add_generation_prompt=True)
    for depth in range(4):
        counts = count(loaded, prompt, tokens, depth)
        kinds = ("cycles", "sums", "gathers", "messages")
        shares = (f"{counts.get(kind, 0) / counts['tokens']:.2f} {kind}" for kind in kinds)
        if not launch_rank():
            print(f"depth {depth}, per token: {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
