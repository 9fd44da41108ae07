"""`mlx_mtp inspect`."""

import json

import click

from ..defaults import DEFAULT_MODEL
from ..errors import require_mlx


@click.command()
@click.argument("name", metavar="[MODEL]", required=False)
@click.option(
    "--model",
    metavar="PATH|REPO",
    help=f"A checkpoint, a GGUF or a head, in place of MODEL. [default: {DEFAULT_MODEL}]",
)
@click.option("--head", metavar="PATH|REPO", help="A head to try on the model.")
@click.option(
    "--ctx-size",
    "-c",
    type=click.IntRange(min=1),
    metavar="N",
    help="Tokens whose KV cache is counted. [default: the model's context, up to 32768]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(
    name: str | None, model: str | None, head: str | None, ctx_size: int | None, as_json: bool
) -> None:
    """Say where a model's head is and whether the model fits, without loading any weights."""
    if name is not None and model is not None:
        raise click.UsageError("MODEL and --model both name a model, so pass only one")
    require_mlx()
    from .. import inspecting

    given = model if name is None else name
    report = inspecting.inspect(DEFAULT_MODEL if given is None else given, head, ctx_size)
    click.echo(json.dumps(report) if as_json else inspecting.describe(report))
