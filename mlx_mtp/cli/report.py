"""`mlx_mtp report`."""

from pathlib import Path

import click

from .sweeping import as_typed, output_options, show


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path))
@output_options("mlx_mtp-report")
def report(files: tuple[Path, ...], out: Path, plot: Path | None) -> None:
    """Merge the CSV files of several machines into tables by race and by chip."""
    from ..bench import read_results

    results = read_results(*files)
    results.command = as_typed()
    results.save(out)
    show(f"{results.overview()}\n\n{results.by_chip()}", results, plot)
