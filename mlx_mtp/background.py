"""Threads for slow work that must not hold up a running generation.

They are reused and never end, since MLX gives each a stream that it does not take back, and whose
destructor can abort the interpreter's exit.
"""

import atexit
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Semaphore, Thread, get_ident
from typing import Any, TypeVar

import mlx.core as mx

T = TypeVar("T")

unfinished: set[Future[Any]] = set()
_computing: set[int] = set()  # the threads that are giving MLX long operations
_spells = 0  # how often one has begun to
_tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
_idle = Semaphore(0)


def in_background(work: Callable[[], T], computes: bool = False) -> Future[T]:
    """Start `work` at once. Arrays that go in or come out must have been evaluated.

    `computes` says that it gives MLX long operations.
    """
    unfinished.add(future := Future[T]())
    future.set_running_or_notify_cancel()
    if not _idle.acquire(blocking=False):
        Thread(target=_serve, name="background", daemon=True).start()
    _tasks.put((computing()(work) if computes else work, future))
    return future


@contextmanager
def computing() -> Iterator[None]:
    """Tell other threads that this one gives MLX long operations."""
    global _spells
    _spells += 1
    _computing.add(get_ident())
    try:
        yield
    finally:
        _computing.discard(get_ident())


def watch_others() -> Callable[[], bool]:
    """A function that says whether another thread has been `computing` at any time since now."""
    spells, already = _spells, bool(_computing - {get_ident()})
    return lambda: already or spells != _spells


def clear_cache() -> None:
    """`mx.clear_cache`, unless that would have to wait for another thread's operations."""
    if not _computing - {get_ident()}:
        mx.clear_cache()


def _serve() -> None:
    while True:
        _run(*_tasks.get())
        _idle.release()


def _run(work: Callable[[], T], future: Future[T]) -> None:
    try:
        try:
            result = work()
        finally:
            unfinished.remove(future)
        future.set_result(result)
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))


atexit.register(lambda: wait([*unfinished]))  # a thread that exit finds in native code would abort
