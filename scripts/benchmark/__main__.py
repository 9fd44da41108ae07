"""Measures the default model in bf16 and 4 bits. Every ratio comes from interleaved pairs.

python -m scripts.benchmark [PART ...]
"""

import click

from .paired import default_models
from .parts import PARTS


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of the quick parts.")
def main(parts: tuple[str, ...], rounds: int) -> None:
    with default_models() as folders:
        for part in parts or PARTS:
            PARTS[part](folders, rounds)


if __name__ == "__main__":
    main()
