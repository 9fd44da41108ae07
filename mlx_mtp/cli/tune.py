"""`mlx_mtp tune`."""

from typing import Any

import click

from ..errors import require_mlx
from . import options


@click.command()
@options.model_options
def tune(model: str | None, **flags: Any) -> None:
    """Try every launch setting of the kernels on a model's layers, and keep the fastest."""
    require_mlx()
    from ..bench.curve import curve_table, measure_curve
    from ..loading.load import load
    from ..loading.tuning import tune_kernels

    loaded, _ = load(model or options.DEFAULT_MODEL, **flags)
    before = measure_curve(loaded)
    path = tune_kernels(loaded)
    click.echo("Verify pass, measured on this machine:")
    click.echo(curve_table({"before": before, "after": measure_curve(loaded)}))
    click.echo(f"The settings are in {path}, and are used from now on.")
