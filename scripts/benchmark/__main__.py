"""Measures limits and fidelity. `mlx_mtp compare` races the engines."""

import click

from .copies import copies
from .gguf import gguf
from .limits import limits

if __name__ == "__main__":
    click.Group(commands=[limits, gguf, copies], help=__doc__)()
