"""Reads kernel sources into the form that `mx.fast.metal_kernel` and `cuda_kernel` take.

It imports neither MLX nor this package, so that scripts/check_cuda can load it by its path.
"""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

_INCLUDE = re.compile(r'^#include "(.+)"$', re.M)

_PAIR = "gate_matrix gate_scales gate_biases up_matrix up_scales up_biases"
_CACHE = "keys key_scales key_biases values value_scales value_biases"
_ATTENTION = f"queries {_CACHE} tail_keys tail_values paths tail_tokens span scale rows window"
_WRITTEN = "keys past_keys values decay beta past_values past_decay past_beta"
_PROJECTED = "qkv z b a past_qkv past_b past_a"
_SAMPLING = "logits ids keys temp trimmed"
_FILTERS = "filters top_k top_p log_min_p min_tokens"
_ARGUMENTS = {  # each kernel's inputs and outputs
    "matmul": ("x matrix scales biases", "y"),
    "swiglu": (f"x {_PAIR}", "y"),
    "attend": (_ATTENTION, "partial"),
    "attend_vectors": (_ATTENTION, "partial"),
    "attend_merge": ("partial", "out"),
    "gated_delta": (f"state queries {_WRITTEN} paths accepted commit", "out saved"),
    "gated_delta_layer": (
        f"state window {_PROJECTED} conv a_log dt_bias gain spans tree eps",
        "out saved saved_window",
    ),
    "add_norm": ("x y gain y_gain scale eps", "total normed"),
    "norm_rope": (
        "queries keys values query_gain key_gain periods positions turned eps log_base scale",
        "out",
    ),
    "route": ("logits bias scale", "indices scores"),
    "experts_swiglu": (f"x indices {_PAIR}", "hidden"),
    "experts_down": ("hidden indices scores matrix scales biases", "y"),
    "sample_chunks": (_SAMPLING, "tops masses winners"),
    "sample": (f"{_SAMPLING} tops masses winners {_FILTERS}", "tokens"),
}
# These read slices in place, by their strides.
_STRIDED = {"attend", "attend_vectors", "gated_delta", "gated_delta_layer", "norm_rope", "route"}


class Sources:
    """A top-level folder of the checkout, installed as `mlx_mtp/<folder>_sources`."""

    def __init__(self, folder: str, body_suffix: str, header_suffix: str) -> None:
        package = Path(__file__).resolve().parents[2]
        installed = package / f"{folder}_sources"
        self._folder = installed if installed.is_dir() else package.parent / folder
        self._suffixes = body_suffix, header_suffix

    @functools.cached_property
    def texts(self) -> dict[str, str]:
        """Without comments and indents, as MLX copies and hashes the text at every launch."""
        return {
            path.name: re.sub(r"^ +| *//.*", "", path.read_text("utf-8"), flags=re.M)
            for path in sorted(self._folder.iterdir())
            if path.suffix in self._suffixes
        }

    def version(self) -> str:
        return hashlib.sha256(repr(self.texts).encode()).hexdigest()[:16]

    def spec(self, name: str) -> dict[str, Any]:
        """The arguments that make the kernel whose function's body is in the file `name`."""
        body, (inputs, outputs) = name + self._suffixes[0], _ARGUMENTS[name]
        header = "".join(f'\n#line 1 "{file}"\n{self.texts[file]}' for file in self._headers(body))
        return {
            "name": name,
            "input_names": inputs.split(),
            "output_names": outputs.split(),
            "header": _INCLUDE.sub("", header),
            "source": f'#line 1 "{body}"\n{_INCLUDE.sub("", self.texts[body])}',
            "ensure_row_contiguous": name not in _STRIDED,
        }

    def _headers(self, name: str) -> list[str]:
        """The files that `name` includes, each after those that it needs."""
        direct = _INCLUDE.findall(self.texts[name])
        return list(dict.fromkeys(found for one in direct for found in (*self._headers(one), one)))


METAL = Sources("metal", ".metal", ".h")
CUDA = Sources("cuda", ".cu", ".cuh")
