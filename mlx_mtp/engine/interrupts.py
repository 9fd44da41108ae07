"""Holds Ctrl-C back while a step changes caches that will outlive it."""

import signal
import threading
from typing import Any


class DeferredInterrupt:
    """Inside a `with` block the first Ctrl-C waits for `deliver`. A second one acts at once."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handler: Any = None
        self._pending = False

    def __enter__(self) -> None:
        self._handler = self._enabled and signal.getsignal(signal.SIGINT)
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)

    def deliver(self) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, None)

    def _note(self, *_: object) -> None:
        self.deliver()
        self._pending = True
