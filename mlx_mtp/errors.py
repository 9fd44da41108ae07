"""The error that bad input raises, and helpers that word it."""

import math
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any


class MTPError(ValueError):
    """A problem that the user can fix. The message is one line: the cause, then the cure."""


class ModelFault(MTPError):
    """A problem with the model rather than with what it was asked."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__


def require_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, whole: bool = False
) -> None:
    """Refuse anything but a finite number from `low` to `high`."""
    kind: type = Integral if whole else Real
    number: Any = value if isinstance(value, kind) and not isinstance(value, bool) else math.nan
    if low <= number <= high and abs(number) != math.inf:
        return
    limits = f" from {low} to {high}" if high < math.inf else f" of {low} or more"
    wanted = f"a {'whole ' * whole}number{limits if low > -math.inf else ''}"
    raise MTPError(f"{name} is {value!r}; use {wanted}")


def require_utf8(prompt: str) -> str:
    """Python hands on undecodable bytes as lone surrogates, on which tokenizers fail."""
    try:
        prompt.encode()
    except UnicodeError:
        raise MTPError("the prompt is not UTF-8 text; save it as UTF-8") from None
    return prompt


def require_mlx() -> None:
    """On Linux, the mlx package is only a front end: an extra brings the library behind it."""
    try:
        import mlx.core as mx
    except ImportError as error:
        raise MTPError(
            f"MLX does not load ({first_line(error)}); on Linux, run "
            'pip install ".[cpu]" in the checkout, or ".[cuda12]" or ".[cuda13]" for an NVIDIA GPU'
        ) from None
    if mx.cuda.is_available() and not mx.device_count(mx.gpu):  # that build could make no array
        raise MTPError(
            "MLX is installed for CUDA but finds no GPU; check nvidia-smi and "
            'CUDA_VISIBLE_DEVICES, or install ".[cpu]" in a new environment'
        )


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on unless the `modules` that `extra` installs are there."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MTPError(
            f'this needs {", ".join(missing)}, from the extra "{extra}"; '
            f'run pip install ".[{extra}]" in the checkout'
        )
