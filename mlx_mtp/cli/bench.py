"""`mlx_mtp bench`."""

from pathlib import Path
from typing import Any

import click

from ..bench import require_sweep
from .options import DEFAULT_MODEL
from .sweeping import as_typed, given, output_options, require_complete, show, sweep_options


@click.command()
@click.argument("matrix", required=False, type=click.Path(dir_okay=False, path_type=Path))
@sweep_options
@click.option("--models-preset", metavar="FILE", help="An INI file of llama.cpp presets.")
@click.option("--presets", "--preset", metavar="LIST", help="The sections to use. [default: all]")
@click.option("--dry-run", is_flag=True, help="List the runs that are due, and make none.")
@output_options("mlx_mtp-bench")
def bench(matrix: Path | None, out: Path, plot: Path | None, dry_run: bool, **flags: Any) -> None:
    """Sweep presets, engines, depths and prompts. Run it again to resume.

    MATRIX is a YAML file, by default the example. Flags override it.
    """
    require_sweep()
    from ..bench.sweep.calls import bench, planned_runs
    from ..bench.sweep.matrix_file import EXAMPLE, read_matrix

    sweep = read_matrix(matrix or EXAMPLE, DEFAULT_MODEL, given(flags))
    if dry_run:
        click.echo(planned_runs(sweep, out))
        return
    results = bench(sweep, out, as_typed())
    show(str(results), results, plot)
    require_complete(results)
