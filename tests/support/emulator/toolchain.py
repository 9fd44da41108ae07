"""Finds clang, and compiles CUDA as C++, and Metal as C++ for OpenCL, which has address spaces."""

import ctypes
import fcntl
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from mlx_mtp.files import atomic_path

from . import msl_rules, preamble
from .errors import CompileError

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("EMULATOR_CACHE") or HERE.parents[1] / ".emulator_cache").resolve()
METAL = """-x clcpp -cl-std=clc++2021 -cl-no-stdinc -cl-single-precision-constant
    -Xclang -cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space
    -D__METAL__ -D__METAL_VERSION__=310 -Xclang -fbfloat16-excess-precision=none"""
CUDA = "-x c++ -std=c++17 -fno-exceptions -fno-threadsafe-statics"
COMMON = """-nostdinc -ffp-contract=off -fno-strict-aliasing -mf16c -mfma
    -Wno-unknown-attributes -Wno-unknown-pragmas -Wno-ignored-pragmas -Wno-pass-failed
    -O1 -g1 -gdwarf-4 -fPIC -fkeep-persistent-storage-variables
    -ftrivial-auto-var-init=pattern -Wframe-larger-than=32768 -Werror=frame-larger-than"""
CHECKS = """-fsanitize=kernel-address,array-bounds,local-bounds,alignment
    -fsanitize=signed-integer-overflow,integer-divide-by-zero
    -fno-sanitize-recover=undefined -mllvm -asan-instrumentation-with-call-threshold=0
    -mllvm -asan-stack=0 -mllvm -asan-globals=1 -mllvm -asan-opt=0
    -mllvm -asan-kernel-mem-intrinsic-prefix"""


def find_clang() -> str | None:
    """The places are those of scripts/clang.sh."""
    fetched = HERE.parents[1] / ".venv-clang/bin/clang"
    names = (os.environ.get("EMULATOR_CLANG", ""), "clang-19", str(fetched))
    return next(filter(None, map(shutil.which, names)), None)


def obstacle() -> str | None:
    """Why the emulator cannot run here, if it cannot."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulator needs x86-64 Linux"
    if not {"f16c", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return "the emulator needs a CPU with F16C and FMA"
    if find_clang() is None:
        return "the emulator needs clang 19: run scripts/test, or set EMULATOR_CLANG"
    return None


def _clang(*args: object) -> str:
    done = subprocess.run([str(find_clang()), *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _flags(root: Path, checked: bool, language: str = METAL) -> list[object]:
    return [*f"{language} {COMMON} {CHECKS * checked}".split(), "-isystem", root]


@functools.cache
def _workspace() -> Path:
    """A folder with the host and the precompiled preamble, named after all that shapes them."""
    own = ("host.cpp", "include/metal_stdlib", "msl_rules.py", "preamble.py", "toolchain.py")
    texts = [(HERE / name).read_text() for name in own]
    root = CACHE / digest(texts, _clang("--version"), metadata.version("mlx"), CACHE)
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "host.so").exists():
            header = preamble.write(root)
            for checked in (False, True):
                pch = root / f"preamble{checked:d}.pch"
                emit = ("-c", "-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp")
                _clang(*_flags(root, checked), *emit, header, "-o", pch)
            with atomic_path(root / "host.so") as partial:
                flags = ("-std=c++20", "-O2", "-mf16c", "-fPIC", "-shared")
                _clang(*flags, HERE / "host.cpp", "-lstdc++", "-lm", "-o", partial)
    return root


@functools.cache
def host() -> ctypes.CDLL:
    return ctypes.CDLL(str(_workspace() / "host.so"))


@functools.cache
def build_metal(unit: str, checked: bool) -> ctypes.CDLL:
    root = _workspace()
    flags = [*_flags(root, checked), "-include-pch", root / f"preamble{checked:d}.pch"]

    def vet(source: Path) -> None:  # the dump leaves out the precompiled preamble
        ast = _clang(*flags, "-fsyntax-only", "-Xclang", "-ast-dump=json", source)
        if problems := msl_rules.violations(json.loads(ast)):
            raise CompileError("\n".join(problems))

    return _build(preamble.plain_constructors(unit), flags, vet if checked else None)


@functools.cache
def build_rewritten(unit: str, rewrite: Callable[[str], str]) -> ctypes.CDLL:
    """A Metal kernel whose optimised LLVM text, without added vectors, goes through `rewrite`."""
    root = _workspace()
    scalar = "-O2 -g0 -fno-vectorize -fno-slp-vectorize -ftrivial-auto-var-init=uninitialized"
    with tempfile.NamedTemporaryFile("w") as source:
        print(preamble.plain_constructors(unit), file=source, flush=True)
        flags = *_flags(root, False), *scalar.split(), "-include", root / "preamble.h"
        module = _clang(*flags, "-S", "-emit-llvm", source.name, "-o", "-")
    text = re.sub(r"^(; ModuleID|source_filename).*", "", module, flags=re.M)
    return _build(rewrite(text), ["-x", "ir", "-fPIC", "-mf16c", "-mfma"])


@functools.cache
def build_cuda(unit: str, checked: bool) -> ctypes.CDLL:
    shim = (HERE / "include/cuda_shim.h").read_text()
    return _build(shim + unit, _flags(_workspace(), checked, CUDA))


def _build(
    unit: str, flags: list[object], vet: Callable[[Path], None] | None = None
) -> ctypes.CDLL:
    """Compile a translation unit, unless the cache holds it, and load it."""
    if not unit.isascii():
        raise CompileError("the source must be ASCII")
    root = _workspace()
    library = root / f"{digest(unit, flags)}.so"
    if not library.exists():
        source = root / f"{os.getpid()}.cpp"
        compiled = source.with_suffix(".o")
        source.write_text(unit)
        _clang(*flags, "-c", source, "-o", compiled)
        if vet:
            vet(source)
        with atomic_path(library) as partial:
            link = ("-shared", "-Wl,-z,defs,-Bsymbolic")
            _clang(*link, compiled, root / "host.so", "-lm", "-o", partial)
        source.unlink()
        compiled.unlink()
    return ctypes.CDLL(str(library))
