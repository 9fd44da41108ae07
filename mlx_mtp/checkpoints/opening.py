"""Opens a model on this machine, in either of its forms."""

from pathlib import Path

from ..files import fingerprint, weights_fingerprint
from .folder import Folder, weight_files
from .gguf.file import read_gguf
from .gguf.model import GgufModel


def open_model(path: Path) -> Folder | GgufModel:
    return GgufModel(read_gguf(path)) if path.is_file() else Folder(path)


def model_bytes(path: Path) -> int:
    """About what the model will take in memory."""
    model = open_model(path)
    if isinstance(model, GgufModel):
        return model.loaded_bytes()
    return sum(map(model.size, weight_files(model)))


def model_fingerprint(path: Path) -> str:
    return fingerprint(read_gguf(path).parts) if path.is_file() else weights_fingerprint(path)
