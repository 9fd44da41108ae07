"""Check and time the CUDA kernels at Qwen3.6-27B's shapes. It needs CuPy and PyTorch, not MLX.

Exits with 1 on a wrong result, 3 if all is right but a target is missed, and 2 if it cannot run.
"""

import argparse
import sys
from collections.abc import Sequence

from .targets import QWEN3_6_27B, Cost, Layer, Model, verdicts, whole_pass


def main(arguments: Sequence[str] | None = None, model: Model = QWEN3_6_27B) -> int:
    parser = argparse.ArgumentParser("python -m scripts.check_cuda", description=__doc__)
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4, help="the targets are for 4")
    parser.add_argument(
        "--check-only", action="store_true", help="time nothing, as for a sanitizer"
    )
    options = parser.parse_args(arguments)
    try:
        import torch

        from . import card
        from .survey import Survey
    except ImportError as error:
        parser.exit(2, f"error: {error.name} does not load; install CuPy and PyTorch for CUDA\n")
    if not torch.cuda.is_available() or torch.cuda.get_device_properties(0).major < 8:
        parser.exit(2, "error: PyTorch sees no GPU of the Ampere generation or later; use one\n")

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_properties(0).name}, sources {card.SOURCES.version()}")
    survey = Survey(options.bits, timed=not options.check_only)
    costs = {layer: cost for layer in model.layers if (cost := survey.linear(layer))}
    for tree in (False, True):
        survey.gated_delta(model, tree)
    met = _report(costs, card.copy_bandwidth()) if costs else True
    print("", *(f"WRONG: {case}" for case in survey.wrong), sep="\n")
    print(f"{len(survey.wrong)} wrong results")
    return 1 if survey.wrong else 0 if met else 3


def _report(costs: dict[Layer, Cost], bandwidth: float) -> bool:
    print(f"\nCopy bandwidth, read and written: {bandwidth / 1e9:.0f} GB/s")
    print(f"{'fastest launch':<18}{'4 tokens / 1':>12}{'of copy':>10}{'vs cuBLAS':>11}")
    for layer, cost in costs.items():
        print("{:<18}{:11.2f}x{:10.0%}{:10.2f}x".format(layer.name, *cost.ratios(bandwidth)))
    print("\nTargets, for all the products of a pass together:")
    found = verdicts(whole_pass(costs), bandwidth)
    for line, met in found.items():
        print(f"  {'met' if met else 'MISSED':<7}{line}")
    return all(found.values())


if __name__ == "__main__":
    sys.exit(main())
