"""`mlx_mtp compare`."""

from pathlib import Path
from textwrap import shorten
from typing import Any

import click

from ..options import COMPARED
from . import options
from .sweeping import as_typed, given, output_options, require_complete, show, sweep_options


@click.command()
@sweep_options
@click.option("--prompt", "-p", multiple=True, help="A prompt of your own. May be repeated.")
@options.preset_options
@options.generation_flags(*COMPARED)
@click.option("--against-greedy", is_flag=True, help="Pair each sampled run with a greedy one.")
@click.option("--thorough", is_flag=True, help="Time every setting in full, with restarts.")
@output_options("mlx_mtp-compare")
def compare(prompt: tuple[str, ...], plot: Path | None, **flags: Any) -> None:
    """Time mlx-lm, mlx_mtp and llama.cpp on the same tokens, and give a verdict.

    Without --runs or --thorough, it takes a minute for a small model and three for a 27B.
    """
    from ..bench import compare

    flags = given(flags)
    if prompt:
        own = {f"{at}. {shorten(text, 40)}": text for at, text in enumerate(prompt, 1)}
        flags["prompts"] = [*flags.get("prompts", "").replace(",", " ").split(), own]
    results = compare(**flags, command=as_typed())
    show(str(results), results, plot)
    require_complete(results)
