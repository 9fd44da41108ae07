"""Describes a checkpoint and its head from configs and headers alone."""

import shlex
from typing import Any

import mlx.nn as nn

from .checkpoints import (
    Checkpoint,
    Folder,
    Found,
    GgufModel,
    Layout,
    Repo,
    Search,
    check_made_for,
    check_model_folder,
    context_size,
    downloaded,
    is_head_only,
    local_path,
    model_in,
    named_head,
    names_gguf,
    placeholder_head,
    preview_gguf,
    published_drafter,
    weight_files,
)
from .checkpoints.layouts import in_gguf
from .checkpoints.search import first_in
from .engine import MemoryBudget, Options
from .errors import MTPError
from .files import readable_size
from .kernels import Kernels
from .loading.load import why_no_own_head, why_unsupported
from .loading.memory import too_large, usable_bytes
from .loading.target import model_class, weightless_model, whole_model
from .models import FAMILIES, Target, attach
from .models.config import Config
from .models.plain import PLAIN
from .models.target import fitted_head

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
    checkpoint = _open(name)
    if isinstance(checkpoint, Layout):
        if head is not None:
            raise MTPError(f"{name} is a head, not a model; name its model, and this as --head")
        return _head_alone(name, checkpoint)
    config = checkpoint.json("config.json")
    kind = model_class(name, config)
    model = None if kind is None else weightless_model(config)  # a repo's own code is never run
    if model is not None:
        attach(model, Kernels(), None)
    context = context or min(CONTEXT, context_size(config) or CONTEXT)
    kv_cache = None if model is None else _kv_bytes(model, context)
    found, why_none = _find_head(checkpoint, config, model, head)
    weights = _weight_bytes(checkpoint, found)
    needed = weights and weights + (kv_cache or 0)
    command = ["mlx_mtp", "generate", "--model", name, *(["--head", head] if head else [])]
    command += ["--prompt", "Hello", *["--trust-remote-code"] * (kind is None)]
    return {
        "kind": "model",
        "model": name,
        "family": config["model_type"],
        "mtp_supported": kind in FAMILIES,
        "quantization": _quantisation(checkpoint),
        "head": found and _head(found),
        "why_no_head": why_none,
        "block_drafter": _block_drafter(checkpoint),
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
        "Drafter": (block := report["block_drafter"]) and _described_drafter(block),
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


def _open(name: str) -> Checkpoint | GgufModel | Layout:
    """A Hub model is described from its download if that is whole, else from the Hub."""
    if names_gguf(name):
        file, remote_head = preview_gguf(name)
        return (file.is_head_only and in_gguf(GgufModel(file))) or whole_model(file, remote_head)
    path = local_path(name)
    if path and path.is_file():
        return named_head(path)
    if found := path or downloaded(name):
        folder = model_in(Folder(found))
        try:
            if layout := _lone_head(folder):
                return layout
            check_model_folder(folder.path)
            return folder
        except MTPError:
            if path:
                raise
    repo = model_in(Repo(name))
    if layout := _lone_head(repo):
        return layout
    repo.require_weights()
    return repo


def _lone_head(checkpoint: Checkpoint) -> Layout | None:
    config = checkpoint.json("config.json")
    return first_in(checkpoint) if is_head_only(config) or "model_type" not in config else None


def _head_alone(name: str, layout: Layout) -> Report:
    base = next(iter(layout.headers.values())).metadata.get("base_model")
    model = base if base and "/" in base else "MODEL"  # of a local model it has only the name
    command = ["mlx_mtp", "inspect", "--model", model, "--head", name]
    return {
        "kind": "head",
        "head": _head(Found("named", layout)),
        "base_model": base,
        "made_for": layout.facts.made_for,
        "next_command": shlex.join(command),
    }


def _find_head(
    checkpoint: Checkpoint | GgufModel, config: Config, model: nn.Module | None, head: str | None
) -> tuple[Found | None, str | None]:
    """The head that `load` would take, or why there is none."""
    if head is not None:
        layout = named_head(head)
        check_made_for(layout, config)
        if model is not None:
            _check_fit(model, config, layout)
        return Found("named", layout), None
    if model is None or type(model) not in FAMILIES:
        return None, why_no_own_head(config)
    search = Search(checkpoint, config)
    for found in search:
        with search.noting():
            _check_fit(model, config, found.layout)
            return found, None
    return None, search.why_none()


def _check_fit(model: nn.Module, config: Config, layout: Layout) -> None:
    """Builds the head as `load` does, from tensors that have only their shapes."""
    if isinstance(layout.checkpoint, GgufModel):  # whose shapes are known only once it is read
        return
    model.mtp.family = model.mtp.family or PLAIN
    try:
        fitted_head(model, placeholder_head(layout))
    except AttributeError:  # the model lacks a part that the plain head needs
        raise MTPError(f"{why_unsupported(config)}; leave out --head") from None


def _kv_bytes(model: nn.Module, tokens: int) -> int:
    """The server's own estimate, which reads shapes from a pass that is never run."""
    return MemoryBudget(Target(model), [], 0, 0).kv_bytes(tokens, Options())


def _head(found: Found) -> Report:
    return {"place": found.place, "source": found.layout.source, "bytes": found.layout.size}


def _block_drafter(checkpoint: Checkpoint | GgufModel) -> Report | None:
    if (found := published_drafter(checkpoint)) is None:
        return None
    return {"repo": found.repo, "bytes": found.size, "downloaded": found.folder is not None}


def _described_drafter(block: Report) -> str:
    size = f", {readable_size(block['bytes'])}" if block["bytes"] else ""
    use = "it is downloaded" if block["downloaded"] else "--draft-model auto fetches it"
    return f"{block['repo']}{size}; {use}"


def _weight_bytes(checkpoint: Checkpoint | GgufModel, found: Found | None) -> int | None:
    """The weights and the head as stored. None if the Hub does not give the files' sizes."""
    if isinstance(checkpoint, GgufModel):  # whose tensors grow as they are loaded
        holder, size = (found.layout.checkpoint, found.layout.size) if found else (None, 0)
        head = holder.loaded_bytes(head=True) if isinstance(holder, GgufModel) else size
        return checkpoint.loaded_bytes() + head
    sizes = {file: checkpoint.size(file) or 0 for file in weight_files(checkpoint)}
    if not all(sizes.values()):
        return None
    if found is None:
        return sum(sizes.values())
    counted = sizes if found.layout.checkpoint == checkpoint else {}
    besides = (entry.size for file, _, entry in found.layout.entries() if file not in counted)
    return sum(sizes.values()) + sum(besides)


def _quantisation(checkpoint: Checkpoint | GgufModel) -> dict[str, Any] | None:
    if isinstance(checkpoint, GgufModel):
        return {"quant_method": "gguf", "mode": checkpoint.file.kind}
    config = checkpoint.json("config.json")
    stated = config.get("quantization") or config.get("quantization_config")
    if not isinstance(stated, dict):
        return None
    keys = ("quant_method", "mode", "bits", "group_size")
    return {key: stated[key] for key in keys if key in stated}
