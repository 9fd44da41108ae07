"""What this machine is. Nothing here names its user or its files."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit

from .background import clear_cache


def cpu_fact(*names: str) -> str:
    """The first processor's value for one of `names` in /proc/cpuinfo, else the architecture."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    found = re.search(rf"^(?:{'|'.join(names)})\s*:(.*)", text, re.MULTILINE)
    return found[1].strip() if found else platform.machine()


def chip() -> str:
    """The device that MLX runs on."""
    if mx.default_device() == mx.gpu:
        return str(mx.device_info()["device_name"])
    return cpu_fact("model name", "Model")


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def release_memory() -> None:
    """Give what has been freed back to the system. MLX keeps it, and so does Linux's allocator."""
    clear_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def wired() -> Iterator[None]:
    """On a Mac, keep the weights resident, as a generation does only for its own length."""
    previous = maybe_set_recommended_wired_limit()
    try:
        yield
    finally:
        if previous is not None:
            mx.synchronize()
            mx.set_wired_limit(previous)


def system() -> str:
    if release := platform.mac_ver()[0]:
        return f"macOS {release}"
    return f"{platform.system()} {platform.machine()}"
