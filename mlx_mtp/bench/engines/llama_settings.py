"""llama-server's flags for each setting that is tried, and its names for our sampling values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import device
from ...checkpoints import Gguf
from ...errors import MTPError
from ...options import OPTIONS, GenerationOptions
from ...presets import Preset, keys
from ..results.row import LLAMA_CPP, PLAIN
from .child import llama_environment
from .llama_build import Build
from .server import Engine, Job

MTP, DRAFT_MODEL, BLOCK, EAGLE = "draft-mtp", "draft-simple", "draft-dflash", "draft-eagle3"
# For each --spec-type: its name in a report, our `drafter` of that kind, and the depths for `auto`.
KINDS = {
    MTP: ("MTP", "mtp", (1, 2, 3, 4)),
    DRAFT_MODEL: ("draft model", "model", (2, 3, 5, 8)),
    BLOCK: ("block drafter", "block", (3, 7, 15)),
    EAGLE: ("EAGLE-3", "eagle3", (2, 3, 4)),
}
BLOCK_KINDS = {"dflash": BLOCK, "eagle3": EAGLE}  # by the architecture of the GGUF
USUAL_DEPTH = 3
CONFIDENT = 16, "0.75"  # a long draft that ends where the draft model is unsure
# Kind, tokens matched and tokens drafted: its default, and two that draft sooner. ngram-mod is
# left out because it remembers earlier requests, and would copy a repeated run from the last.
NGRAMS = (("ngram-simple", 12, 48), ("ngram-simple", 3, 6), ("ngram-map-k", 4, 12))
# The keys of a preset that bear on speed. Others could open a port, or write files.
PASSED_ON = ["flash-attn", "n-gpu-layers", "n-cpu-moe", "batch-size", "ubatch-size"]
PASSED_ON += ["cache-type-k", "cache-type-v"]

_SAME = ["top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold"]
_SAME += ["presence_penalty", "frequency_penalty"]


class Drafter(NamedTuple):
    kind: str  # its --spec-type
    file: Gguf | None = None  # None for a head inside the model's own file


def drafters_of(model: Gguf, draft: Gguf | None, preset: Preset) -> list[Drafter]:
    """Those that the files offer, of the kinds that our own engine may use."""
    found = {MTP: Drafter(MTP)} if model.has_head else {}
    if draft:
        kind = BLOCK_KINDS.get(draft.architecture, MTP if draft.is_head_only else DRAFT_MODEL)
        found[kind] = Drafter(kind, draft)
    return [drafter for kind, drafter in found.items() if allows(preset, kind)]


def allows(preset: Preset, kind: str) -> bool:
    return preset.options.get("drafter", "auto") in ("auto", KINDS[kind][1])


def settings(
    build: Build, drafters: Sequence[Drafter], preset: Preset, depths: Sequence[int | str]
) -> dict[str, list[str]]:
    """Flags by the setting's name. It has no automatic depth, so `auto` tries several."""
    found = {PLAIN: list[str]()} if 0 in depths else {}
    if drafting := [depth for depth in depths if depth != 0]:
        for drafter in drafters:
            found |= _drafted_by(drafter, build, preset, drafting)
        found |= {} if drafters else _ngrams(preset)
    if device.current() != "cpu" or preset.options.get("temp"):
        # Sampling in the graph spares a copy of the logits. Each try is one more loaded model, so
        # of the depths that stand in for `auto` only the usual one gets it.
        tried = (PLAIN, *(f"depth {USUAL_DEPTH if d == 'auto' else d}" for d in drafting))
        for name in [name for name in found if name.endswith(tried)]:
            found[f"{name}, backend sampling"] = [*found[name], "--backend-sampling"]
    # Its default, flash attention, is the slower on some CPUs. A quantised cache needs it.
    chosen = "flash-attn" in preset.values or "kv_bits" in preset.options
    if device.current() == "cpu" and "auto" in depths and not chosen:
        ways = {"": [], ", no flash attention": ["--flash-attn", "off"]}
        found = {name + way: found[name] + more for name in found for way, more in ways.items()}
    return found


def _ngrams(preset: Preset) -> dict[str, list[str]]:
    found = {}
    for kind, matched, drafted in NGRAMS:
        sizes = [f"--spec-{kind}-size-n", str(matched), f"--spec-{kind}-size-m", str(drafted)]
        found[f"{kind} {matched}/{drafted}"] = _drafting(preset, kind, drafted) + sizes
    return found


def withheld(preset: Preset) -> list[str]:
    """The preset's keys that neither a flag nor a request takes to llama.cpp."""
    shared = [key for key, name in keys.OPTION_KEYS.items() if f"--{key}" in OPTIONS[name].llama]
    used = {*shared, *keys.KINDS, *PASSED_ON, "spec-draft-p-min", "spec-draft-model"}
    return [key for key in preset.values if key not in used]


