"""The metadata and the table of tensors of a GGUF, which may be split into several files."""

import math
import re
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from ...errors import MTPError, first_line
from .. import holes
from ..header import Entry

MAGIC = b"GGUF"
ASSISTANT = "gemma4-assistant"
PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
OPENING_BYTES = 1024
MAX_HEAD_TENSORS = 128  # a head has one layer, and an assistant four
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    file: Path
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of GGUF's
    start: int
    nbytes: int
    unpacked: bool = False  # whether it is read as floats, though it is quantised

    def rows(self, first: int, count: int) -> np.ndarray:
        """The bytes of those rows. They are read, since mapped pages would count as our memory."""
        width = self.nbytes // math.prod(self.shape[:-1])
        data = np.fromfile(self.file, np.uint8, count * width, offset=self.start + first * width)
        return data.reshape(count, width)


@dataclass(frozen=True, eq=False)
class Gguf:
    parts: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    remote: str | None = None  # REPO:FILE, if only its tables have been read from the Hub

    def __str__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def kind(self) -> str:
        """The type that holds most of its bytes."""
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.kind] += tensor.nbytes
        return max(sizes, key=sizes.__getitem__, default="F32")

    @property
    def file_type(self) -> str:
        """The name under which it was quantised, such as Q4_K_M, which is a mix of types."""
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        return names.get(self.metadata.get("general.file_type", -1)) or self.kind

    @property
    def has_head(self) -> bool:
        return any("nextn." in name for name in self.tensors)

    @property
    def is_head_only(self) -> bool:
        return self.role == "head"

    @cached_property
    def role(self) -> str:
        """One of "model", "head", "drafter" and "other", such as a projector or an adapter."""
        role = _stated_role(self.metadata) if self.tensors else "other"
        has_layers = any(name.startswith("blk.0.") for name in self.tensors)
        return "head" if role == "model" and self.has_head and not has_layers else role

    @cached_property
    def tokenizer(self) -> dict[str, Any]:
        prefix = "tokenizer.ggml."
        return {k.removeprefix(prefix): v for k, v in self.metadata.items() if k.startswith(prefix)}

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def get(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own values, such as `block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise MTPError(f"{self} lacks {self.architecture}.{key}; convert the model again")
        return value


def role_by_opening(data: bytes) -> str | None:
    """The role of a file with too many tensors for a head, from the texts that open its metadata.

    That spares reading the rest, which takes up to a second.
    """
    texts: list[str] = []
    at = 24  # after the version and two counts
    with suppress(struct.error):
        if data[:4] == MAGIC and _LENGTH.unpack_from(data, 8)[0] > MAX_HEAD_TENSORS:
            while len(texts) % 2 == 0 or data[at] == GGUFValueType.STRING:
                start = at + _LENGTH.size + 4 * (len(texts) % 2)  # a value comes after its type
                at = start + _LENGTH.unpack_from(data, start - _LENGTH.size)[0]
                if at >= len(data):
                    break
                texts.append(data[start:at].decode(errors="replace"))
    metadata = dict(zip(texts[::2], texts[1::2], strict=False))
    return _stated_role(metadata) if "general.architecture" in metadata else None


def _stated_role(metadata: dict[str, Any]) -> str:
    architecture = str(metadata.get("general.architecture", "clip"))
    if architecture == "clip" or metadata.get("general.type", "model") != "model":
        return "other"
    if architecture.startswith(("dflash", "dspark", "eagle")):
        return "drafter"
    return "head" if architecture.endswith(("assistant", "mtp")) else "model"


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes, since Ollama's files are named by their digests."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    with suppress(OSError):
        return path.is_file() and opening(path).startswith(MAGIC)
    return False


def opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(OPENING_BYTES)


def part_names(name: str) -> list[str]:
    """The names of all parts of the GGUF of which `name` is one."""
    if not (match := PART.search(name)):
        return [name]
    stem, count = name[: match.start()], int(match[1])
    return [f"{stem}-{n:05}-of-{count:05}{match[2]}" for n in range(1, count + 1)] or [name]


def read_gguf(path: Path) -> Gguf:
    """Read the tables of `path` and of its other parts, but none of their tensors."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        if not path.is_file() or _table(path).metadata.get("split.count", 0) > 1:
            raise MTPError(
                f"{path} is one of {len(parts)} parts; download {missing.name} beside it"
            )
        parts = [path]  # they have been merged under the name of one
    return joined(parts, list(map(_table, parts)))


def require_finished(file: Gguf) -> None:
    for part in file.parts:
        own = ((name, t) for name, t in file.tensors.items() if t.file == part)
        entries = {name: Entry(t.kind, t.shape, t.start, t.start + t.nbytes) for name, t in own}
        holes.require_finished(part, entries)


def joined(parts: list[Path], tables: list["Table"], remote: str | None = None) -> Gguf:
    metadata = tables[0].metadata
    tensors = {name: tensor for table in tables for name, tensor in table.tensors.items()}
    if metadata.get("split.count", 1) > len(parts):
        raise MTPError(
            f"{parts[0]} is one of {metadata['split.count']} parts; "
            "give them all their published names, and put them in one folder"
        )
    return Gguf(parts, metadata, tensors, remote)


class Table(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    size: int  # in the file


def read_table(path: Path) -> Table:
    if not opening(path).startswith(MAGIC):
        raise MTPError(f"{path} is not a GGUF file; download it again")
    try:
        reader = _Reader(path)
        metadata = {name: reader.value(field) for name, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise MTPError(
                f"{path} has a type of tensor that the gguf package does not know "
                f"({first_line(error)}); upgrade that package, or choose another quantisation"
            ) from None
        raise MTPError(f"{path} is cut off or damaged; download it again") from None
    tensors = {
        t.name: Tensor(
            path, t.tensor_type.name, tuple(t.shape.tolist()[::-1]), t.data_offset, t.n_bytes
        )
        for t in reader.tensors
    }
    return Table(metadata, tensors, int(reader.data_offset))


def _table(path: Path) -> Table:
    stat = path.stat()
    return _cached(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=4)
def _cached(path: Path, stamp: tuple[int, ...]) -> Table:
    """Each step of loading opens the file."""
    return read_table(path)


class _Reader(gguf.GGUFReader):
    """Reads an array in one go. The package makes two NumPy arrays for each token and merge, which
    takes 19 seconds and 500 MB for Qwen's vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self._arrays: dict[int, list[Any]] = {}  # by the identity of the part that stands for each
        super().__init__(path)

    def value(self, field: gguf.ReaderField) -> Any:
        is_array = field.types[0] == GGUFValueType.ARRAY
        return self._arrays[id(field.parts[-1])] if is_array else field.contents()

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        at = orig_offs + 12
        if count > len(data) // 8 and kind == GGUFValueType.STRING:
            raise ValueError("an array is longer than the file")
        if kind == GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(data, at)[0]
                items.append(str(data[start:at], "utf-8"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[GGUFValueType(kind)], count, at)
            items, at = numbers.tolist(), at + numbers.nbytes
        part = self.data[orig_offs:at]
        self._arrays[id(part)] = items
        return at - orig_offs, [part], [0], [GGUFValueType.ARRAY]
