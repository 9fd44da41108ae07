"""All the figures for one chip."""

import logging
import sys
from typing import Any

from .chips import CHIPS
from .mac import Mac
from .shapes import MODELS

PASSES_ON = "M4 Pro", "M5 Pro"  # the first runs our products, and the second does not


def simulate(name: str, model: Any, drafter: Any, context: Any, no_host: bool) -> dict[str, Any]:
    """It needs a process of its own, which becomes that Mac."""
    sys.modules.setdefault("torch", None)  # or transformers would spend seconds on importing it
    from .stand_ins import install

    process = install(Mac(CHIPS[name]))
    from .calibration import calibrate, median_error
    from .forecasts import forecast, host_scale, pass_costs

    logging.disable(logging.INFO)
    chips, calibration = calibrate()
    process.host_scale, chip = 0 if no_host else host_scale(), chips[name]
    forecast_models = [each for each in model if each in MODELS]
    return {
        "calibration": calibration,
        "median_error": round(median_error(calibration), 3),
        "constants": {name: chip.fitted._asdict() for name, chip in chips.items()},
        "forecasts": [
            r for m in forecast_models for r in forecast(process, chip, m, drafter, context)
        ],
        "passes": [pass_costs(process, chip, each) for each in model if name in PASSES_ON],
    }
