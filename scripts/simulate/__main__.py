"""Forecast this package's speed against mlx-lm's on Macs. Every figure is modelled."""

import json
import logging
import sys
from typing import Any

import click

from .chips import CHIPS
from .mac import Mac
from .shapes import MODELS, SHAPES


def _choice(flag: str, *values: str) -> Any:
    return click.option(flag, type=click.Choice(values), multiple=True, default=values)


@click.command(help=__doc__)
@_choice("--chip", *CHIPS)
@_choice("--model", *SHAPES)
@_choice("--drafter", "head", "block")
@_choice("--context", "short", "32k", "32k-8bit")
@click.option("--no-host", is_flag=True, help="Leave out Python's time, so that a run repeats.")
@click.option("--json", "as_json", is_flag=True)
def main(chip: Any, model: Any, drafter: Any, context: Any, no_host: bool, as_json: bool) -> None:
    sys.modules.setdefault("torch", None)  # or transformers would spend seconds on importing it
    from .stand_ins import install

    process = install(Mac(CHIPS[chip[0]]))
    from .calibration import calibrate, median_error
    from .forecasts import forecast, host_scale, pass_costs

    logging.disable(logging.INFO)
    chips, calibration = calibrate()
    process.host_scale = 0 if no_host else host_scale()
    pairs = [(chips[c], m) for c in chip for m in model]
    forecasts = [
        row for c, m in pairs if m in MODELS for row in forecast(process, c, m, drafter, context)
    ]
    passes = [pass_costs(process, c, m) for c, m in pairs if c.name in chip[-1:]]
    error = round(median_error(calibration), 3)
    if as_json:
        constants = {name: chip.fitted._asdict() for name, chip in chips.items()}
        report = {"calibration": calibration, "median_error": error, "constants": constants}
        click.echo(json.dumps(report | {"forecasts": forecasts, "passes": passes}, indent=1))
    else:
        click.echo(f"{_table(calibration)}\n\nMedian error outside the fit: {error:.0%}\n")
        click.echo(f"Modelled, against mlx-lm:\n\n{_table(forecasts)}\n\n{_table(passes)}")


def _table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


if __name__ == "__main__":
    main()
