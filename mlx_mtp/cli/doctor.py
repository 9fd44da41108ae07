"""`mlx_mtp doctor`."""

import json
from typing import Any

import click

from ..errors import MTPError, require_mlx
from . import options


@click.command()
@click.option("--model", metavar="PATH|REPO", help="Also forecast what drafts gain on this model.")
@click.option("--head", metavar="PATH|REPO", help="Its MTP head, if that is not found by itself.")
@click.option("--draft-model", metavar="PATH|REPO", help="A smaller model, or any other drafter.")
@click.option("--adapter-path", metavar="PATH", help="A folder of LoRA adapters.")
@options.device_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(model: str | None, as_json: bool, **loading: Any) -> None:
    """Describe this machine and each kernel's verdict, to paste into a bug report."""
    if not model and (named := [name for name, value in loading.items() if value]):
        raise MTPError(f"--{named[0].replace('_', '-')} needs a model; name one with --model")
    require_mlx()
    from ..bench.doctor import describe, examine
    from ..loading.load import load

    report = examine(*load(model, **loading)) if model else examine()
    click.echo(json.dumps(report) if as_json else describe(report))
