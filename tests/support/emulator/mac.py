"""Makes this process an M1 whose GPU is the emulator. MLX's own operations run on the CPU."""

import functools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_mtp import api, machine
from mlx_mtp.kernels.backend import Plan
from mlx_mtp.kernels.metal import MetalKernels
from mlx_mtp.loading import tuning

from .kernel import EmulatedKernel


class _NoSearch(tuning._Search):
    """The emulator's speed means nothing, so every kernel stays on."""

    def __init__(self, kernels: Any, passes: Any, kind: Any, start: Plan, thorough: bool) -> None:
        super().__init__(kernels, passes, kind, kernels.default_plan, thorough)

    def candidates(self) -> Iterator[Plan]:
        return iter(())


def become_a_mac() -> None:
    """The package is imported by now, so mlx-lm has found no Metal, and has built no kernel."""
    from mlx_lm.models import gated_delta

    facts = {"device_name": "Apple M1 (emulated)", "architecture": "applegpu_g13g"}
    facts |= {"max_recommended_working_set_size": machine.memory_bytes()}
    mx.gpu, mx.metal.is_available, mx.device_info = mx.cpu, lambda: True, lambda *_: facts
    mx.fast.metal_kernel = functools.partial(EmulatedKernel, checked=False)
    gated_delta.gated_delta_kernel = gated_delta.gated_delta_ops
    MetalKernels.untimed_plan = lambda kernels: kernels.default_plan
    tuning._Search, api.check_kernels = _NoSearch, lambda model, usage: None
