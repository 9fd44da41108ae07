"""Ends a process whose neighbour in the ring has died.

MLX fails the one transfer that was under way, and waits for ever on those queued behind it. No
exception can reach a thread that waits so, and the ring cannot be rebuilt.
"""

import functools
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from ..launch import launch_rank, ring_addresses

# A neighbour that has finished closes its sockets too, while this rank may have a little left.
GRACE_SECONDS = 3
# A machine that loses power closes nothing, so the system probes it: it is given up in a minute.
KEEPALIVE = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPALIVE": 30,  # macOS's name for the above
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 6,
}
_LOST = "has lost a neighbour; see why that ended, and start again"


class Watchdog:
    def __init__(self) -> None:
        self._sockets = _ring_sockets()
        self._wait: object | None = None  # tells one wait from the next
        if self._sockets:
            threading.Thread(target=self._watch, name="mlx_mtp watchdog", daemon=True).start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that needs the other ranks."""
        self._wait = object()
        try:
            yield
        except RuntimeError:
            if self._lost():
                time.sleep(GRACE_SECONDS)  # in which mlx.launch may end the job with the cause
                abandon(_LOST)
            raise
        finally:
            self._wait = None

    def _watch(self) -> None:
        while True:
            suspect = self._wait if self._lost() else None
            time.sleep(GRACE_SECONDS if suspect else 0.5)
            if suspect and suspect is self._wait:
                abandon(_LOST)

    def _lost(self) -> bool:
        return any(map(_is_closed, self._sockets))


@functools.cache
def watchdog() -> Watchdog:
    """Call it once the ranks are connected."""
    return Watchdog()


_last_words = threading.Lock()  # never released: two threads may notice, and one speaks


def abandon(why: str) -> NoReturn:
    _last_words.acquire()
    with suppress(OSError):
        os.write(2, f"error: rank {launch_rank()} {why}\n".encode())
    os._exit(1)  # an orderly exit would wait for MLX's threads


def _ring_sockets() -> list[socket.socket]:
    """This process's connections at the ring's addresses. MLX does not hand them out."""
    listed = (address.rsplit(":", 1) for address in ring_addresses())
    ends = {info[4][:2] for host, port in listed for info in socket.getaddrinfo(host, port)}
    found = []
    for file in list(Path("/dev/fd").iterdir()) if ends else ():
        with suppress(OSError):
            if file.is_socket():
                own = socket.socket(fileno=os.dup(int(file.name)))
                if _joins(own, ends):
                    found.append(_probed(own))
                else:
                    own.close()
    return found


def _joins(own: socket.socket, ends: set[Any]) -> bool:
    with suppress(OSError):
        if own.family in (socket.AF_INET, socket.AF_INET6):
            return bool({own.getsockname()[:2], own.getpeername()[:2]} & ends)
    return False


def _probed(own: socket.socket) -> socket.socket:
    own.setblocking(False)  # as MLX has it; under a default timeout, silence would be an error
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return own


def _is_closed(own: socket.socket) -> bool:
    try:
        return not own.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True
