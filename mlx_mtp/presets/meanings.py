"""What a preset's values mean here. Each function takes out the keys that it honours in full."""

from typing import Any

from ..estimates import MAX_DEPTH
from ..files import read_small_text
from ..sampling import ONLY_THE_BEST
from .keys import KV_BITS
from .templates import read_template

Values = dict[str, Any]

_SAME = {key: key.replace("-", "_") for key in ("temp", "top-k", "top-p", "min-p", "logit-bias")}
_SAME |= {"ubatch-size": "prefill_step_size"}
_PENALTIES = {"repeat": "repetition", "presence": "presence", "frequency": "frequency"}
_DRAFTERS = {"draft-mtp": "mtp", "draft-simple": "model"}
_DRAFTERS |= dict.fromkeys(("draft-dflash", "draft-dflash2", "draft-dspark"), "block")
_WINDOW = 64  # tokens that llama.cpp's penalties count by default
RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's seed is unsigned


def take_options(values: Values, notes: list[str]) -> Values:
    """Keywords of `stream_generate`. `notes` gets a line for each that is only close."""
    options = {name: values.pop(key) for key, name in _SAME.items() if key in values}
    if options.get("top_p") == 0:
        options["top_p"] = ONLY_THE_BEST
    if (seed := values.pop("seed", -1)) not in RANDOM_SEEDS:
        options["seed"] = seed
    if values.get("n-predict"):  # 0, which only fills llama.cpp's cache, stays behind
        options["max_tokens"] = max(values.pop("n-predict"), -1)
    if "reverse-prompt" in values:
        options["stop"] = (values.pop("reverse-prompt"),)
    return options | _xtc(values) | _penalties(values) | _kv(values, notes) | _drafts(values, notes)


def _xtc(values: Values) -> Values:
    chance, threshold = values.pop("xtc-probability", 0), values.pop("xtc-threshold", 0.1)
    on = chance and threshold <= 0.5  # two tokens cannot both be above a half
    return {"xtc_probability": chance, "xtc_threshold": threshold} if on else {}


def _penalties(values: Values) -> Values:
    given = {
        f"{ours}_penalty": values.pop(f"{theirs}-penalty")
        for theirs, ours in _PENALTIES.items()
        if f"{theirs}-penalty" in values
    }
    if "repeat-last-n" not in values:
        used = [name.removesuffix("_penalty") for name, penalty in given.items() if penalty]
        return given | {f"{kind}_context_size": _WINDOW for kind in used}
    if (window := values.pop("repeat-last-n")) == 0:  # off, whatever the checkpoint recommends
        return {f"{kind}_penalty": 0 for kind in _PENALTIES.values()}
    # llama.cpp's -1 is the whole text, as mlx-lm's 0 is.
    return given | {f"{kind}_context_size": max(window, 0) for kind in _PENALTIES.values()}


def _kv(values: Values, notes: list[str]) -> Values:
    kinds = [values.pop(f"cache-type-{part}", "f16") for part in "kv"]
    widths = {KV_BITS[kind] or 16 for kind in kinds}
    if len(widths) > 1:
        notes.append(f"cache-type-k and cache-type-v differ, so both get {max(widths)} bits on MLX")
    return {"kv_bits": max(widths), "quantized_kv_start": 0} if max(widths) < 16 else {}


def _drafts(values: Values, notes: list[str]) -> Values:
    kinds = values.pop("spec-type", []) + ["ngram-mod"] * values.pop("spec-default", False)
    depth = values.pop("spec-draft-n-max", None)
    values.pop("spec-draft-model", None)  # it is loaded with the model
    if set(kinds) == {"none"}:
        return {"depth": 0}
    drafters = set()
    for kind in kinds:
        if kind in _DRAFTERS or kind.startswith("ngram-"):
            drafters.add(_DRAFTERS.get(kind, "ngram"))
        elif kind != "none":
            notes.append(f"spec-type {kind} has no match on MLX")
    options: Values = {"drafter": drafters.pop()} if len(drafters) == 1 else {}
    if depth is not None:
        options["depth"] = min(depth, MAX_DEPTH)
        if depth > MAX_DEPTH:
            notes.append(f"spec-draft-n-max is lowered to {MAX_DEPTH}, the most on MLX")
    return options


def take_template_kwargs(values: Values) -> Values:
    kwargs = dict(values.pop("chat-template-kwargs", {}))
    if template := values.pop("chat-template", None):
        kwargs["chat_template"] = read_template(template)
    if file := values.pop("chat-template-file", None):
        kwargs["chat_template"] = read_small_text(file)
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
