"""Runs a model on the kernels, while the model stays the user's to change.

What runs is a frozen copy of the model, which shares its arrays and is made anew after any change.
In the copy, a module is fused (replaced by calls to the kernels) if we know its class and it holds
none of the user's code. The user's own modules are not copied, so they are called as they are.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..cache import Weights
from ..errors import MTPError
from ..kernels import Kernels
from .changes import ENTRY_POINTS, Snapshot, is_stock

Run = Callable[..., Any]
# By a module's class: given the kernels and its frozen copy, what to call in its place.
Fusers = Mapping[type, Callable[[Kernels, Any], Run]]

_STOCK_TYPES: dict[type, type] = {}  # for each subclass that is made here


class Unfusable(Exception):
    """A fuser has met a part that it was not written for."""


def stock_type(module: Any) -> type:
    return _STOCK_TYPES.get(type(module), type(module))


def is_fused(module: Any) -> bool:
    return isinstance(module, _Fused)


def unfused(module: nn.Module) -> nn.Module:
    """A shallow copy that runs mlx-lm's own code."""
    own = copy(module)
    own.__class__ = stock_type(module)
    return own


class Frozen:
    """One state of a module."""

    def __init__(self, root: nn.Module, path: "FastPath", evaluated: bool) -> None:
        self._path, self.evaluated = path, evaluated
        self.copies: list[nn.Module] = []
        self.has_user_code = False
        frozen, _ = self._freeze(root)
        self.root = None if frozen is root else frozen  # None if it is the user's own
        # The user's code may depend on anything, so no version can stand for what it computes.
        self.version = None if self.has_user_code else Weights(frozen)

    def _freeze(self, node: Any) -> tuple[Any, bool]:
        """Its copy, and whether a fuser may take it apart."""
        if isinstance(node, mx.array):
            if self.evaluated:
                mx.eval(node)
            return copy(node), True  # the same buffer, out of reach of edits in place
        if type(node) in (list, tuple):  # of layers, which a fuser looks at one by one
            return type(node)(self._freeze(item)[0] for item in node), True
        if type(node) is dict:
            return {name: self._freeze(item)[0] for name, item in node.items()}, True
        if not self._path.enters(node):
            self.has_user_code = True
            return node, False
        if not isinstance(node, nn.Module):
            return node, True
        own, intact = unfused(node), True
        for name, child in node.items():
            own[name], child_intact = self._freeze(child)
            intact &= child_intact
        if intact and (fuse := self._path.fusers.get(type(own))):
            with suppress(Unfusable):
                run, own = fuse(self._path.kernels, own), copy(own)
                own.__class__, own.fused_call = _fused(stock_type(own)), run
        self.copies.append(own)
        return own, intact


@dataclass
class FastPath:
    """Keeps one module's frozen copy up to date."""

    kernels: Kernels
    fusers: Fusers
    ours: bool = False  # a drafter's: the user's patches of mlx-lm are not meant for it
    _latest: list[tuple[Snapshot, Frozen]] = field(default_factory=list, init=False, repr=False)

    def __deepcopy__(self, memo: object) -> "FastPath":
        return replace(self)

    def enters(self, module: nn.Module) -> bool:
        return self.ours or is_stock(module)

    def frozen(self, module: nn.Module, evaluated: bool = False) -> Frozen:
        """With `evaluated` its weights are computed first, which lets the kernels bind them."""
        for snapshot, frozen in self._latest:
            if frozen.evaluated >= evaluated and snapshot.matches(module):
                return frozen
        self._latest.clear()
        # The copy goes as soon as a weight is replaced, or it would keep the old ones in memory.
        latest = self._latest = []
        snapshot = Snapshot(module, self.enters, lambda _: latest.clear())
        latest.append((snapshot, frozen := Frozen(module, self, evaluated)))
        return frozen


def as_it_stands(module: nn.Module) -> nn.Module:
    """What a call of `module` would run now. Calls of that do not look for changes."""
    path = None if module.training else getattr(module, "fast_path", None)
    return (path and path.frozen(module).root) or module


def install(root: nn.Module, kernels: Kernels, fusers: Fusers, ours: bool = False) -> None:
    """Make a direct call of a decoder, or of any module that has a fuser, run its frozen copy.

    Their classes become subclasses, on those instances only. The parameters stay as they are, so
    mlx-lm can still run, save, adapt and train the model.
    """
    for module in root.modules():
        is_decoder = "layers" in module and (ours or module is not root) and is_stock(module)
        if is_decoder or stock_type(module) in fusers:
            module.__class__ = _forwarding(stock_type(module))
            module.fast_path = FastPath(kernels, fusers, ours)


class _Fused:
    __call__ = property(attrgetter("fused_call"))


def _subclass(kind: type, *mixins: type, **members: Any) -> type:
    made = type(kind.__name__, (*mixins, kind), {"__module__": __name__, **members})
    _STOCK_TYPES[made] = kind
    return made


@cache
def _fused(kind: type) -> type:
    return _subclass(kind, _Fused)


@cache
def _forwarding(kind: type) -> type:
    def forward(name: str) -> Run:
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            path = self.fast_path
            # The kernels have no gradients, so a module in training runs as it is.
            if self.training or path is None or (frozen := path.frozen(self).root) is None:
                return getattr(kind, name)(self, *args, **kwargs)
            out = getattr(frozen, name)(*args, **kwargs)
            if path.ours or path.kernels.name == "stock":
                return out
            return (_no_gradient(out[0]), *out[1:]) if type(out) is tuple else _no_gradient(out)

        return method

    methods = {name: forward(name) for name in ENTRY_POINTS if name in dir(kind)}
    return _subclass(kind, fast_path=None, **methods)


@mx.custom_function
def _no_gradient(x: mx.array) -> mx.array:
    return x


@_no_gradient.vjp
def _refuse_gradient(*_: Any) -> mx.array:
    raise MTPError("mlx_mtp's kernels have no gradients; call model.train() before taking any")
