"""A model in each form that a benchmark needs. Each is written once, and then kept."""

from dataclasses import replace
from pathlib import Path

import click
from mlx_lm import utils

from mlx_mtp.bench.engines.gguf_writer import quant_for, write_gguf
from mlx_mtp.checkpoints import Folder, Search, read_layout, repo_of, write_head
from mlx_mtp.converting import convert
from mlx_mtp.files import atomic_folder, cache_folder, weights_fingerprint
from mlx_mtp.loading.target import load_tokenizer, model_folder

store_option = click.option(
    "--store",
    type=click.Path(file_okay=False, path_type=Path),
    default=cache_folder() / "benchmark",
    help="Where conversions are kept. [default: in mlx_mtp's cache]",
)


class Weights:
    """`name` is a 16-bit model. Both engines quantise from that, so neither rounds twice."""

    def __init__(self, name: str, bits: int, store: Path) -> None:
        self._source, self._bits = model_folder(name, None, False).absolute(), bits
        self._config = Folder(self._source).json("config.json")
        self.tokenizer = load_tokenizer(self._source, self._config, None, False)
        self.name = Path(repo_of(self._source) or self._source).name
        self._store = store.absolute() / f"{self.name}-{weights_fingerprint(self._source)[:6]}"

    def mlx(self) -> Path:
        if self._bits == 16:
            return self._source
        if not (folder := self._store / f"{self._bits}bit").exists():
            convert(str(self._source), folder, quantize=True, q_bits=self._bits)
        return folder

    def gguf(self, server: Path, drafts: bool = False) -> Path:
        quant = quant_for(self._bits, drafts)
        if not (path := self._store / f"{quant or 'F16'}.gguf").exists():
            write_gguf(self._source, sorted(self.tokenizer.eos_token_ids), path, quant, server)
        return path

    def useless_head(self) -> Path:
        """The model's own head with its last norm negated, which drafts the least likely token."""
        head = read_layout(next(iter(Search(Folder(self._source), self._config))).layout)
        tensors = head.tensors | {"norm.weight": -head.tensors["norm.weight"]}
        self._store.mkdir(parents=True, exist_ok=True)
        path = self._store / "useless-head.safetensors"
        write_head(path, replace(head, tensors=tensors), self._config)
        return path

    def useless_draft_model(self) -> Path:
        """The model with its last norm negated."""
        if not (folder := self._store / f"useless-{self._bits}bit").exists():
            model, config = utils.load_model(self.mlx())
            model.model.norm.weight *= -1
            with atomic_folder(folder) as partial:
                utils.save(partial, self.mlx(), model, self.tokenizer, config)
        return folder
