"""Compiles the CPU kernels and their bridge on first use, and keeps them in the cache folder."""

import ctypes
import functools
import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import mlx.core as mx

from ...files import atomic_path, cache_folder
from ...machine import cpu_fact

log = logging.getLogger("mlx_mtp")

T = TypeVar("T")

HERE = Path(__file__).parent
KERNEL_SOURCES = tuple(path for path in sorted(HERE.glob("*.cpp")) if path.stem != "bridge")
COMMON_FLAGS = ["-std=c++20", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"]
# On AMD hosts GCC would otherwise split some FMAs, so that a row's bits depend on the row count.
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "--param=avoid-fma-max-bits=0"]
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
ELF_HEADER = struct.Struct("=40xQ10xHH")  # e_shoff, e_shentsize and e_shnum
GET_COMPILER = "install g++ 11 or later, or name one in CXX"


class BuildError(Exception):
    """The kernels cannot be had. The message names the cause and the cure."""


@functools.cache
def load_kernels(
    target: str = NATIVE, sources: tuple[Path, ...] = KERNEL_SOURCES
) -> tuple[ctypes.CDLL, str]:
    """The kernel library for the compiler's `target` flag, and a hash of what it was made from."""
    files = [*sources, *sorted(HERE.glob("*.h"))]
    flags = [*KERNEL_FLAGS, *target.split()]
    # The processor is part of the key, since machines may share a home folder.
    version = _digest(files, *flags, cpu_fact("flags", "Features"))
    path = _built(f"kernels-{version}.so", sources, flags, [])
    return _opened(path, ctypes.CDLL), version


@functools.cache
def load_bridge() -> ModuleType:
    bridge = load_extension(HERE / "bridge.cpp", HERE / "tensor.h")
    try:
        bridge.call(0, 1, [mx.zeros(1)], [], [])  # never evaluated
    except (TypeError, RuntimeError):  # the array's type is not known to this nanobind
        raise BuildError(
            'this nanobind does not match this MLX; run pip install ".[cpu]" in the checkout'
        ) from None
    return bridge


@functools.cache
def load_extension(source: Path, *own_headers: Path) -> ModuleType:
    """The nanobind module `mlx_mtp_<the source's stem>`, built against the installed MLX."""
    try:
        import nanobind
    except ImportError:
        raise BuildError('nanobind is missing; run pip install ".[cpu]" in the checkout') from None
    mlx, bind = Path(mx.__file__).parent, Path(nanobind.__file__).parent
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise BuildError("Python's headers are missing; install them (python3-dev on Debian)")
    includes = [mlx / "include", bind / "include", bind / "ext/robin_map/include", headers]
    flags = ["-O2", "-DNDEBUG", "-DNB_DOMAIN=mlx", "-DNB_COMPACT_ASSERTIONS"]
    version = _digest(
        [source, *own_headers],
        *flags,
        *map(metadata.version, ("mlx", "nanobind")),
        sysconfig.get_config_var("SOABI"),
    )
    # No run path: the libmlx.so that mlx.core has loaded is the one to use.
    path = _built(
        f"{source.stem}-{version}.so",
        [source, bind / "src/nb_combined.cpp"],
        [*flags, *(f"-isystem{folder}" for folder in includes)],
        [f"-L{mlx / 'lib'}", "-lmlx"],
    )
    return _opened(path, functools.partial(_import, f"mlx_mtp_{source.stem}"))


def _import(name: str, path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _digest(files: Sequence[Path], *facts: str) -> str:
    text = "\0".join([*(file.read_text("utf-8") for file in files), *facts])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _opened(path: Path, open_library: Callable[[str], T]) -> T:
    try:
        return open_library(str(path))
    except (OSError, ImportError) as error:
        raise BuildError(f"{path} does not load ({error}); delete it to rebuild") from None


def _built(name: str, sources: Sequence[Path], flags: list[str], libraries: list[str]) -> Path:
    path = cache_folder() / "cpu" / name
    if path.exists() and _is_whole(path):
        return path
    compiler = [*_compiler(), *COMMON_FLAGS, "-w"]
    log.info("Compiling the CPU %s (once)...", name.partition("-")[0])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial:
            objects = [f"{partial.parent}/{source.stem}.o" for source in sources]
            jobs = (
                [*compiler, *flags, "-c", str(s), "-o", o]
                for s, o in zip(sources, objects, strict=True)
            )
            with ThreadPoolExecutor() as pool:
                list(pool.map(_compile, jobs))
            _compile([*compiler, "-shared", *objects, *libraries, "-o", str(partial)])
    except OSError as error:
        raise BuildError(
            f"cannot write to {path.parent} ({error.strerror}); make room or set MLX_MTP_CACHE"
        ) from None
    return path


def _is_whole(library: Path) -> bool:
    """Loading a library that is cut short is a bus error. Its table of sections comes last."""
    with library.open("rb") as file:
        header = file.read(ELF_HEADER.size)
    if len(header) < ELF_HEADER.size:
        return False
    table, entry_size, entries = ELF_HEADER.unpack(header)
    return bool(0 < table + entry_size * entries <= library.stat().st_size)


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise BuildError(f"found no C++ compiler; {GET_COMPILER}")
    return command


def _compile(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if "No space left" in done.stderr:
        raise BuildError("the disk is full; make room and run this again")
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), "no message")
        raise BuildError(f"{command[0]} failed ({reason.strip()}); {GET_COMPILER}")
