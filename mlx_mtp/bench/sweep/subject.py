"""The model that a sweep measures, as far as it can be known without loading its weights."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ...checkpoints import Search, local_files, model_fingerprint, named_head, open_model, repo_of
from ...errors import MTPError, first_line
from ...files import fingerprint
from ...loading.target import load_tokenizer, model_class, model_folder, require_adapters
from ...models import FAMILIES
from ...presets import Preset
from ..prompts import encode
from ..results.row import OURS
from .matrix import Matrix

SMALL_BYTES = 1_000_000_000


class Subject:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.folder = model_folder(matrix.model, None, matrix.trust_remote_code).absolute()
        self.adapters = Path(matrix.adapter_path).absolute() if matrix.adapter_path else None
        if self.adapters:
            require_adapters(self.adapters)
        self.name = repo_of(self.folder) or self.folder.resolve().name
        self.config = open_model(self.folder).json("config.json")
        self._text = self.config.get("text_config", self.config)
        self._tokenizer = load_tokenizer(self.folder, self.config, None, matrix.trust_remote_code)

    @property
    def fingerprint(self) -> list[str]:
        """It changes with any of the weights, a retrained head's included."""
        head = self._head_files() if OURS in self._matrix.engines else []
        folders = filter(None, (self.folder, self.adapters))
        return [*map(model_fingerprint, folders), fingerprint(head)]

    def _head_files(self) -> list[Path]:
        """A head on the Hub is fetched now, so that it is the same files on every rerun."""
        if self._matrix.head:
            return local_files(named_head(self._matrix.head))
        if model_class(self.name, self.config) in FAMILIES:
            search = Search(open_model(self.folder), self.config)
            for found in search:
                with search.noting():
                    return local_files(found.layout)
        return []

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))

    @property
    def ends(self) -> list[int]:
        return sorted(self._tokenizer.eos_token_ids)

    @property
    def kind(self) -> str:
        if bits := self.config.get("quantization", {}).get("bits"):
            return f"{bits}-bit"
        dtype = self._text.get("dtype") or self._text.get("torch_dtype") or ""
        return dtype.replace("float", "f")

    @property
    def vocab_size(self) -> int:
        return self._text.get("vocab_size") or len(self._tokenizer.get_vocab())

    @property
    def width(self) -> int | None:
        return self._text.get("hidden_size")

    @property
    def notes(self) -> list[str]:
        small = "So small a model says little about a GPU: repeat this with the model you use."
        return [small] if self.size < SMALL_BYTES else []

    def cache_bytes(self, context: int) -> int:
        """At most so much for a 16-bit KV cache: hybrid and sliding layers take less."""
        text: dict[str, Any] = self._text
        heads = text.get("num_attention_heads") or 32
        head_size = text.get("head_dim") or (self.width or 4096) // heads
        width = (text.get("num_key_value_heads") or heads) * head_size
        return 4 * width * text.get("num_hidden_layers", 32) * context

    def ids(self, text: str, preset: Preset) -> list[int]:
        try:
            return encode(self._tokenizer, text, **preset.template_kwargs)
        except Exception as error:  # a template may raise anything
            raise MTPError(
                f"the chat template failed ({first_line(error)}); "
                f"change the template arguments of [{preset.name}]"
            ) from None
