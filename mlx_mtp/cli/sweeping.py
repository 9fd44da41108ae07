"""What `compare`, `bench` and `report` share."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import MTPError
from .options import Decorator, model_options, together

if TYPE_CHECKING:
    from ..bench.results.report import Results

sweep_options = together(
    model_options,
    click.option("--gguf", metavar="FILE|REPO[:QUANT]", help="The same model, for llama.cpp."),
    click.option("--gguf-draft", metavar="FILE|REPO[:QUANT]", help="A drafter, for llama.cpp."),
    click.option("--llama-server", metavar="PATH", help="[default: the one on PATH]"),
    click.option(
        "--baseline", metavar="PATH", help="Another checkout or environment of mlx_mtp, to race."
    ),
    click.option(
        "--engines", metavar="LIST", help="Some of mlx-lm,mlx_mtp,llama.cpp. [default: all]"
    ),
    click.option("--depths", metavar="LIST", help="Such as 0,2,auto."),
    click.option(
        "--prompts", metavar="LIST", help="Tasks or single prompts, such as code,prose-1."
    ),
    click.option("--prompt-tokens", type=int, help="Pad each prompt to this many tokens."),
    click.option("--runs", type=int, help="Repeats of each prompt, however long they take."),
    click.option(
        "--restart", is_flag=True, help="Start every engine afresh for each run; show the worst."
    ),
    click.option(
        "--tokens", type=int, help="The most tokens in a reply. [default: 64, or the matrix's]"
    ),
    click.option("--clients", type=int, help="Requests sent at once. [default: 1]"),
    click.option("--threads", type=int, help="CPU threads, for every engine."),
)


def _image(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Refused now rather than after the runs."""
    if path is not None:
        from ..bench.results.report import image_format

        image_format(path)
    return path


def output_options(folder: str) -> Decorator:
    return together(
        click.option(
            "--out",
            type=click.Path(file_okay=False, path_type=Path),
            default=folder,
            show_default=True,
            help="The folder for the results.",
        ),
        click.option(
            "--plot",
            type=click.Path(dir_okay=False, path_type=Path),
            callback=_image,
            help="Also save the speed plot, as .svg or .png.",
        ),
    )


def as_typed() -> str:
    return shlex.join(["mlx_mtp", *sys.argv[1:]])


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def show(text: str, results: "Results", plot: Path | None) -> None:
    click.echo(text)
    if plot:
        results.plot("speed", plot)
    click.echo(f"\nThe report is in {' and '.join(map(str, results.saved_as))}", err=True)


def require_complete(results: "Results") -> None:
    if results.interrupted:
        raise KeyboardInterrupt
    if failed := sum(bool(row.error) for row in results):
        raise MTPError(f"{failed} of {len(results)} runs failed; mend the causes above, and rerun")
