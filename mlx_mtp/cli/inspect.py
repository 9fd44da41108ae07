"""`mlx_mtp inspect`."""

import json

import click

from ..errors import require_mlx


@click.command()
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(model: str, as_json: bool) -> None:
    """Say where a model's head is and whether the model fits, without loading any weights."""
    require_mlx()
    from .. import inspecting

    report = inspecting.inspect(model)
    click.echo(json.dumps(report) if as_json else inspecting.describe(report))
