"""llama-server's flags, which mean what the same keys mean in a preset."""

from .keys import READERS, canonical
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
    *("mm", "mmproj", "no-mmproj", "no-mmproj-offload", "image-min-tokens", "image-max-tokens"),
    *("ngld", "spec-draft-ngl", "ctkd", "ctvd", "spec-draft-n-min", "spec-draft-p-min"),
    *("ui", "no-ui", "webui", "no-webui", "metrics", "props", "slots", "no-slots", "to", "timeout"),
    *("v", "verbose", "lv", "verbosity", "perf", "no-perf"),
}
_NO_EFFECT_PREFIXES = ("log-", "spec-ngram-")


def is_known_flag(flag: str) -> bool:
    name = canonical(flag)
    known = {*READERS, *REFUSED_KEYS, *_NO_EFFECT, "no-reasoning-preserve", "spec-draft-model"}
    return name in known or name.startswith(_NO_EFFECT_PREFIXES)
