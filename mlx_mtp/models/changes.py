"""Tells whether a module runs only the libraries' code, and whether it has changed since."""

import ctypes
import gc
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from inspect import isfunction
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs
from mlx_lm.models.cache import KVCache

ENTRY_POINTS = "__call__", "as_linear"  # the methods by which a model runs its modules
# "custom_model" is mlx-lm's name for the code that comes with a checkpoint.
_LIBRARIES = {"mlx", "mlx_lm", "mlx_vlm", "mlx_mtp", "custom_model"}
_TRANSFORMED: Any = type(mx.compile(abs)), mx.custom_function
# Callables that hold no Python code: MLX's operations and kernels, builtins, and type hints.
_NATIVE: Any = type(mx.add), type(abs), type(typing.Callable)
_GRAPH_NODE = 24  # bytes into a Python array, where it points at its node in MLX's graph


def is_stock(part: Any) -> bool:
    """Whether this part of a model runs none of the user's code, its submodules apart."""
    if not isinstance(part, nn.Module):
        return not callable(part) or _is_from_library(_unwrapped(part))
    code = _code_of(type(part))
    called = (value for name, value in vars(part).items() if name in code.names)
    return code.is_stock and all(map(is_stock, called))


def graph_node(array: mx.array) -> ctypes.c_void_p:
    """A live view of which value the array holds. `copy` keeps it, and an edit in place does not.

    MLX has no call for this, and asking for the buffer would compute a lazy array.
    """
    return ctypes.c_void_p.from_address(id(array) + _GRAPH_NODE)


class Snapshot:
    """What a module was made of: its classes, code, settings, submodules and arrays.

    It keeps no array or module alive, and calls `on_freed` when one goes. It looks inside only
    the modules that `enters` accepts.
    """

    def __init__(
        self, root: nn.Module, enters: Callable[[Any], bool], on_freed: Callable[[Any], None]
    ) -> None:
        parts: list[Any] = [root]
        self._opened: list[tuple[int, Callable[[Any], Iterable[Any]]]] = []
        for index, part in enumerate(parts):  # which grows on the way
            if opener := _opener(part, enters):
                self._opened.append((index, opener))
                parts += opener(part)
        self._ids = [*map(id, parts)]
        # An id tells objects apart only while they live.
        self._kept = [
            ref(part, on_freed) if isinstance(part, mx.array | nn.Module) else part
            for part in parts
            if type(part) not in (list, dict, tuple)
        ]
        self._code = [*map(_code_of, {type(p) for p in parts if isinstance(p, nn.Module)})]
        self._nodes = [graph_node(part) for part in parts if isinstance(part, mx.array)]
        self._values = b"".join(self._nodes)

    def matches(self, root: nn.Module) -> bool:
        parts, ids = [root], self._ids
        for index, opener in self._opened:
            if index >= len(parts) or id(parts[index]) != ids[index]:
                return False
            parts += opener(parts[index])
        same = [*map(id, parts)] == ids and b"".join(self._nodes) == self._values
        return same and all(code.is_current() for code in self._code)


def _opener(part: Any, enters: Callable[[Any], bool]) -> Callable[[Any], Iterable[Any]] | None:
    if isinstance(part, nn.Module):
        # The user's own modules may change in every call, as one that records does.
        if not (enters(part) or _code_of(type(part)).is_stock):
            return lambda module: [type(module)]
        return lambda module: (type(module), *dict.values(module), *vars(module).values())
    if isinstance(part, BaseModelArgs):
        return lambda args: vars(args).values()
    return _items if type(part) in (list, dict, tuple) else None


def _items(container: Any) -> Iterable[Any]:
    return container.values() if type(container) is dict else container


class _Code:
    """The methods and functions that a class's entry points reach, found by the names they use."""

    def __init__(self, kind: type) -> None:
        bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
        self.is_stock = all(_package(base.__module__) in _LIBRARIES for base in bases)
        self.names: set[str] = set(ENTRY_POINTS)
        self._found: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        # The kernels also take the place of the cache's methods.
        self._classes = [*bases, KVCache]
        for base in bases:
            for name in ENTRY_POINTS:
                self._follow(base, name, self.names)

    def is_current(self) -> bool:
        return all(space.get(name) is value for space, name, value in self._found.values())

    def _follow(self, owner: Any, name: str, names: set[str]) -> None:
        """Note what a class or a Python module has under `name`, and what that uses in turn."""
        value, seen = vars(owner).get(name), (id(owner), name) in self._found
        self._found[id(owner), name] = vars(owner), name, value
        if isinstance(value, ModuleType):
            # No kernel takes the place of a collective, so a patch of one takes effect anyway.
            if _package(value.__name__) in _LIBRARIES and value is not mx.distributed:
                self._search([value], names - {name})
        elif not seen and callable(function := _unwrapped(value)):
            self.is_stock &= _is_from_library(function) and _is_in_place(function, owner, name)
            home = _home(function)
            if self.is_stock and isfunction(function) and _package(home) != "mlx_mtp":
                self.names |= (used := set(_names_in(function.__code__)))
                self._search([*self._classes, *filter(None, [sys.modules.get(home)])], used)

    def _search(self, owners: list[Any], names: set[str]) -> None:
        for owner in owners:
            for name in names & vars(owner).keys():
                self._follow(owner, name, names)


_CODE: WeakKeyDictionary[type, _Code] = WeakKeyDictionary()


def _code_of(kind: type) -> _Code:
    code = _CODE.get(kind)
    if code is None or not code.is_current():
        code = _CODE[kind] = _Code(kind)
    return code


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _TRANSFORMED):  # MLX keeps no `__wrapped__`
        return next(filter(isfunction, gc.get_referents(value)), value)
    if isinstance(value, partial):
        return _unwrapped(value.func)
    if isinstance(value, property):
        return value.fget
    return value if isfunction(value) else getattr(value, "__wrapped__", value)


def _home(function: Any) -> str:
    """Where it was written. `functools.wraps` copies `__module__`, but not the globals."""
    if isfunction(function):
        return function.__globals__.get("__name__", "")
    if isinstance(function, type):
        return function.__module__
    if _package(type(function).__module__) == "mlx_vlm":  # which has objects that it calls
        return "mlx_vlm"
    return "mlx.core" if isinstance(function, _NATIVE) else ""


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_from_library(function: Any) -> bool:
    package = _package(_home(function))
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _is_in_place(function: Any, owner: Any, name: str) -> bool:
    """False for one library function put where another was, such as `gelu` under `silu`."""
    if not isfunction(function) or "<" in function.__qualname__:  # these have no name
        return True
    if isinstance(owner, ModuleType):
        # mlx-vlm imports its functions under other names, and no fuser takes their place.
        return function.__name__ == name or _package(owner.__name__) == "mlx_vlm"
    homes = [(base.__module__, f"{base.__qualname__}.{name}") for base in owner.__mro__]
    return (function.__module__, function.__qualname__) in homes
