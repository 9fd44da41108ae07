"""What a preset's values mean here. Each function takes out the keys that it honours in full."""

from pathlib import Path
from typing import Any

from ..defaults import MAX_DEPTH
from ..files import read_small_text
from ..options import PENALTIES, penalty_window, read_option
from .keys import KV_BITS, OPTION_KEYS
from .templates import read_template

Values = dict[str, Any]

_DRAFTERS = {"draft-mtp": "mtp", "draft-simple": "model", "draft-eagle3": "eagle3"}
_DRAFTERS |= dict.fromkeys(("draft-dflash", "draft-dflash2", "draft-dspark"), "block")
_WINDOW = 64  # tokens that llama.cpp's penalties count by default


def take_options(values: Values, notes: list[str]) -> Values:
    """Keywords of `stream_generate`. `notes` gets a line for each that is only close."""
    if values.get("spec-draft-n-max", "auto") not in ("auto", *range(MAX_DEPTH + 1)):
        notes.append(f"spec-draft-n-max is lowered to {MAX_DEPTH}, the most on MLX")
    options = _kv(values, notes)
    for key in [key for key in values if key in OPTION_KEYS]:
        options[OPTION_KEYS[key]] = read_option(OPTION_KEYS[key], f"--{key}", values.pop(key))
    if "repeat-last-n" in values:
        options |= penalty_window(values.pop("repeat-last-n"))
    for kind in PENALTIES:
        if options.get(f"{kind}_penalty"):
            options.setdefault(f"{kind}_context_size", _WINDOW)
    options |= _drafts(values, notes)
    return {name: value for name, value in options.items() if value is not None}


def _kv(values: Values, notes: list[str]) -> Values:
    kinds = [values.pop(f"cache-type-{part}", "f16") for part in "kv"]
    widths = {KV_BITS[kind] or 16 for kind in kinds}
    if len(widths) > 1:
        notes.append(f"cache-type-k and cache-type-v differ, so both get {max(widths)} bits on MLX")
    return {"kv_bits": max(widths), "quantized_kv_start": 0} if max(widths) < 16 else {}


def _drafts(values: Values, notes: list[str]) -> Values:
    kinds = values.pop("spec-type", []) + ["ngram-mod"] * values.pop("spec-default", False)
    values.pop("spec-draft-model", None)  # it is loaded with the model
    if set(kinds) == {"none"}:
        return {"depth": 0}
    drafters = set()
    for kind in kinds:
        if kind in _DRAFTERS or kind.startswith("ngram-"):
            drafters.add(_DRAFTERS.get(kind, "ngram"))
        elif kind != "none":
            notes.append(f"spec-type {kind} has no match on MLX")
    return {"drafter": drafters.pop()} if len(drafters) == 1 else {}


def take_template_kwargs(values: Values) -> Values:
    kwargs = dict(values.pop("chat-template-kwargs", {}))
    if template := values.pop("chat-template", None):
        kwargs["chat_template"] = read_template(template)
    if file := values.pop("chat-template-file", None):
        kwargs["chat_template"] = read_small_text(Path(file))
    if (thinks := values.pop("reasoning", None)) is not None:
        kwargs["enable_thinking"] = thinks
    if values.get("reasoning-budget", -1) <= 0 and values.pop("reasoning-budget", -1) == 0:
        kwargs["enable_thinking"] = False
    if (effort := values.pop("reasoning-effort", "default")) != "default":
        kwargs["reasoning_effort"] = effort
    if (keep := values.pop("reasoning-preserve", kwargs.get("preserve_reasoning"))) is not None:
        # Each family's template has its own name for it.
        drops = ("clear_thinking", "truncate_history_thinking", "drop_thinking")
        kwargs |= {"preserve_thinking": keep} | dict.fromkeys(drops, not keep)
    return kwargs


def take_gguf(values: Values) -> str | None:
    """A path, or REPO[:QUANT or file name]."""
    path, repo, file = (values.pop(key, None) for key in ("model", "hf-repo", "hf-file"))
    if repo and file:
        return f"{repo.partition(':')[0]}:{file}"
    return repo or path
