"""The head's folder: its tensors, the record of how it was made, and a card for the Hub."""

import json
import re
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from ..checkpoints import Folder, StoredHead, write_head
from ..errors import MTPError
from ..files import atomic_folder, atomic_path, remove_abandoned
from .advice import USEFUL_ACCEPTANCE
from .dataset import writing

FORMAT_VERSION = 1
HEAD, RECORD, CARD = "mtp.safetensors", "training.json", "README.md"
# A head that ships in the package goes to any model whose config agrees on all of these.
IDENTITY = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "rope_theta",
)


def check_free(out: Path, overwrite: bool) -> None:
    remove_abandoned(out)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not _holds_record(out):
        raise MTPError(f"{out} exists, and holds no trained head; give --out another name")
    if not overwrite:
        raise MTPError(
            f"{out} holds a head; add --continue or --overwrite, or give --out another name"
        )


def finished_runs(out: Path) -> list[dict[str, Any]]:
    """The records of the runs that made the head in `out`, the oldest first."""
    if not (out.is_dir() and _holds_record(out)):
        raise MTPError(f"{out} holds no finished head; leave out --continue")
    record = dict(Folder(out).json(RECORD))
    if not isinstance(record.get("prompts"), int) or not isinstance(
        record.get("earlier_runs", []), list
    ):
        raise MTPError(f"{out / RECORD} is damaged; use --head {out} --overwrite, not --continue")
    return [*record.pop("earlier_runs", []), record]


def _holds_record(out: Path) -> bool:
    """Other programs write a training.json too."""
    with suppress(MTPError):
        return "mlx_mtp" in Folder(out).json(RECORD)
    return False


def write_folder(
    out: Path, head: StoredHead, config: dict[str, Any], record: dict[str, Any]
) -> None:
    record = {"format": FORMAT_VERSION, "mlx_mtp": metadata.version("mlx-mtp"), **record}
    model = record["recipe"]["model"]

    def write(folder: Path) -> None:
        identity = json.dumps({key: config[key] for key in IDENTITY if key in config})
        facts = {"base_model": model, "base_config": identity, "training": json.dumps(record)}
        for name, text in ((RECORD, json.dumps(record, indent=2)), (CARD, _card(model, record))):
            with atomic_path(folder / name) as partial:
                partial.write_text(text + "\n", encoding="utf-8")
        # Last, so that a folder in which a run was killed is known by its record as ours.
        write_head(folder / HEAD, head, config, **facts)

    with writing(out), nullcontext(out) if out.exists() else atomic_folder(out) as folder:
        write(folder)


def _card(model: str, record: dict[str, Any]) -> str:
    # The Hub refuses a card whose base model is not a repo's name.
    base = f"base_model: {model}\n" if re.fullmatch(r"[\w.-]+/[\w.-]+", model) else ""
    name = re.sub(r"[^\w./ -]", "_", model)
    shares = ", ".join(f"{share:.0%}" for share in record["held_out_acceptance"])
    weak = record["held_out_acceptance"][0] < USEFUL_ACCEPTANCE
    caution = "**This head is undertrained, and is unlikely to give a speed-up.**\n\n" * weak
    return f"""---
{base}library_name: mlx
tags: [mlx, mtp, speculative-decoding]
---

# An MTP head for {name}

{caution}`mlx_mtp train` distilled it from the model's own answers, as `{RECORD}` records.
On held-out answers, its first drafts matched the model's greedy tokens this often:
{shares}.

    mlx_mtp generate --model "{name}" --head <this repo or folder>"""