def _drafted_by(
    drafter: Drafter, build: Build, preset: Preset, depths: list[int | str]
) -> dict[str, list[str]]:
    kind, (name, _, automatic) = drafter.kind, KINDS[drafter.kind]
    if not build.knows(kind):
        raise MTPError(f"this llama.cpp cannot run a {name} ({kind}); update it")
    fixed = {each for depth in depths for each in (automatic if depth == "auto" else [depth])}
    found = {f"{name} depth {depth}": _drafting(preset, kind, depth) for depth in sorted(fixed)}
    if preset.options.get("temp") and build.knows("--spec-draft-sampling"):
        # Rejection sampling accepts more drafts than its default, and costs more: either may win.
        sampling = ["--spec-draft-sampling", "probabilistic"]
        found |= {f"{setting}, sampled": flags + sampling for setting, flags in found.items()}
    if "auto" in depths and kind == DRAFT_MODEL:
        depth, threshold = CONFIDENT
        found[f"{name} depth {depth}, p-min {threshold}"] = _drafting(preset, kind, *CONFIDENT)
    if "auto" in depths and preset.options.get("drafter", "auto") == "auto":
        # Our `auto` copies long matches too, which is most of its gain on an edit.
        both = _drafting(preset, f"ngram-simple,{kind}", USUAL_DEPTH)
        found[f"{name} depth {USUAL_DEPTH}, n-grams"] = both
    file = ["--model-draft", str(drafter.file.path)] if drafter.file else []
    return {setting: flags + file for setting, flags in found.items()}


def _drafting(preset: Preset, kind: str, depth: int | str, threshold: str = "") -> list[str]:
    """The depth and the threshold are always given, since their defaults differ between builds."""
    threshold = threshold or preset.values.get("spec-draft-p-min", "0")
    return ["--spec-type", kind, "--spec-draft-n-max", str(depth), "--spec-draft-p-min", threshold]


def common_flags(preset: Preset, context: int, threads: int | None, clients: int) -> list[str]:
    """`context` is one request's. llama-server divides its own among the slots."""
    flags = ["--ctx-size", str(context * clients), "--parallel", str(clients)]
    flags += ["--offline", "--no-webui"]
    # Checkpoints serve only its prompt cache, and would split and slow a hybrid model's prefill.
    flags += ["--cache-ram", "0", "--ctx-checkpoints", "0"]
    flags += ["--fit", "off"]  # or it might leave layers on the CPU to keep a margin of memory
    flags += ["--threads", str(threads)] if threads else []
    flags += ["--device", "none"] if device.current() == "cpu" else []
    for key in PASSED_ON:
        flags += [f"--{key}", str(preset.values[key]).lower()] if key in preset.values else []
    return flags


def llama_server(build: Build, model: Gguf, flags: list[str]) -> Engine:
    def bodies(job: Job) -> list[dict[str, Any]]:
        return [request(job, ids) for ids in job.prompts]

    command = [str(build.server), "--model", str(model.path), *flags]
    return Engine(LLAMA_CPP, command, llama_environment(), "/completion", bodies)


def request(job: Job, ids: list[int]) -> dict[str, Any]:
    """Every sampling value is sent, since llama.cpp's defaults are not mlx-lm's."""
    options, biases = GenerationOptions(**job.options), job.options.get("logit_bias", {})
    body: dict[str, Any] = {name: getattr(options, name) for name in _SAME} | {
        "prompt": ids,
        "n_predict": job.max_tokens,
        "cache_prompt": False,
        "return_tokens": True,
        # In its own order: ours, with top-p first, would make it sort the whole vocabulary.
        "samplers": ["penalties", "top_k", "top_p", "min_p", "xtc", "temperature"],
        "temperature": options.temp,
        "min_keep": job.options.get("min_tokens_to_keep", 0),
        "seed": job.options["seed"] % (2**32 - 1),
        "repeat_penalty": options.repetition_penalty or 1.0,
        "repeat_last_n": _window(job.options, len(ids) + job.max_tokens),
        "logit_bias": [[t, max(bias, -1e30)] for t, bias in biases.items()],
    }
    body["top_p"] = body["top_p"] or 1.0  # mlx-lm's 0 is no filter
    body["top_k"] = max(body["top_k"], 0) if body["temperature"] else 1
    return body


def _window(options: dict[str, Any], length: int) -> int:
    """llama.cpp has one window for all three penalties."""
    for kind, neutral in (("repetition", 1), ("presence", 0), ("frequency", 0)):
        if options.get(f"{kind}_penalty") not in (None, 0, neutral):
            return options.get(f"{kind}_context_size", 20) or length
    return 0
