"""Wraps a kernel's body in a function: as `mx.fast.cuda_kernel` does, or to be precompiled.

It imports neither MLX nor this package, so that scripts/check_cuda can load it by its path.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_NDIM = 10
FLAT_NDIM = 4
TYPES = {
    "bfloat16": "__nv_bfloat16",
    "float16": "__half",
    "float32": "float",
    "int32": "int32_t",
    "uint32": "uint32_t",
}
_PREAMBLE = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
namespace mlx::core::cu {
using int32_t = int;
using uint32_t = unsigned;
template <typename T> struct Axes {%s};
using Shape = Axes<int>;
using Strides = Axes<long long>;
}
"""
# In place of MLX's utils.cuh, which is inside its library: all that a signature needs of it.
PREAMBLE = (
    _PREAMBLE
    % f"""
  T at[{MAX_NDIM}];
  __device__ const T& operator[](int axis) const {{ return at[axis]; }}
"""
)
# A local array that is indexed at run time would leave the registers.
FLAT_PREAMBLE = (
    _PREAMBLE
    % """
  T a, b, c, d;
  __device__ T operator[](int axis) const {
    return axis == 0 ? a : axis == 1 ? b : axis == 2 ? c : d;
  }
"""
)
_FACTS = {"shape": "Shape", "strides": "Strides", "ndim": "int"}


class Function(NamedTuple):
    name: str  # within mlx::core::cu
    parameters: dict[str, str]  # the type of each, in order
    body: str

    @property
    def text(self) -> str:
        """What follows the preamble and the header."""
        listed = ",\n".join(f"    {kind} {name}" for name, kind in self.parameters.items())
        definition = f"__global__ void {self.name}(\n{listed}) {{\n{self.body}\n}}"
        return f"namespace mlx::core::cu {{\n{definition}\n}}\n"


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
    constants = "".join(f"  {_constant(*argument)};\n" for argument in template)
    return Function(name, parameters, f"{constants}\n{spec['source']}")


def facts(function: Function) -> list[tuple[str, str]]:
    """The parameters that describe an array, such as `("x", "shape")`, in order."""
    names = (name for name, kind in function.parameters.items() if not kind.endswith("*"))
    return [(owner, fact) for owner, _, fact in (name.rpartition("_") for name in names)]


def flat(function: Function) -> str:
    """Its text for `mx.fast.precompiled_cuda_kernel`, which passes arrays and then integers.

    Each shape and each set of strides comes as `FLAT_NDIM` integers, in the order of `facts`.
    """
    parameters = {name: kind for name, kind in function.parameters.items() if kind.endswith("*")}
    gathered = ""
    for owner, fact in facts(function):
        parts = [f"{owner}_{fact}_{axis}" for axis in range(1 if fact == "ndim" else FLAT_NDIM)]
        parameters |= dict.fromkeys(parts, "int")
        gathered += f"  const {_FACTS[fact]} {owner}_{fact} = {{{', '.join(parts)}}};\n"
    text = Function(function.name, parameters, gathered + function.body).text
    return text.replace("__global__", 'extern "C" __global__')


def blocks(grid: Sequence[int], threadgroup: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The count of blocks and their size. MLX's grid is in threads, and is rounded up."""
    count = tuple(-(-threads // size) for threads, size in zip(grid, threadgroup, strict=True))
    return count, tuple(map(min, grid, threadgroup))


def _constant(name: str, value: Any) -> str:
    if isinstance(value, int):
        return f"constexpr {type(value).__name__} {name} = {str(value).lower()}"
    return f"using {name} = {type_name(value)}"
