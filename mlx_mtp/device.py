"""Which device MLX runs on. No import of mlx-lm here: it ties its stream to the device then set."""

import os

import mlx.core as mx

from .errors import MTPError, require_mlx

_CURES = {
    "metal": "it needs a Mac with Apple silicon",
    "cuda": 'it needs Linux, an NVIDIA GPU with its driver, and the extra "cuda12" or "cuda13"',
}
# MLX reads these when it first needs them. The user's own values stand.
_ENVIRONMENT = {
    # With TF32, as on NVIDIA's GPUs and Apple's from M5, float32 would round otherwise in a pass of
    # several tokens than in a pass of one.
    "MLX_ENABLE_TF32": "0",
}
_CUDA_ENVIRONMENT = {
    # Each depth has its own graphs, and MLX raises an error once it has built twice as many in all
    # as it keeps.
    "MLX_CUDA_GRAPH_CACHE_SIZE": "2000",
    "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
}


def present() -> list[str]:
    """The devices that MLX can use here, the preferred one first."""
    return ["metal"] * mx.metal.is_available() + ["cuda"] * mx.cuda.is_available() + ["cpu"]


def current() -> str:
    return present()[0] if mx.default_device() == mx.gpu else "cpu"


def use_device(name: str = "auto") -> None:
    """Make it MLX's default device. `auto` keeps that: the GPU, unless someone changed it."""
    if name not in ("auto", "cpu", *_CURES):
        raise MTPError(f"device is {name!r}; use 'auto', 'metal', 'cuda' or 'cpu'")
    require_mlx()
    found = present()
    if name not in ("auto", *found):
        raise MTPError(
            f"there is no {name} device here, as {_CURES[name]}; use {' or '.join(found)}"
        )
    if name not in ("auto", current()):
        mx.set_default_device(mx.Device(mx.cpu if name == "cpu" else mx.gpu))
    environment = _ENVIRONMENT | (_CUDA_ENVIRONMENT if current() == "cuda" else {})
    for variable, value in environment.items():
        os.environ.setdefault(variable, value)
