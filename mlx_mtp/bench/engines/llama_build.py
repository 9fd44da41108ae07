"""Finds the user's llama-server, and learns its flags and what holds it back."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ...errors import MTPError
from ..results.row import UNFAIR
from .child import output_of
from .server import listening

INSTALL = (
    "install it with 'brew install llama.cpp', or build github.com/ggml-org/llama.cpp "
    "and name its llama-server with --llama-server"
)
OLDEST_BUILD = 9222  # older ones spell the flags for speculation otherwise
SMALL_BATCH_METAL = 11476  # the build from which Metal has kernels for 2-16 tokens
# A build from a source archive or a shallow clone counts only the commits that it has.
FIRST_REAL_NUMBER = 1000
_VECTORS = re.compile(r"\b(AVX\w*|NEON|SVE|VSX|VXE|RISCV_V|LSX) = 1")


@dataclass(frozen=True)
class Build:
    server: Path
    help: str
    number: int | None
    commit: str
    features: str  # llama.cpp's system_info line
    devices: str

    def __str__(self) -> str:
        name = f"b{self.number}" if self.number else "of unknown build"
        features = " ".join(re.findall(r"(\w+) = 1\b", self.features.partition("|")[2]))
        return f"llama.cpp {name} ({self.commit})" + f", with {features}" * bool(features)

    @property
    def files(self) -> list[Path]:
        """The server and the libraries beside it, which a rebuild changes."""
        server = self.server.resolve()
        return [server, *sorted(filter(Path.is_file, server.parent.glob("lib*")))]

    def knows(self, word: str) -> bool:
        """Whether its help has this flag or value."""
        return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", self.help))

    def handicaps(self, device: str) -> list[str]:
        """Why its speed on MLX's `device` may be less than llama.cpp can do."""
        unfair = f"so it is slower than llama.cpp can be; build it from source {UNFAIR}"
        notes = []
        if device == "cpu" and not self.features:
            notes.append("This llama.cpp does not say which vector instructions it uses.")
        elif device == "cpu" and not _VECTORS.search(self.features):
            notes.append(f"This llama.cpp uses no wide vector instructions, {unfair}")
        elif device == "cuda" and not re.search(r"\b(CUDA|Vulkan)\d", self.devices):
            notes.append(f"This llama.cpp does not use the GPU, {unfair}")
        elif device == "metal" and not re.search(r"\b(MTL\d|Metal)", self.devices):
            notes.append(f"This llama.cpp does not use Metal, {unfair}")
        if device == "metal" and (self.number or 0) < SMALL_BATCH_METAL:
            age = "is" if self.number else "has no build number, and may be"
            why = UNFAIR if self.number else "to be sure."
            notes.append(
                f"This llama.cpp {age} older than b{SMALL_BATCH_METAL}, whose Metal kernels for "
                f"2-16 tokens make its MTP faster; update it {why}"
            )
        return notes


def find_build(named: str | Path | None) -> Build | None:
    """`named` is llama-server or its folder. Without it, the one on PATH, if any."""
    path = Path(named).expanduser().absolute() if named else None
    found = shutil.which(
        path / "llama-server" if path and path.is_dir() else path or "llama-server"
    )
    if found is None:
        if named:
            raise MTPError(f"{named} is not a program; give --llama-server llama-server's path")
        return None
    text = output_of([found, "--version"])
    version = re.search(r"version: (?:.*\(build )?(\d+)(?: \(|, commit )(\w+)\)", text)
    usage = output_of([found, "--help"])
    if "--port" not in usage:
        raise MTPError(f"{found} does not answer as llama-server does; {INSTALL}")
    number, commit = (int(version[1]), version[2]) if version else (0, "unknown")
    real = number if number >= FIRST_REAL_NUMBER else None
    if (real or OLDEST_BUILD) < OLDEST_BUILD or "draft-mtp" not in usage:
        raise MTPError(
            f"{found} is older than llama.cpp b{OLDEST_BUILD}; "
            "update it, or leave llama.cpp out of --engines"
        )
    devices = output_of([found, "--list-devices"])
    return Build(Path(found), usage, real, commit, _features(found), devices)


def _features(server: str) -> str:
    """It prints them as it starts, and then ends for want of a model."""
    with TemporaryDirectory() as empty:
        text = output_of([server, "--verbose", "--model", Path(empty, "none"), *listening()])
    found = re.search(r"system_info: (.*)", text)
    return found[1] if found else ""
