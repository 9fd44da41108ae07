"""Measures the default model in bf16 and 4 bits. Every ratio comes from interleaved pairs.

python -m scripts.benchmark [PART ...]
"""

import tempfile
from pathlib import Path

import click
import mlx.core as mx
import mlx_lm

from mlx_mtp import machine
from mlx_mtp.checkpoints import locate, model_files
from mlx_mtp.cli.options import DEFAULT_MODEL

from .parts import PARTS


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of the quick parts.")
def main(parts: tuple[str, ...], rounds: int) -> None:
    source = locate(DEFAULT_MODEL, model_files())
    with tempfile.TemporaryDirectory() as work:
        folders = {"bf16": source, "4-bit": Path(work) / "4-bit"}
        mlx_lm.convert(str(source), str(folders["4-bit"]), quantize=True)
        print(f"\n{machine.chip()}, {machine.system()}, MLX {mx.__version__}\n")
        print("| measure | ratio (95% interval) | sides | pairs |\n|---|---|---|---|")
        for part in parts or PARTS:
            PARTS[part](folders, rounds)


if __name__ == "__main__":
    main()
