"""The model that a sweep measures and its drafters, as far as they can be known unloaded."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoints import (
    GgufModel,
    Search,
    downloaded,
    find_gguf,
    local_files,
    local_path,
    model_fingerprint,
    named_head,
    names_gguf,
    open_model,
    published_drafter,
    read_drafter,
    repo_of,
    sort_drafters,
)
from ...errors import MTPError, first_line
from ...files import fingerprint
from ...loading.drafter import vet_drafter
from ...loading.load import draft_model_name
from ...loading.target import load_tokenizer, model_class, model_folder, require_adapters
from ...models import FAMILIES
from ...presets import Preset
from ..prompts import encode, padded
from .matrix import Matrix

_RECURRENT = ("linear_", "mamba_", "ssm_", "conv_")  # how such layers' keys begin in a config


class Drafters(NamedTuple):
    """The files of a preset's drafters on MLX."""

    name: str | None  # as `load` takes it in `draft_model`
    head: list[Path]
    drafter: Path | None  # a block drafter or EAGLE-3
    model: Path | None

    @property
    def fingerprint(self) -> list[str]:
        whole = filter(None, (self.drafter, self.model))
        return [fingerprint(self.head), *map(model_fingerprint, whole)]

    @property
    def size(self) -> int:
        return sum(map(_loaded_bytes, filter(None, (self.drafter, self.model))))


class Subject:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix, trust = matrix, matrix.trust_remote_code
        self.path = model_folder(matrix.model, None, trust).absolute()  # a folder, or a GGUF
        self.adapters = Path(matrix.adapter_path).absolute() if matrix.adapter_path else None
        if self.adapters:
            require_adapters(self.adapters)
        self._files = open_model(self.path)
        self.gguf = self._files.file if isinstance(self._files, GgufModel) else None
        self.name = short_name(self.path)
        self.config, self.nbytes = self._files.json("config.json"), _loaded_bytes(self.path)
        self._text = self.config.get("text_config", self.config)
        self._tokenizer = load_tokenizer(self.path, self.config, None, trust)
        self.ends: list[int] = sorted(self._tokenizer.eos_token_ids)
        self.vocab_size: int = self._text.get("vocab_size") or len(self._tokenizer.get_vocab())
        self.width: int | None = self._text.get("hidden_size")
        self.is_recurrent = any(key.startswith(_RECURRENT) for key in self._text)
        self.fingerprint = [*map(model_fingerprint, filter(None, (self.path, self.adapters)))]
        self.loading: dict[str, Any] = {"model": str(self.path), "trust_remote_code": trust}
        self.loading["adapter_path"] = self.adapters and str(self.adapters)
        self._drafters: Callable[[str | None], Drafters] = cache(self._fetch_drafters)

    def drafters(self, preset: Preset) -> Drafters:
        """Any on the Hub are fetched now, so that they are the same files on every rerun."""
        name, shared = self._matrix.draft_model, self._matrix.gguf_draft
        if not name and shared and self.gguf:
            name = shared
        return self._drafters(name or preset.draft_model)

    def _fetch_drafters(self, given: str | None) -> Drafters:
        name = draft_model_name(given, published_drafter(self._files))
        named, own, model = sort_drafters(self._matrix.head, name, self.config), None, None
        if named.drafter:
            read_drafter(named.drafter, partial(vet_drafter, name=named.drafter, model=self.config))
            found = local_path(named.drafter) or downloaded(str(named.drafter))
            own = found.parent if found and found.is_file() else found
            own = find_gguf(named.drafter) if names_gguf(named.drafter) else own
        if named.model:
            model = model_folder(named.model, None, self._matrix.trust_remote_code).absolute()
        head = local_files(named_head(named.head)) if named.head else self._own_head()
        return Drafters(str(name) if name else None, head, own, model)

    def _own_head(self) -> list[Path]:
        if model_class(self.name, self.config) in FAMILIES:
            search = Search(self._files, self.config)
            for found in search:
                with search.noting():
                    return local_files(found.layout)
        return []

    @property
    def file_type(self) -> str:
        if self.gguf:
            return self.gguf.file_type
        if bits := self.config.get("quantization", {}).get("bits"):
            return f"{bits}-bit"
        dtype = self._text.get("dtype") or self._text.get("torch_dtype") or ""
        return dtype.replace("float", "f")

    def cache_bytes(self, context: int) -> int:
        """At most so much for a 16-bit KV cache: hybrid and sliding layers take less."""
        text: dict[str, Any] = self._text
        heads = text.get("num_attention_heads") or 32
        head_size = text.get("head_dim") or (self.width or 4096) // heads
        width = (text.get("num_key_value_heads") or heads) * head_size
        return 4 * width * text.get("num_hidden_layers", 32) * context

    def ids(self, text: str, preset: Preset, length: int) -> list[int]:
        """The prompt that every engine gets, padded to `length` tokens if it has fewer."""
        try:
            ids = encode(self._tokenizer, text, **preset.template_kwargs)
            if len(ids) < length:
                longer = padded(self._tokenizer, text, length - len(ids))
                ids = encode(self._tokenizer, longer, **preset.template_kwargs)
            return ids
        except Exception as error:  # a template may raise anything
            raise MTPError(
                f"the chat template failed ({first_line(error)}); "
                f"change the template arguments of [{preset.name}]"
            ) from None


def short_name(path: Path) -> str:
    return path.stem if path.is_file() else repo_of(path) or path.resolve().name


def _loaded_bytes(path: Path) -> int:
    if isinstance(model := open_model(path), GgufModel):
        return model.loaded_bytes()
    return sum(file.stat().st_size for file in path.glob("*.safetensors"))
