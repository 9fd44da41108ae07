"""Finds which cases a model uses, and with which layers, without running anything."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..backend import CONTEXT_BUCKETS, Backend, Case
from ..reference import Kernels
from .examples import Arguments, with_context

OPS = [name for name, value in vars(Kernels).items() if callable(value) and name[0] != "_"]


@dataclass
class Use:
    """How a model reaches one case."""

    method: str
    calls: list[Arguments] = field(default_factory=list)
    # The cases that reach it when they fall back on simpler operations. None for a direct call.
    callers: set[Case | None] = field(default_factory=set)


@dataclass
class _Frame:
    method: str
    args: Arguments
    case: Case | None  # the innermost case so far that a kernel could have taken


def record(backend: Backend, dummy_run: Callable[[], None]) -> dict[Case, Use]:
    """The calls that a kernel could take while `dummy_run` builds its graphs."""
    found: dict[Case, Use] = {}
    stack = [_Frame("", (), None)]

    def watched(method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            stack.append(_Frame(method, args, stack[-1].case))
            try:
                return getattr(type(backend), method)(backend, *args)
            finally:
                stack.pop()

        return call

    def choose(case: Case) -> None:
        frame = stack[-1]
        if backend.launches(case):
            use = found.setdefault(case, Use(frame.method))
            use.callers.add(frame.case)
            use.calls += [frame.args] * (use.method == frame.method)
            frame.case = case

    overrides = {"choose": choose, **{method: watched(method) for method in OPS}}
    vars(backend).update(overrides)
    backend.plan.clear()  # or an operation made of chosen ones would hide them
    try:
        dummy_run()
        for case, use in list(found.items()):
            for context in CONTEXT_BUCKETS[1:] if case.context else ():
                longer = with_context(use.calls[0], context)
                for _ in range(len(use.calls)):  # as often as a pass would, to weigh it rightly
                    getattr(backend, use.method)(*longer)
    finally:
        for name in overrides:
            del vars(backend)[name]
    return found
