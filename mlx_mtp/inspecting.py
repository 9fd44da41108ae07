"""Describes a checkpoint and its head from configs and headers alone."""

import shlex
from typing import Any

from .checkpoints import (
    Checkpoint,
    Folder,
    Found,
    GgufModel,
    Repo,
    Search,
    check_model_folder,
    downloaded,
    local_path,
    names_gguf,
    preview_gguf,
    published_drafter,
    weight_files,
)
from .errors import MTPError
from .files import readable_size
from .loading.load import why_no_own_head
from .loading.memory import too_large, usable_bytes
from .loading.target import model_class, whole_model
from .models import FAMILIES

Report = dict[str, Any]

PLACES = {
    "checkpoint": "inside the checkpoint",
    "side file": "in {source}",
    "bundled": "bundled with mlx_mtp",
    "cache": "on this machine, from {source}",
    "hub": "in {source} on the Hub, and is fetched on first use",
}


def inspect(name: str) -> Report:
    checkpoint = _open(name)
    config = checkpoint.json("config.json")
    kind = model_class(name, config)
    search = Search(checkpoint, config)
    found = next(iter(search), None) if kind in FAMILIES else None
    why_none = search.why_none() if kind in FAMILIES else why_no_own_head(config)
    needed = _needed(checkpoint, found)
    command = ["mlx_mtp", "generate", "--model", name, "--prompt", "Hello"]
    return {
        "model": name,
        "family": config["model_type"],
        "mtp_supported": kind in FAMILIES,
        "quantization": _quantisation(checkpoint),
        "head": found and _head(found),
        "why_no_head": None if found else why_none,
        "block_drafter": _block_drafter(checkpoint),
        "memory_needed": needed,
        "memory_present": usable_bytes(),
        "fits": None if needed is None else needed <= usable_bytes(),
        "next_command": shlex.join(command + ["--trust-remote-code"] * (kind is None)),
    }


def describe(report: Report) -> str:
    head, needed = report["head"], report["memory_needed"]
    where = head and f"{readable_size(head['bytes'])}, {PLACES[head['place']].format(**head)}"
    present = readable_size(report["memory_present"])
    quantisation = (f"{key} {value}" for key, value in (report["quantization"] or {}).items())
    rows = {
        "Family": report["family"],
        "Quantisation": ", ".join(quantisation) or "none",
        "Head": where or f"none: {report['why_no_head']}",
        "Drafter": (block := report["block_drafter"]) and _described_drafter(block),
        "Memory": f"{readable_size(needed) if needed else 'unknown'} needed, {present} present",
        "Warning": too_large(report["model"], needed or 0),
        "Next": report["next_command"],
    }
    return "\n".join(f"{label + ':':<14}{text}" for label, text in rows.items() if text)


def _open(name: str) -> Checkpoint | GgufModel:
    """A Hub model is described from its download if that is whole, else from the Hub."""
    if names_gguf(name):
        return whole_model(*preview_gguf(name))
    path = local_path(name)
    if folder := path or downloaded(name):
        try:
            check_model_folder(folder)
            return Folder(folder)
        except MTPError:
            if path:
                raise
    repo = Repo(name)
    repo.require_weights()
    return repo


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


def _needed(checkpoint: Checkpoint | GgufModel, found: Found | None) -> int | None:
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
