"""Describes a checkpoint and its head from configs and headers alone."""

import shlex
from pathlib import Path
from typing import Any

import mlx.nn as nn

from .checkpoints import (
    Config,
    Folder,
    Found,
    GgufModel,
    Layout,
    Repo,
    Source,
    check_made_for,
    check_model_folder,
    context_size,
    named_head,
    preview,
    published_drafter,
    read_layout,
    role_of,
    sort_drafters,
    weight_bytes,
    weight_files,
)
from .engine import MemoryBudget, Options
from .errors import MTPError
from .files import readable_size
from .kernels import Kernels
from .loading.drafter import vet_drafter
from .loading.load import find_head, why_no_own_head, why_unsupported
from .loading.memory import too_large, usable_bytes
from .loading.target import check_gguf, model_class, weightless_model
from .models import FAMILIES, Target, attach
from .models.plain import PLAIN
from .models.target import fitted_head
from .models.vlm import VlmModel

Report = dict[str, Any]

CONTEXT = 32_768  # tokens whose KV cache is counted, unless the model or the user says fewer

PLACES = {
    "named": "in {source}",
    "checkpoint": "inside the checkpoint",
    "side file": "in {source}",
    "bundled": "bundled with mlx_mtp",
    "cache": "on this machine, from {source}",
    "hub": "in {source} on the Hub, and is fetched on first use",
}


def inspect(name: str, head: str | None = None, context: int | None = None) -> Report:
    """A report on a model, or on a head if that is all that `name` holds."""
    source = preview(name)
    if isinstance(source, Path) or role_of(source) == "head":
        return _head_alone(name, head)
    if isinstance(source, GgufModel):
        check_gguf(source)
    elif isinstance(source, Repo):
        source.require_weights()
    elif isinstance(source, Folder) and role_of(source) != "drafter":
        check_model_folder(source.path)
    config = source.json("config.json")
    kind = model_class(name, config)
    command = ["mlx_mtp", "generate", "--model", name, *(["--head", head] if head else [])]
    if drafter := head and _named_drafter(head, config):
        head = None  # the model's own stays loaded beside it
    context = context or min(CONTEXT, context_size(config) or CONTEXT)
    if kind in (None, VlmModel):  # a repo's own code is never run, and mlx-vlm's may compute
        found = None if head is None else Found("named", named_head(head))
        kv_cache, why_none = None, None if found else why_no_own_head(config)
        if found:
            check_made_for(found.layout, config)
    else:
        attach(model := weightless_model(config), Kernels(), None)
        # The server's own estimate, which reads shapes from a pass that is never run.
        kv_cache = MemoryBudget(Target(model), None, 0, 0).kv_bytes(context, Options())
        found = _find_head(model, source, head)
        why_none = None if found else model.mtp.why_no_head
    weights = _weight_bytes(source, found)
    weights = weights and weights + (drafter["bytes"] if drafter else 0)
    needed = weights and weights + (kv_cache or 0)
    command += ["--prompt", "Hello", *["--trust-remote-code"] * (kind is None)]
    block = published_drafter(source)
    return {
        "kind": "model",
        "model": name,
        "family": config["model_type"],
        "mtp_supported": kind in FAMILIES,
        "quantization": _quantisation(source),
        "head": found and _head(found),
        "why_no_head": why_none,
        "block_drafter": block
        and {"repo": block.repo, "bytes": block.size, "downloaded": block.folder is not None},
        "named_drafter": drafter or None,
        "context": context,
        "memory_weights": weights,
        "memory_kv_cache": kv_cache,
        "memory_needed": needed,
        "memory_present": usable_bytes(),
        "fits": None if needed is None else needed <= usable_bytes(),
        "next_command": shlex.join(command),
    }


def describe(report: Report) -> str:
    rows = _model_rows(report) if report["kind"] == "model" else _head_rows(report)
    rows["Next"] = report["next_command"]
    return "\n".join(f"{label + ':':<14}{text}" for label, text in rows.items() if text)


