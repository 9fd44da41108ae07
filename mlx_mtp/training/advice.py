"""What a run tells its user: early, what it will buy, and at the end, what to do next."""

import math
import shlex
from pathlib import Path

from ..bench.paired import Ratio
from .recipe import DATA_SHARE, Recipe

# From scratch, a head for SmolLM2-135M reached 60% held-out acceptance on so many tokens.
ENOUGH_TOKENS = 1_300_000
# Under this share of first drafts accepted, drafting pays on few machines.
USEFUL_ACCEPTANCE = 0.3


def data_forecast(rate: float, seconds: float, recipe: Recipe) -> str:
    """From the measured tokens per second, and the seconds that data generation may take."""
    tokens = min(recipe.tokens, rate * seconds)
    about = float(f"{tokens:.2g}")
    text = f"At {rate:,.0f} tokens/s, this run will collect about {about:,.0f} tokens."
    if recipe.head is None and tokens < ENOUGH_TOKENS / 2:
        minutes = math.ceil(ENOUGH_TOKENS / rate / DATA_SHARE / 60)
        text += (
            " That is little for a new head, which may then give no speed-up. One for SmolLM2-135M"
            f" reached 60% acceptance on {ENOUGH_TOKENS:,}, and collecting as many here takes a run"
            f" of about {minutes:,} minutes."
        )
    return text


def next_step(
    recipe: Recipe, out: Path, minutes: float | None, acceptance: float, speedup: Ratio | None
) -> str:
    model = ["--model", recipe.model]
    if recipe.adapter_path:
        model += ["--adapter-path", recipe.adapter_path]
    data = [word for file in recipe.data for word in ("--data", str(file))]
    longer = f"{max(60, 2 * (minutes or 0)):g}"
    more = shlex.join(
        ["mlx_mtp", "train", *model, *data, "--out", str(out), "--continue", "--minutes", longer]
    )
    if acceptance < USEFUL_ACCEPTANCE:
        return f"This head is too weak to be of use yet. To train it further:\n  {more}"
    if speedup and speedup.mean <= 1:
        return f"This head does not pay on this machine yet. To train it further:\n  {more}"
    use = shlex.join(["mlx_mtp", "generate", *model, "--head", str(out)])
    return f"To use it:\n  {use}\nTo train it further:\n  {more}"
