"""Measures the default model in bf16 and 4 bits. Every ratio comes from interleaved pairs.

python -m scripts.benchmark [PART ...]

The part `launches` needs no model: it counts the graphs of larger ones, as Metal would get them.
"""

import click

from . import launches
from .paired import default_models
from .parts import PARTS


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["launches", *PARTS]))
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of the quick parts.")
@click.option("--json", "as_json", is_flag=True, help="Print only the counts of `launches`.")
def main(parts: tuple[str, ...], rounds: int, as_json: bool) -> None:
    if as_json:
        if parts != ("launches",):
            raise click.UsageError("--json is for the part 'launches' alone")
        launches.print_json()
        return
    if not parts or "launches" in parts:
        launches.print_table(rounds)
    if timed := [part for part in parts or PARTS if part in PARTS]:
        with default_models() as folders:
            for part in timed:
                PARTS[part](folders, rounds)


if __name__ == "__main__":
    main()