def _model_rows(report: Report) -> dict[str, Any]:
    head, needed, kv_cache = report["head"], report["memory_needed"], report["memory_kv_cache"]
    where = head and f"{readable_size(head['bytes'])}, {PLACES[head['place']].format(**head)}"
    present = readable_size(report["memory_present"])
    quantisation = (f"{key} {value}" for key, value in (report["quantization"] or {}).items())
    warning = too_large(report["model"], report["memory_weights"] or 0)
    if report["fits"] is False and not warning:
        warning = "the weights fit, but not so long a context; use a shorter one, or --kv-bits"
    return {
        "Family": report["family"],
        "Quantisation": ", ".join(quantisation) or "none",
        "Head": where or f"none: {report['why_no_head']}",
        "Drafter": _described_drafter(report["named_drafter"], report["block_drafter"]),
        "Memory": f"{readable_size(needed) if needed else 'unknown'} needed, {present} present",
        "KV cache": kv_cache
        and f"{readable_size(kv_cache)} of that, at {report['context']:,} tokens",
        "Warning": warning,
    }


def _head_rows(report: Report) -> dict[str, Any]:
    sizes = ", ".join(f"{key} {size}" for key, size in report["made_for"].items())
    return {
        "Head": f"{readable_size(report['head']['bytes'])}, with no model",
        "Made for": ", ".join(filter(None, (report["base_model"], sizes)))
        or "its files do not say",
    }


def _named_drafter(name: str, model: Config) -> Report | None:
    """None unless it is a drafter that reads the model's layers. One that cannot fit is refused."""
    if not sort_drafters(name, None, model).drafter:
        return None
    source = Folder(own.parent) if isinstance(own := preview(name), Path) else own
    if isinstance(source, Repo):
        source.require_weights()
    kind, _ = vet_drafter(source.json("config.json"), name, model)
    return {"source": name, "kind": kind, "bytes": weight_bytes(source)}


def _described_drafter(named: Report | None, block: Report | None) -> str | None:
    if named:
        return f"{named['source']}, {readable_size(named['bytes'])}; {named['kind']}"
    if not block:
        return None
    size = f", {readable_size(block['bytes'])}" if block["bytes"] else ""
    use = "it is downloaded" if block["downloaded"] else "--draft-model auto fetches it"
    return f"{block['repo']}{size}; {use}"


def _head_alone(name: str, other_head: str | None) -> Report:
    layout = named_head(name)
    if other_head is not None:
        raise MTPError(f"{name} is a head, not a model; name its model, and this as --head")
    base = next((header.metadata.get("base_model") for header in layout.headers.values()), None)
    model = base if base and "/" in base else "MODEL"  # of a local model it has only the name
    return {
        "kind": "head",
        "head": _head(Found("named", layout)),
        "base_model": base,
        "made_for": layout.facts.made_for,
        "next_command": shlex.join(["mlx_mtp", "inspect", "--model", model, "--head", name]),
    }


def _find_head(model: nn.Module, source: Source, head: str | None) -> Found | None:
    """The head that `load` would take. It is built from tensors that have only their shapes."""
    config = source.json("config.json")

    def build(layout: Layout) -> None:
        try:
            fitted_head(model, read_layout(layout, blank=True))
        except AttributeError:  # the model lacks a part that the plain head needs
            raise MTPError(f"{why_unsupported(config)}; leave out --head") from None

    model.mtp.family = model.mtp.family or PLAIN  # only a real pass could tell otherwise
    return find_head(model, source, config, head, build)


def _head(found: Found) -> Report:
    return {"place": found.place, "source": found.layout.source, "bytes": found.layout.size}


def _weight_bytes(source: Source, found: Found | None) -> int | None:
    """The weights and the head. None if the Hub does not give the files' sizes."""
    weights = weight_bytes(source)
    if not weights or found is None:
        return weights or None
    if found.layout.checkpoint == source and not isinstance(source, GgufModel):
        files = weight_files(source)
        weights -= sum(entry.size for file, _, entry in found.layout.entries() if file in files)
    return weights + found.layout.size


def _quantisation(source: Source) -> dict[str, Any] | None:
    if isinstance(source, GgufModel):
        return {"quant_method": "gguf", "mode": source.file.file_type}
    config = source.json("config.json")
    stated = config.get("quantization") or config.get("quantization_config")
    if not isinstance(stated, dict):
        return None
    keys = ("quant_method", "mode", "bits", "group_size")
    return {key: stated[key] for key in keys if key in stated}
