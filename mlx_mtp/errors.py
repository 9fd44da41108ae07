"""The error that bad input raises, and helpers that word it."""

import math
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any, NamedTuple


class MTPError(ValueError):
    """A problem that the user can fix. The message is one line: the cause, then the cure."""


class ModelFault(MTPError):
    """A problem with the model rather than with what it was asked."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__


class Kind(NamedTuple):
    """The values that something may have."""

    wanted: str  # their description, which follows "use"
    accepts: Callable[[Any], Any] = lambda value: True
    from_text: Callable[[str], Any] = str

    def check(self, name: str, value: Any) -> Any:
        if not self.accepts(value):
            raise MTPError(f"{name} is {value!r:.60}; use {self.wanted}")
        return value

    def parsed(self, value: Any) -> Any:
        """Text that spells no value stays as it is, for `check` to refuse."""
        with suppress(ValueError, KeyError, AttributeError, RecursionError):
            return self.from_text(value) if isinstance(value, str) else value
        return value

    def read(self, name: str, value: Any, means: Callable[[Any], Any] | None = None) -> Any:
        """A value or its text, checked. `means` first translates a number."""
        value = self.parsed(value)
        if means and number().accepts(value) and (value := means(value)) is None:
            return None
        return self.check(name, value)


def number(low: float = -math.inf, high: float = math.inf, whole: bool = False) -> Kind:
    """The finite numbers from `low` to `high`."""

    def accepts(value: Any) -> bool:
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        return is_number and low <= value <= high and abs(value) != math.inf

    limits = f" from {low} to {high}" if high < math.inf else f" of {low} or more"
    wanted = f"a {'whole ' * whole}number{limits if low > -math.inf else ''}"
    return Kind(wanted, accepts, int if whole else float)


def require_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, whole: bool = False
) -> None:
    number(low, high, whole).check(name, value)


def require_utf8(text: str, name: str = "prompt") -> str:
    """Python hands on undecodable bytes as lone surrogates, on which tokenizers fail."""
    try:
        text.encode()
    except UnicodeError:
        raise MTPError(f"the {name} is not UTF-8 text; save it as UTF-8") from None
    return text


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
