"""`mlx_mtp convert`."""

from pathlib import Path
from typing import Any

import click

from ..defaults import DTYPES
from ..errors import require_mlx
from . import options

MODES = ["affine", "mxfp4", "nvfp4", "mxfp8"]
RECIPES = ["mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6"]


@click.command()
@click.option(
    "--hf-path", "--model", "model", required=True, metavar="PATH|REPO", help="The source."
)
@click.option(
    "--mlx-path",
    type=click.Path(path_type=Path),
    default="mlx_model",
    show_default=True,
    help="The folder to write. It must not exist.",
)
@click.option("--head", metavar="PATH|REPO", help="The MTP head, if it is not found by itself.")
@click.option("--quantize", "-q", is_flag=True, help="Quantise the model.")
@click.option("--q-bits", type=click.IntRange(1), help="Bits per weight. [default: 4 if affine]")
@click.option("--q-group-size", type=click.IntRange(1), help="[default: 64 if affine]")
@click.option("--q-mode", type=click.Choice(MODES), default="affine", show_default=True)
@click.option("--quant-predicate", type=click.Choice(RECIPES), help="A recipe of mixed bits.")
@click.option("--dtype", type=click.Choice(DTYPES), help="For what is not quantised.")
@click.option("--dequantize", "-d", is_flag=True, help="Undo a model's quantisation.")
@click.option("--revision", help="The source's branch, tag or commit.")
@click.option("--upload-repo", metavar="REPO", help="Upload the result to this private Hub repo.")
@click.option("--public", is_flag=True, help="Let that repo be public.")
@click.option("--trust-remote-code", is_flag=True, help="Let the repo's own code run.")
@options.device_option
def convert(model: str, mlx_path: Path, upload_repo: str | None, **flags: Any) -> None:
    """Convert and quantise a model as mlx_lm.convert does, and keep its MTP head."""
    require_mlx()
    from ..converting import convert

    convert(model, mlx_path, upload_repo=upload_repo, **flags)
    click.echo(f"Wrote {mlx_path}")
    if upload_repo:
        click.echo(f"Uploaded it to {upload_repo}")
