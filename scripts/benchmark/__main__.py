"""Measures limits and fidelity. `mlx_mtp compare` races the engines."""

import click

from .gguf import gguf
from .launches import launches
from .limits import limits

if __name__ == "__main__":
    click.Group(commands=[limits, launches, gguf], help=__doc__)()
