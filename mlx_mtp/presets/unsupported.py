"""llama.cpp's settings that would change the answer, and that nothing here can honour."""

from collections.abc import Sequence
from typing import Any

# The samplers that MLX lacks, each with the values that turn it off. Requests name them too.
SAMPLERS_OFF: dict[str, tuple[float, ...]] = {
    "typical-p": (1,),
    "top-n-sigma": (-1, 0),
    "adaptive-target": (-1,),
    **dict.fromkeys(("mirostat", "dry-multiplier", "dynatemp-range"), (0,)),
}

_OFF = ("off", "disabled", "false", "0")
_HARMLESS: dict[str, tuple[Any, ...]] = {
    **SAMPLERS_OFF,
    **dict.fromkeys(("grammar", "grammar-file"), ("",)),
    **dict.fromkeys(("lora", "lora-scaled", "control-vector", "control-vector-scaled"), ("",)),
    **dict.fromkeys(("prompt", "file", "system-prompt", "system-prompt-file"), ("",)),
    **dict.fromkeys(("reasoning-budget-message", "override-kv", "api-key", "api-key-file"), ("",)),
    **dict.fromkeys(("rope-scaling", "rope-freq-base", "yarn-orig-ctx"), ("", 0)),
    **dict.fromkeys(("rope-scale", "rope-freq-scale"), (0, 1)),
    **{f"yarn-{name}": (-1,) for name in ("ext-factor", "attn-factor", "beta-slow", "beta-fast")},
    **dict.fromkeys(("ignore-eos", "no-prefill-assistant", "skip-chat-parsing"), _OFF),
    "spm-infill": _OFF,
    "prefill-assistant": ("on", "enabled", "true", "1"),
    "reasoning-budget": (),  # it is honoured, and so is gone by now, unless it asks for a budget
}
REFUSED_KEYS = (*_HARMLESS, "samplers", "sampler-seq")
USUAL_ORDER = "penalties", "top_k", "top_p", "min_p", "temperature"
_LETTERS = dict(zip("ekpmtxi", (*USUAL_ORDER, "xtc", "infill"), strict=True))


def sampler_names(samplers: str | Sequence[str]) -> list[str]:
    """From llama.cpp's `samplers`, which has names or letters."""
    names = (_LETTERS.get(name, name.replace("-", "_")) for name in samplers)
    return ["temperature" if name == "temp" else name for name in names]


def changes_answer(name: str, value: Any) -> bool:
    """Whether a preset's key that is not honoured must be refused, rather than passed over."""
    if name in ("samplers", "sampler-seq"):
        names = sampler_names(value.split(";") if name == "samplers" else value)
        return tuple(name for name in names if name in USUAL_ORDER) != USUAL_ORDER
    if name not in _HARMLESS or (text := str(value).lower()) in _HARMLESS[name]:
        return False
    try:
        return float(text) not in _HARMLESS[name]
    except ValueError:
        return True
