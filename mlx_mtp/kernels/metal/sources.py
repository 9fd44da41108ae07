"""Reads the Metal sources into the form that `mx.fast.metal_kernel` takes."""

import functools
import hashlib
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

Kernel = Callable[..., list[mx.array]]

# The formats that runs.h unpacks.
FLOATS = (mx.float16, mx.bfloat16, mx.float32)
BITS = (4, 8)
GROUP_SIZES = (32, 64, 128)

_INCLUDE = re.compile(r'^#include "(.+)"$', re.M)


def _folder() -> Path:
    # A checkout that is only on sys.path has no `metal_sources` package.
    installed = importlib.util.find_spec("mlx_mtp.metal_sources")
    if installed and installed.origin:
        return Path(installed.origin).parent
    return Path(__file__).resolve().parents[3] / "metal"


@functools.cache
def _texts() -> dict[str, str]:
    """Without comments and indents, as MLX copies and hashes a kernel's text at every launch."""
    paths = sorted(path for path in _folder().iterdir() if path.suffix in (".metal", ".h"))
    return {
        path.name: re.sub(r"^ +| *//.*", "", path.read_text("utf-8"), flags=re.M) for path in paths
    }


def _headers(name: str) -> list[str]:
    """The files that `name` includes, each after those that it needs."""
    direct = _INCLUDE.findall(_texts()[name])
    return list(dict.fromkeys(found for one in direct for found in (*_headers(one), one)))


def version() -> str:
    return hashlib.sha256(repr(_texts()).encode()).hexdigest()[:16]


def spec(name: str, inputs: str, outputs: str, contiguous: bool = True) -> dict[str, Any]:
    """The arguments of `mx.fast.metal_kernel` for `name`.metal, which is a function's body."""
    texts, body = _texts(), f"{name}.metal"
    header = "".join(f'\n#line 1 "{file}"\n{texts[file]}' for file in _headers(body))
    return {
        "name": name,
        "input_names": inputs.split(),
        "output_names": outputs.split(),
        "header": _INCLUDE.sub("", header),
        "source": f'#line 1 "{body}"\n{_INCLUDE.sub("", texts[body])}',
        "ensure_row_contiguous": contiguous,
    }
