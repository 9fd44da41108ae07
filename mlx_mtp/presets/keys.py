"""The keys of a preset: their other names in llama.cpp, and how each value is read."""

import json
import math
import re
from collections.abc import Callable
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

KV_BITS = {"f32": None, "f16": None, "bf16": None, "f8_e4m3": 8, "q8_0": 8}
KV_BITS |= {"q5_0": 5, "q5_1": 5, "q4_0": 4, "q4_1": 4, "iq4_nl": 4}

_ALIASES = {
    "model": "m",
    "hf-repo": "hf hfr",
    "hf-file": "hff",
    "ctx-size": "c",
    "n-predict": "n predict",
    "batch-size": "b batch",
    "ubatch-size": "ub ubatch",
    "cache-type-k": "ctk",
    "cache-type-v": "ctv",
    "temp": "temperature",
    "seed": "s",
    "logit-bias": "l",
    "reverse-prompt": "r",
    "reasoning": "rea",
    "reasoning-budget": "think-budget",
    "spec-draft-p-min": "draft-p-min",
    "spec-draft-model": "md model-draft",
    "json-schema": "j",
    "json-schema-file": "jf",
    "prompt": "p",
    "file": "f",
    "system-prompt": "sys",
    "system-prompt-file": "sysf",
    "typical-p": "typical",
    "top-n-sigma": "top-nsigma",
    "sampler-seq": "sampling-seq",
    "rope-scaling": "rope-scaling-type",
    "model-url": "mu",
    "docker-repo": "dr",
    "flash-attn": "fa",
    "n-gpu-layers": "ngl gpu-layers",
    "n-cpu-moe": "ncmoe",
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


def canonical(key: str) -> str:
    """The long name of `c`, `--ctx-size`, `LLAMA_ARG_CTX_SIZE`, `ctx_size` and the like."""
    name = key.lstrip("-").lower().replace("_", "-").removeprefix("llama-arg-")
    return _NAMES.get(name, name)


def _number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if low <= value <= high and abs(value) != math.inf:
            return value
        limits = f" from {low} to {high}" if high < math.inf else f" of {low} or more"
        form = "a whole number" if kind is int else "a number with a decimal point"
        raise ValueError(form + limits * (low > -math.inf))

    return read


def _switch(text: str) -> bool:
    if text.lower() not in ("on", "enabled", "true", "1", "off", "disabled", "false", "0"):
        raise ValueError("on or off")
    return text.lower() in ("on", "enabled", "true", "1")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError):
        raise ValueError('a JSON object, such as {"key": true}') from None


def _cache_type(text: str) -> str:
    if text.lower() not in KV_BITS:
        raise ValueError(f"one of {', '.join(KV_BITS)}")
    return text.lower()


def _logit_bias(text: str) -> dict[int, float]:
    if not (found := re.fullmatch(r"(\d{1,9})([+-](?:\d+\.?\d*|\.\d+)|-inf)", text.lower())):
        raise ValueError("a token id and a signed bias, such as 42-1.5")
    return {int(found[1]): float(found[2])}


def _text(text: str) -> str:
    if not text:
        raise ValueError("some text, or remove the line")
    return text


def _file(text: str) -> Path:
    if not isfile(path := expanduser(text)):  # noqa: PTH111, PTH113 (Path's own may raise)
        raise ValueError("the path of a file that exists")
    return Path(path)


READERS: dict[str, Callable[[str], Any]] = {
    "model": _text,
    "hf-repo": _text,
    "hf-file": _text,
    "ctx-size": _number(int, 0),
    "n-predict": _number(int, -2),
    "ubatch-size": _number(int, 1),
    "cache-type-k": _cache_type,
    "cache-type-v": _cache_type,
    "temp": lambda text: max(_number(float)(text), 0.0),
    "top-k": lambda text: max(_number(int)(text), 0),
    "top-p": _number(float, 0, 1),
    "min-p": _number(float, 0, 1),
    "xtc-probability": _number(float, 0, 1),
    "xtc-threshold": _number(float, 0, 1),
    "seed": _number(int, -1),
    "logit-bias": _logit_bias,
    "reverse-prompt": _text,
    "repeat-last-n": _number(int, -1),
    "repeat-penalty": _number(float, 0),
    "presence-penalty": _number(float),
    "frequency-penalty": _number(float),
    "chat-template-kwargs": _json_object,
    "chat-template": str,
    "chat-template-file": _file,
    "reasoning": lambda text: None if text.lower() in ("auto", "-1") else _switch(text),
    "reasoning-effort": _text,
    "reasoning-budget": _number(int, -1),
    "reasoning-preserve": _switch,
    "spec-type": lambda text: [kind.strip() for kind in _text(text).lower().split(",")],
    "spec-default": _switch,
    "spec-draft-n-max": _number(int, 0),
}


def read_value(name: str, text: str) -> tuple[str, Any]:
    """The key that is set, and its value. A ValueError says what the text should have been."""
    if name == "no-reasoning-preserve":
        return "reasoning-preserve", not _switch(text)
    return name, READERS.get(name, str)(text)
