"""Compiles the CUDA kernels once for all processes. MLX would compile them at every start."""

import functools
import hashlib
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import mlx.core as mx

from ...errors import first_line
from ...files import atomic_path, cache_folder
from ..gpu.linear import Program
from . import signature

log = logging.getLogger("mlx_mtp")

_SCALARS = {int: mx.int32, float: mx.float32}  # the arrays that MLX makes of them


class Compiler:
    """NVRTC, which comes with MLX's CUDA build, for one compute capability such as `sm_90`."""

    def __init__(self, architecture: str) -> None:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        if not (headers := find_nvidia_header_directory("cudart")):
            raise RuntimeError("CUDA's headers were not found")
        _, major, minor = nvrtc.nvrtcVersion()
        self.version = f"nvrtc-{major}.{minor}-{architecture}"
        self._nvrtc = nvrtc
        self._options = [f"-arch={architecture}", "-std=c++17", f"-I{headers}"]

    def compile(self, text: str, *options: str) -> tuple[bytes, str]:
        """The machine code, and what the compiler said."""
        nvrtc, flags = self._nvrtc, [flag.encode() for flag in (*self._options, *options)]
        _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            said = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, said)
            report = said.rstrip(b"\0").decode()
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise RuntimeError(report)
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return bytes(cubin), report
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def find_compiler() -> Compiler | None:
    """For the GPU that MLX runs on."""
    try:
        facts = mx.device_info()
        major, minor = (facts[f"compute_capability_{part}"] for part in ("major", "minor"))
        return Compiler(f"sm_{major}{minor}")
    except Exception as error:  # a package, a library or the GPU may be missing
        log.debug("The CUDA kernels will be compiled at every start: %s.", first_line(error))
        return None


class _Operand(NamedTuple):
    dtype: mx.Dtype
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class CachedKernel:
    """Is called as the result of `mx.fast.cuda_kernel` is, and becomes `fallback` on any trouble.

    MLX gives a precompiled kernel no strides, so strided inputs are copied.
    """

    def __init__(self, compiler: Compiler, spec: dict[str, Any], fallback: Program) -> None:
        self._compiler, self._spec, self._fallback = compiler, spec, fallback
        self._cubins: dict[str, bytes] = {}
        self._bound = functools.lru_cache(1024)(self._bind)
        self._works = True

    def __call__(self, *, inputs: Sequence[Any], template: Any, **call: Any) -> list[mx.array]:
        if self._works:
            operands = tuple(
                (x.dtype, x.shape) if isinstance(x, mx.array) else (_SCALARS[type(x)], ())
                for x in inputs
            )
            try:
                bound = self._bound(operands, tuple(call["output_dtypes"]), tuple(template))
                return mx.fast.precompiled_cuda_kernel(
                    inputs=inputs, ensure_row_contiguous=True, **bound, **call
                )
            except Exception as error:  # MLX calls this function experimental
                log.debug("MLX compiles %s itself: %s.", self._spec["name"], first_line(error))
                self._works = False
        return self._fallback(inputs=inputs, template=template, **call)

    def _bind(self, operands: Any, output_dtypes: Any, template: Any) -> dict[str, Any]:
        inputs = [_Operand(*operand) for operand in operands]
        function = signature.function(self._spec, inputs, output_dtypes, template)
        text = signature.FLAT_PREAMBLE + self._spec["header"] + signature.flat(function)
        if text not in self._cubins:
            self._cubins[text] = self._cubin(function.name, text)
        shapes = dict(zip(self._spec["input_names"], (x.shape for x in inputs), strict=True))
        scalars: list[int] = []
        for owner, fact in signature.facts(function):
            shape = shapes[owner]
            if len(shape) > signature.FLAT_NDIM:
                raise ValueError(f"{owner} has over {signature.FLAT_NDIM} axes")
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            padding = [0] * (signature.FLAT_NDIM - len(shape))
            values = {"shape": [*shape, *padding], "strides": strides + padding}
            scalars += values.get(fact, [len(shape)])
        return {"name": function.name, "compiled_source": self._cubins[text], "scalars": scalars}

    def _cubin(self, name: str, text: str) -> bytes:
        """A file holds the code after its digest, since the driver trusts what it is given."""
        key = hashlib.sha256(f"{self._compiler.version}\n{text}".encode()).hexdigest()[:16]
        path = cache_folder() / "cuda" / f"{name}-{key}.bin"
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
        cubin, _ = self._compiler.compile(text)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as partial:
                partial.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        return cubin
