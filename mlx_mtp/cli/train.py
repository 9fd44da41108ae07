"""`mlx_mtp train`."""

import time
from pathlib import Path
from typing import Any

import click

from ..errors import require_mlx
from . import options

DEFAULT_MINUTES = 30.0


@click.command()
@click.option("--model", metavar="PATH|REPO", default=options.DEFAULT_MODEL, show_default=True)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The head's folder.")
@click.option("--head", metavar="PATH|REPO", help="A head to start from. [default: a new one]")
@click.option("--adapter-path", metavar="PATH", help="A folder of LoRA adapters.")
@click.option(
    "--data",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Prompts, as JSON lines or one on each line. May be repeated. [default: built in]",
)
@click.option("--minutes", type=float, help="Time budget. [default: 30, or none with --tokens]")
@click.option("--tokens", type=int, help="Most tokens of data. [default: 2000000]")
@click.option("--epochs", type=float, help="Most passes over them. [default: 4]")
@click.option("--context", type=int, help="Tokens in each text. [default: 512]")
@click.option("--batch-size", type=int, help="Texts generated at once. [default: 16]")
@click.option("--draft-vocab", type=int, help="Tokens that the head can draft. [default: by model]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--quantize", "-q", is_flag=True, help="Store the head in 8 bits.")
@click.option("--overwrite", is_flag=True, help="Replace a trained head in --out.")
@click.option("--continue", "continues", is_flag=True, help="Train the head in --out further.")
@click.option("--trust-remote-code", is_flag=True, help="Let the repo's own code run.")
@options.device_option
def train(out: Path, minutes: float | None, **flags: Any) -> None:
    """Train an MTP head on the model's own answers. A rerun resumes."""
    began = time.monotonic()
    require_mlx()
    from ..training import Recipe, train

    if minutes is None and flags["tokens"] is None:
        minutes = DEFAULT_MINUTES
    names = "quantize", "overwrite", "continues", "trust_remote_code"
    switches = {name: flags.pop(name) for name in names}
    recipe = Recipe(**{name: value for name, value in flags.items() if value is not None})
    train(recipe, out, minutes, spent=time.monotonic() - began, **switches)
