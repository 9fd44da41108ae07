"""Wraps a kernel's body as `mx.fast.cuda_kernel` does, which only MLX's CUDA build can show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_NDIM = 10
TYPES = {
    "bfloat16": "__nv_bfloat16",
    "float16": "__half",
    "float32": "float",
    "int32": "int32_t",
    "uint32": "uint32_t",
}
# In place of MLX's utils.cuh, which is inside its library: all that a signature needs of it.
PREAMBLE = f"""#include <cuda_bf16.h>
#include <cuda_fp16.h>
namespace mlx::core::cu {{
using int32_t = int;
using uint32_t = unsigned;
template <typename T> struct Axes {{
  T at[{MAX_NDIM}];
  __device__ const T& operator[](int axis) const {{ return at[axis]; }}
}};
using Shape = Axes<int>;
using Strides = Axes<long long>;
}}
"""
_FACTS = {"shape": "Shape", "strides": "Strides", "ndim": "int"}


class Function(NamedTuple):
    name: str  # within mlx::core::cu
    parameters: dict[str, str]  # the type of each, in order
    text: str  # what follows the preamble and the header


def type_name(dtype: Any) -> str:
    """For a type of MLX or PyTorch, or its name."""
    return TYPES[str(dtype).rpartition(".")[2]]


def function(
    spec: dict[str, Any],
    inputs: Sequence[Any],
    output_dtypes: Sequence[Any],
    template: Sequence[tuple[str, Any]],
) -> Function:
    """`inputs` need only a `dtype` and an `ndim`."""
    parameters = {}
    for name, x in zip(spec["input_names"], inputs, strict=True):
        parameters[name] = f"const {type_name(x.dtype)}*"
        # MLX looks for the text, so a mention of past_keys_shape would bring keys_shape too.
        for fact, kind in _FACTS.items():
            if x.ndim and f"{name}_{fact}" in spec["source"]:
                parameters[f"{name}_{fact}"] = f"const __grid_constant__ {kind}"
    for name, dtype in zip(spec["output_names"], output_dtypes, strict=True):
        parameters[name] = f"{type_name(dtype)}*"

    values = [int(v) if isinstance(v, int) else type_name(v).strip("_") for _, v in template]
    name = "_".join(map(str, ("custom_kernel", spec["name"], *values)))
    listed = ",\n".join(f"    {kind} {parameter}" for parameter, kind in parameters.items())
    constants = "".join(f"  {_constant(*argument)};\n" for argument in template)
    text = f"__global__ void {name}(\n{listed}) {{\n{constants}\n{spec['source']}\n}}"
    return Function(name, parameters, f"namespace mlx::core::cu {{\n{text}\n}}\n")


def blocks(grid: Sequence[int], threadgroup: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The count of blocks and their size. MLX's grid is in threads, and is rounded up."""
    count = tuple(-(-threads // size) for threads, size in zip(grid, threadgroup, strict=True))
    return count, tuple(map(min, grid, threadgroup))


def _constant(name: str, value: Any) -> str:
    if isinstance(value, int):
        return f"constexpr {type(value).__name__} {name} = {str(value).lower()}"
    return f"using {name} = {type_name(value)}"
