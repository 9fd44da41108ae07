"""The checkpoints of `tiny_families`, each made and loaded once however many modules use it."""

import functools
import tempfile
from pathlib import Path

import mlx_lm
import tiny
import tiny_families

import mlx_mtp

_ROOT = tempfile.TemporaryDirectory(prefix="tiny-families-")


@functools.cache
def folders(name, bits=None):
    """The model's and its head's. With `bits`, the model is mlx-lm's conversion."""
    if bits is None:
        return tiny_families.write(Path(_ROOT.name, name), name)
    model, head = folders(name)
    return tiny.convert(model, model.with_name(f"{bits}-bit"), bits=bits, head=False), head


def load(name, bits=None, **options):
    model, head = folders(name, bits)
    return mlx_mtp.load(model, **{"head": None if head == model else head, **options})


loaded = functools.cache(load)  # shared: load your own to change it


@functools.cache
def stock(name, bits=None):
    return mlx_lm.load(str(folders(name, bits)[0]))
