"""Writes the headers that precede a kernel: the shim of Metal's library, then MLX's own."""

import re
from pathlib import Path

import mlx.core as mx

MLX_INCLUDE = Path(mx.__file__).parent / "include"
MLX_KERNELS = "mlx/backend/metal/kernels"
SCALARS = "float half bfloat int uint short ushort char uchar long ulong"


def plain_constructors(text: str) -> str:
    """clang cannot build a temporary with a `thread` constructor, so drop that qualifier."""
    for name in set(re.findall(r"\b(?:struct|class)\s+(\w+)", text)):
        text = re.sub(rf"(\b{name}\((?:[^()]|\([^()]*\))*\)\s*)thread\b", r"\1", text)
    return text


def _builtins(shim: str) -> list[str]:
    """MLX's bfloat wrappers call Apple's builtins. Using one that the shim lacks fails to link."""
    wrappers = (MLX_INCLUDE / MLX_KERNELS / "bf16_math.h").read_text("utf-8")
    lines = ["template <class T, class... A> T emu_missing(T, A...);"]
    for name in sorted(set(re.findall(r"__metal_(\w+)\(", wrappers))):
        if not re.search(rf"EMU_\w+\((H, )?{name}\b|(float|Simd<T>) {name}\(", shim):
            lines.append(f"#define __metal_{name} emu_missing")
        elif name.startswith("simd_") or name == "fma":
            lines.append(f"#define __metal_{name} metal::{name}")
        else:  # drop the trailing fast-math flag
            args = "x, y" if f"EMU_MATH2(H, {name}," in shim else "x"
            lines.append(f"#define __metal_{name}({args}, fast) metal::{name}({args})")
    return lines + [
        f"#define __METAL_{mode}_MATH__ 0" for mode in ("MAYBE_FAST", "FAST", "PRECISE")
    ]


def write(root: Path) -> Path:
    """Fill the include folder `root`. Returns the header that includes the others."""
    shim = (Path(__file__).parent / "include/metal_stdlib").read_text()
    (root / "metal_stdlib").write_text(shim)
    for name in ("metal_math", "metal_simdgroup", "metal_simdgroup_matrix"):
        (root / name).write_text("#include <metal_stdlib>\n")
    (root / MLX_KERNELS).mkdir(parents=True, exist_ok=True)
    for path in (MLX_INCLUDE / MLX_KERNELS).glob("*.h"):
        text = plain_constructors(path.read_text("utf-8"))
        (root / MLX_KERNELS / path.name).write_text(text, "utf-8")
    constructors = (
        f"#define {scalar}{size}(...) (emu::make<{scalar}, {size}>(__VA_ARGS__))\n"
        for scalar in SCALARS.split()
        for size in (2, 3, 4)
    )
    (root / "emu_vector_constructors.h").write_text("".join(constructors))
    lines = ["#include <metal_stdlib>", *_builtins(shim), f'#include "{MLX_KERNELS}/utils.h"\n']
    header = root / "preamble.h"
    header.write_text("\n".join(lines))
    return header
