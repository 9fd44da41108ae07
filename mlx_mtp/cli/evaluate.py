"""`mlx_mtp evaluate`."""

import sys
from importlib import import_module
from importlib.util import find_spec

import click

from ..errors import MTPError, require_mlx
from . import options


@click.command(context_settings={"ignore_unknown_options": True})
@options.device_option
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def evaluate(flags: tuple[str, ...]) -> None:
    """Run lm-eval's tasks, with our loader, kernels and drafts.

    It is mlx_lm.evaluate, and takes the FLAGS that 'mlx_lm.evaluate --help' lists.
    """
    require_mlx()
    if find_spec("lm_eval") is None:
        raise MTPError("this needs lm-eval; run pip install lm-eval")
    from ..batch import batch_generate
    from ..loading.load import load

    command = import_module("mlx_lm.evaluate")
    vars(command).update(load=load, batch_generate=batch_generate)
    sys.argv[1:] = flags
    command.main()
