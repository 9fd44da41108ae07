"""`mlx_mtp verify`."""

from typing import Any

import click

from ..bench.prompts import PROMPTS
from ..errors import MTPError, require_mlx
from ..options import OPTIONS, in_groups
from . import options


@click.command()
@options.model_options
@click.option("--prompt", "-p", multiple=True, help="May be repeated. [default: code and prose]")
@options.generation_flags("max_tokens", *in_groups("drafts"), max_tokens=64, depth=3)
@options.numeric_options
def verify(model: str | None, prompt: tuple[str, ...], **flags: Any) -> None:
    """Check that drafts leave the greedy text as stock mlx-lm has it. Exits with 1 on a fault."""
    if not all(text.strip() for text in prompt):
        raise MTPError("a prompt is empty; give some text with --prompt")
    require_mlx()
    from ..bench.verify import verify

    texts = prompt or (PROMPTS["code"][0], PROMPTS["prose"][0])
    decoding = {name: flags.pop(name) for name in OPTIONS if name in flags}
    if not verify(model or options.DEFAULT_MODEL, texts, click.echo, flags, decoding):
        raise MTPError(
            "the text differs from mlx-lm's by more than rounding; use --depth 0 --kernels stock, "
            "and please report this with the output of 'mlx_mtp doctor'"
        )
