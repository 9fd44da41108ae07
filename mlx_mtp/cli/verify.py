"""`mlx_mtp verify`."""

from typing import Any

import click

from ..bench.prompts import PROMPTS
from ..errors import MTPError, require_mlx
from . import options


@click.command()
@options.model_options
@click.option("--prompt", "-p", multiple=True, help="May be repeated. [default: code and prose]")
@click.option(
    "--max-tokens",
    "-m",
    type=options.token_limit,
    metavar="N",
    default=64,
    show_default=True,
    help="For each prompt.",
)
@click.option(
    "--depth",
    type=options.depth,
    default="3",
    show_default=True,
    metavar="auto|N",
    help="Fixed by default, so that drafts are made even where they do not pay.",
)
@options.engine_options
def verify(model: str | None, prompt: tuple[str, ...], **flags: Any) -> None:
    """Check that drafts leave the greedy text as stock mlx-lm has it. Exits with 1 on a fault."""
    if not all(text.strip() for text in prompt):
        raise MTPError("a prompt is empty; give some text with --prompt")
    require_mlx()
    from ..bench.verify import verify

    texts = prompt or (PROMPTS["code"][0], PROMPTS["prose"][0])
    decoding = {name: flags.pop(name) for name in ("max_tokens", "depth", "drafter")}
    if not verify(model or options.DEFAULT_MODEL, texts, click.echo, flags, decoding):
        raise MTPError(
            "the text differs from mlx-lm's by more than rounding; use --depth 0 --kernels stock, "
            "and please report this with the output of 'mlx_mtp doctor'"
        )
