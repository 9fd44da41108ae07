"""What a bug report needs: the machine, versions and each kernel's verdict. Nothing personal."""

import platform
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import device, machine
from ..kernels import Kernels, Weight
from ..kernels.check import Checker
from ..kernels.gpu import GpuKernels
from ..loading.memory import usable_bytes
from ..loading.tuning import Usage, check_kernels, checker_of
from ..models import Target
from .curve import curve_table, measure_acceptance, measure_curve, measure_drafters
from .forecast import CODE, PROSE, Curve
from .stand_in import stand_in_model

PACKAGES = ("mlx-mtp", "mlx", "mlx-lm")
CUDA_BUILDS = ("mlx-cuda-12", "mlx-cuda-13")
DRAFTER_NAMES = {
    "mtp": "MTP head, measured",
    "block": "Block drafter, measured",
    "model": "Draft model, measured",
    "assumed": "A typical MTP head, since the model has no drafter",
}
TYPICAL = {"code": CODE, "prose": PROSE}  # acceptance, where there is no drafter to measure
BANDWIDTH_MATRIX = (32768, 8192)  # 512 MiB, which no processor's cache holds


def examine(model: nn.Module | None = None, tokenizer: Any = None) -> dict[str, Any]:
    """With a model, the verdicts are those for its layers, and a forecast follows."""
    device.use_device()
    target = Target(model or stand_in_model())
    builds = [name for name in CUDA_BUILDS if machine.version(name) != "not installed"]
    report = {
        "chip": machine.chip(),
        "system": machine.system(),
        "memory_gb": round(memory_gb(), 1),
        "bandwidth_gb_s": round(_bandwidth(target.kernels) / 1e9, 1),
        "versions": {"python": platform.python_version()}
        | {p: machine.version(p) for p in (*PACKAGES, *builds)},
        "backend": target.kernels.name,
        "kernels": _kernels(target),
        "not_run": getattr(target.kernels, "withheld", ""),
    }
    if getattr(target.kernels, "generation", 0) in (13, 14) and target.dtype == mx.bfloat16:
        report["advice"] = (
            "M1 and M2 have no bfloat16 arithmetic, so try --dtype float16, above all for prompts. "
            "It rounds differently, and some models overflow in it."
        )
    if model is not None:
        report["forecast"] = _forecasts(model, tokenizer)
    return report


def memory_gb() -> float:
    """Of the device that MLX runs on."""
    return (usable_bytes() if device.current() == "cuda" else machine.memory_bytes()) / 2**30


def describe(report: dict[str, Any]) -> str:
    lines = [
        f"Chip: {report['chip']} ({report['system']})",
        f"Memory: {report['memory_gb']} GB, read at {report['bandwidth_gb_s']} GB/s",
        f"Versions: {', '.join(' '.join(item) for item in report['versions'].items())}",
        f"Kernels: {report['backend']}",
    ]
    lines += [f"  {kernel['name']:<18} {kernel['verdict']}" for kernel in report["kernels"]]
    if report["not_run"]:
        lines.append(f"  not run: {report['not_run']}")
    lines += [report["advice"]] if "advice" in report else []
    if forecast := report.get("forecast"):
        lines += ["", "Verify pass, measured:", curve_table({"time": Curve(forecast["ms"])})]
        for name, own in (forecast["drafters"] or {"assumed": forecast}).items():
            lines += ["", *_describe_drafter(name, own)]
    return "\n".join(lines)


def _describe_drafter(name: str, forecast: dict[str, Any]) -> list[str]:
    title = DRAFTER_NAMES.get(name, f"{name}, measured")
    start, step, even = forecast["draft_start"], forecast["draft_step"], forecast["break_even"]
    lines = [
        f"{title}: {start:.1%} of a pass, and {step:.1%} for each draft",
        "Forecast, modelled from those costs:",
        "  it never pays" if even is None else f"  it pays from {even:.0%} acceptance",
    ]
    source = "assumed" if name == "assumed" else "measured"
    line = "at {acceptance:.0%} acceptance ({source}): {speedup:.2f}x, at depth {depth}"
    return lines + [f"  {task} {line.format(**forecast[task], source=source)}" for task in TYPICAL]


def _bandwidth(kernels: Kernels) -> float:
    """Bytes per second of a one-token product, which is what limits plain decoding."""
    weight = Weight(mx.ones(BANDWIDTH_MATRIX, mx.bfloat16))
    x = mx.ones((1, BANDWIDTH_MATRIX[1]), mx.bfloat16)
    mx.eval(weight.matrix, x)
    # Only on a CPU is stock MLX too slow to show it.
    kernels = Kernels() if isinstance(kernels, GpuKernels) else type(kernels)()
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        mx.eval(kernels.matmul(x, weight))
        seconds.append(time.perf_counter() - began)
    return weight.matrix.nbytes / min(seconds)


def _kernels(target: Target) -> list[dict[str, Any]]:
    if not (checker := checker_of(target.kernels)):
        return []
    check_kernels(target.model, Usage())
    return [_kernel(op.name, checker) for op in checker.backend.ops]


def _kernel(op: str, checker: Checker) -> dict[str, Any]:
    """`used` counts the sizes of pass in which it runs."""
    profile, plans = checker.profile, checker.backend.plans
    sizes = sorted({tokens for (tokens, _), plan in plans.items() if op in plan})
    if op in profile.barred:
        sizes, words = [], f"not used: {profile.barred[op]}".replace(str(Path.home()), "~")
    elif op in checker.failed:
        sizes, words = [], "not used: its check met an error, and is repeated at the next start"
    elif not any(key.startswith(f"{op} ") for key in profile.right):
        sizes, words = [], "not needed so far"
    elif sizes:
        words = f"right, and used in passes of {', '.join(map(str, sizes))} tokens"
    else:
        words = "right, but no faster than stock"
    return {"name": op, "verdict": words, "used": len(sizes)}


def _forecasts(model: nn.Module, tokenizer: Any) -> dict[str, Any]:
    """One for each drafter. The first one's keys are also at the top, or else a typical head's."""
    curve = measure_curve(model)
    drafters = {
        name: _forecast(
            replace(curve, draft_start=cost.per_step, draft_step=cost.per_token),
            {task: measure_acceptance(model, tokenizer, name, task) for task in TYPICAL},
        )
        for name, cost in measure_drafters(model, tokenizer).items()
    }
    return {
        "ms": {tokens: round(ms, 3) for tokens, ms in curve.ms.items()},
        "has_head": model.mtp.head is not None,
        **next(iter(drafters.values()), _forecast(curve, TYPICAL)),
        "drafters": drafters,
    }


def _forecast(curve: Curve, acceptances: dict[str, float]) -> dict[str, Any]:
    forecast: dict[str, Any] = {
        "draft_start": round(curve.draft_start, 4),
        "draft_step": round(curve.draft_step, 4),
        "break_even": curve.break_even(),
    }
    for text, acceptance in acceptances.items():
        depth, speedup = curve.best(acceptance)
        forecast[text] = {"acceptance": acceptance, "depth": depth, "speedup": round(speedup, 2)}
    return forecast
