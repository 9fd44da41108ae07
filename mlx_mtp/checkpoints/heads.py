"""Reads a head's tensors, and writes them in our format."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import mlx.core as mx

from ..errors import MTPError
from ..files import atomic_path
from .config import Config, target_sizes
from .fetch import fetch
from .folder import Folder, read_tensors
from .gguf.file import read_gguf
from .gguf.find import find_gguf
from .gguf.model import GgufModel
from .head_file import PREFIX, Facts
from .header import Entry
from .layouts import Layout

# As `mx.load` reads them. It gives the FP8 types as bytes.
DTYPES = {
    "BF16": mx.bfloat16,
    "F16": mx.float16,
    "F32": mx.float32,
    "I32": mx.int32,
    "I64": mx.int64,
    "U16": mx.uint16,
    "U32": mx.uint32,
}


@dataclass(frozen=True)
class StoredHead:
    source: Path | str
    tensors: dict[str, mx.array]  # named as stored, less the prefix that marks them as the head's
    draft_vocab: mx.array | None
    shifted: bool | None  # whether the norms hold whole gains; None if the files do not tell
    config: Config | None = None  # a Gemma assistant's own, or that of DeepSeek-V4's DSpark
    # For messages: what it is, and the flag that names another.
    kind: ClassVar[str] = "MTP head"
    flag: ClassVar[str] = "--head"

    def misfit(self, reason: str) -> MTPError:
        return self.misfit_of(self.source, reason)

    @classmethod
    def misfit_of(cls, source: Path | str, reason: str) -> MTPError:
        return MTPError(
            f"the {cls.kind} in {source} belongs to another model ({reason}); "
            f"name this model's own with {cls.flag}"
        )


def check_made_for(layout: Layout, config: Config) -> None:
    """Before any download. No tensor of most heads would show that the vocabulary is another."""
    for key, size in target_sizes(config).items():
        if (theirs := layout.facts.made_for.get(key, size)) != size:
            what = "vocabulary" if key == "vocab_size" else "width"
            raise StoredHead.misfit_of(
                layout.source, f"it is for a {what} of {theirs!r}, not {size}"
            )


def read_layout(layout: Layout, blank: bool = False) -> StoredHead:
    """A head on the Hub is fetched first. A `blank` one has only its shapes, to try its fit.

    The tensors are lazy, unless they are read from a GGUF.
    """
    local = layout if blank else _local(layout)
    if isinstance(local.checkpoint, GgufModel):
        tensors = local.checkpoint.tensors(head=True, blank=blank)
    elif blank:
        tensors = {name: _blank(name, entry) for _, name, entry in layout.entries()}
    else:
        stored = (item for file in local_files(local) for item in read_tensors(file).items())
        tensors = {local.names[name]: tensor for name, tensor in stored if name in local.names}
    draft_vocab = tensors.pop("draft_vocab", None)
    return StoredHead(layout.source, tensors, draft_vocab, local.facts.shifted, local.facts.config)


def local_files(layout: Layout) -> list[Path]:
    """The files that hold a head. One on the Hub is fetched first."""
    local = _local(layout)
    if isinstance(local.checkpoint, GgufModel):
        return local.checkpoint.file.parts
    assert isinstance(local.checkpoint, Folder)
    return [local.checkpoint.path / file for file in sorted(local.headers)]


def _local(layout: Layout) -> Layout:
    if not isinstance(layout.checkpoint, GgufModel):
        return layout if isinstance(layout.checkpoint, Folder) else fetch(layout)
    if remote := layout.checkpoint.file.remote:
        return replace(layout, checkpoint=GgufModel(read_gguf(find_gguf(remote))))
    return layout


def _blank(name: str, entry: Entry) -> mx.array:
    dtype = DTYPES.get(entry.dtype, mx.uint8)
    if name.endswith("token_ordering"):  # whose values are checked too
        return mx.arange(math.prod(entry.shape), dtype=dtype)
    return mx.zeros(entry.shape, dtype)


def write_head(path: Path, head: StoredHead, model_config: Config, **metadata: str) -> None:
    tensors = head.tensors | ({} if head.draft_vocab is None else {"draft_vocab": head.draft_vocab})
    facts = Facts(head.shifted, head.config, target_sizes(model_config))
    with atomic_path(path) as partial:
        named = {PREFIX + name: tensor for name, tensor in tensors.items()}
        mx.save_safetensors(str(partial), named, facts.as_metadata(str(head.source)) | metadata)
