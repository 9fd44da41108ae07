"""The project's benchmarks. Every ratio comes from interleaved pairs."""

import click

from .gguf import gguf
from .grammar import grammar
from .launches import launches
from .limits import limits
from .race import race

if __name__ == "__main__":
    click.Group(commands=[race, limits, launches, gguf, grammar], help=__doc__)()
