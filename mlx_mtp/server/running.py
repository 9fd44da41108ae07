"""Opens the port, and serves until SIGTERM or Ctrl-C."""

import gc
import ipaddress
import logging
import os
import resource
import socket
from contextlib import suppress
from types import FrameType

import uvicorn

from .. import background
from ..errors import MTPError
from .guard import Access, guarded
from .pool import ModelPool
from .routes import make_app
from .worker import Worker

log = logging.getLogger(__name__)

GRACE = 3  # seconds for clients to take their last bytes
OPEN_FILES = 10240  # the most that macOS gives, whose default of 256 a burst of requests would pass


def listen(host: str, port: int) -> socket.socket:
    """Call before loading the model, so that a port in use is known at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise MTPError(f"cannot listen on {host}:{port} ({why}); change --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small chunks would wait
    return listener


def serve(listener: socket.socket, pool: ModelPool, access: Access, max_queue: int | None) -> None:
    address, port = listener.getsockname()[:2]
    if access.api_key is None and not ipaddress.ip_address(address).is_loopback:
        log.warning("warning: anyone who can reach this machine can use it; set --api-key")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # A collection stops every thread. Left alone, it would walk all libraries' objects again and
    # again while a large body is parsed.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    worker = Worker(pool, max_queue)
    config = uvicorn.Config(
        guarded(make_app(worker), access),
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=GRACE,
        timeout_keep_alive=120,  # longer than clients keep a connection, or the two would race
    )
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}/"
    greeting = f"Serving {', '.join(pool.names)} at {url}v1\nIts page is at {url}"
    try:
        _Server(config, worker, greeting).run([listener])
    finally:
        worker.join()
    if background.unfinished:  # such as a download or a load, for which Python's exit would wait
        for _, loaded in pool.loaded():
            loaded.engine.cache.flush()
        os._exit(0)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker, greeting: str) -> None:
        super().__init__(config)
        self._worker, self._greeting = worker, greeting

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        log.info("%s", self._greeting)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again at the end, which looks like a crash."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        await super().shutdown(sockets)
