"""The keys of a preset: their other names in llama.cpp, and how each value is read."""

from os.path import expanduser, isfile

from ..errors import Kind, number
from ..options import OBJECT, OPTIONS, SWITCH, one_of

KV_BITS = {"f32": None, "f16": None, "bf16": None, "f8_e4m3": 8, "q8_0": 8}
KV_BITS |= {"q5_0": 5, "q5_1": 5, "q4_0": 4, "q4_1": 4, "iq4_nl": 4}

_ALIASES = {
    "model": "m",
    "hf-repo": "hf hfr",
    "hf-file": "hff",
    "ctx-size": "c",
    "batch-size": "b batch",
    "cache-type-k": "ctk",
    "cache-type-v": "ctv",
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
# For each key that sets one option: that option's name.
OPTION_KEYS = {name.replace("_", "-"): name for name in OPTIONS}
for _name, _option in OPTIONS.items():
    if _keys := [flag.lstrip("-") for flag in _option.spellings(flags=True, llama=True)]:
        OPTION_KEYS[_keys[0]] = _name
        _NAMES |= dict.fromkeys(_keys, _keys[0])

_TEXT = Kind("some text, or remove the line", bool)
_REASONING = Kind(
    "on, off or auto",
    (True, False, None).__contains__,
    lambda text: None if text.lower() in ("auto", "-1") else SWITCH.from_text(text),
)
# The other keys that are honoured.
KINDS = {
    **dict.fromkeys(("model", "hf-repo", "hf-file", "reasoning-effort"), _TEXT),
    **dict.fromkeys(("cache-type-k", "cache-type-v"), one_of(*KV_BITS)),
    **dict.fromkeys(("repeat-last-n", "reasoning-budget"), number(-1, whole=True)),
    **dict.fromkeys(("reasoning-preserve", "no-reasoning-preserve", "spec-default"), SWITCH),
    "ctx-size": number(0, whole=True),
    "chat-template-kwargs": OBJECT,
    "chat-template": Kind("a template"),
    "chat-template-file": Kind("the path of a file that exists", isfile, expanduser),
    "reasoning": _REASONING,
    "spec-type": Kind(_TEXT.wanted, any, lambda text: [*map(str.strip, text.lower().split(","))]),
}


def canonical(key: str) -> str:
    """The long name of `c`, `--ctx-size`, `LLAMA_ARG_CTX_SIZE`, `ctx_size` and the like."""
    name = key.lstrip("-").lower().replace("_", "-").removeprefix("llama-arg-")
    return _NAMES.get(name, name)
