"""llama-server's flags, which mean what the same keys mean in a preset."""

import re

from .keys import KINDS, OPTION_KEYS, canonical
from .unsupported import REFUSED_KEYS

# Flags for its threads, devices, memory, web page and logs. A file may hold any key, but on a
# command line an unknown one is more likely a slip of the finger.
_NO_EFFECT = {
    *("jinja", "no-jinja", "reasoning-format", "n-gpu-layers", "flash-attn", "batch-size"),
    *("t", "threads", "tb", "threads-batch", "threads-http", "prio", "poll", "numa"),
    *("mmap", "no-mmap", "mlock", "lm", "load-mode", "repack", "no-repack", "warmup", "no-warmup"),
    *("fit", "fitt", "fit-target", "fitc", "fit-ctx", "sm", "split-mode", "ts", "tensor-split"),
    *("mg", "main-gpu", "dev", "ot", "override-tensor", "cmoe", "cpu-moe", "n-cpu-moe"),
    *("kvu", "kv-unified", "no-kv-unified", "nkvo", "no-kv-offload", "swa-full", "keep"),
    *("cb", "cont-batching", "cache-prompt", "cache-reuse", "ctxcp", "ctx-checkpoints"),
    *("context-shift", "no-context-shift", "bs", "backend-sampling", "slot-save-path"),
    *("mm", "mmproj", "no-mmproj", "image-min-tokens", "image-max-tokens"),
    *("ngld", "ctkd", "ctvd"),
    *("ui", "no-ui", "webui", "no-webui", "metrics", "props", "slots", "no-slots", "to", "timeout"),
    *("v", "verbose", "lv", "verbosity", "perf", "no-perf"),
    *("kvo", "kv-offload", "no-kvu", "nr", "no-host", "op-offload", "no-op-offload", "device"),
    *("dio", "direct-io", "ndio", "no-direct-io", "dt", "defrag-thold", "check-tensors"),
    *("cr", "crb", "prio-batch", "poll-batch", "nocb", "no-cont-batching", "no-cache-prompt"),
    *("swa-checkpoints", "cpent", "checkpoint-every-n-tokens", "sps", "slot-prompt-similarity"),
    *("cache-idle-slots", "no-cache-idle-slots", "sleep-idle-seconds", "models-autoload"),
    *("e", "escape", "no-escape", "no-skip-chat-parsing", "tags", "reuse-port", "path"),
    *("td", "tbd", "otd", "cmoed", "ncmoed", "devd", "draft-p-split", "cd", "crd", "cbd"),
    *("lcs", "lookup-cache-static", "lcd", "lookup-cache-dynamic", "mmu", "media-path"),
    # These tune samplers that are off, or else refused.
    *("dry-base", "dry-allowed-length", "dry-penalty-last-n", "dry-sequence-breaker"),
    *("adaptive-decay", "dynatemp-exp", "mirostat-lr", "mirostat-ent"),
    # `serve` has these itself.
    *("host", "port", "alias", "parallel", "cache-ram", "models-max"),
}
_NO_EFFECT_FAMILIES = re.compile(
    r"(no-)?(log|spec-ngram|spec-draft|cpu|mmproj|(web)?ui)-.*|.*-draft"
)


def is_known_flag(flag: str) -> bool:
    name = canonical(flag)
    known = {*OPTION_KEYS, *KINDS, *REFUSED_KEYS, *_NO_EFFECT, "json-schema-file"}
    return name in known or bool(_NO_EFFECT_FAMILIES.fullmatch(name))
