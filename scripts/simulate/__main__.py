"""Forecast this package's speed against mlx-lm's on Macs. Every figure is modelled.

Each chip takes about a minute of one core.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import click

from .chips import CHIPS
from .report import simulate
from .shapes import SHAPES


def _choice(flag: str, *values: str, on_request: str = "") -> Any:
    default = [value for value in values if value != on_request]
    words = f"Repeat it for several. Default: all{on_request and ' but '}{on_request}."
    return click.option(flag, type=click.Choice(values), multiple=True, default=default, help=words)


@click.command(help=__doc__)
@_choice("--chip", *CHIPS)
@_choice("--model", *SHAPES, on_request="27B mixed")
@_choice("--drafter", "head", "block")
@_choice("--context", "short", "32k", "32k-8bit", on_request="32k-8bit")
@click.option("--no-host", is_flag=True, help="Leave out Python's time, so that a run repeats.")
@click.option("--json", "as_json", is_flag=True)
def main(chip: Any, as_json: bool, **choices: Any) -> None:
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        report, *others = pool.map(partial(simulate, **choices), chip)
    for key in ("forecasts", "passes"):
        report[key] += [row for other in others for row in other[key]]
    if as_json:
        click.echo(json.dumps(report, indent=1))
    else:
        click.echo(_table(report["calibration"]))
        click.echo(f"\nMedian error outside the fit: {report['median_error']:.0%}\n")
        click.echo("Modelled, against mlx-lm:\n")
        click.echo(f"{_table(report['forecasts'])}\n\n{_table(report['passes'])}")


def _table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


if __name__ == "__main__":
    main()
