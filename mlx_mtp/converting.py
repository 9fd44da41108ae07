"""mlx-lm's conversion, with the head kept beside the result."""

import json
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils
from mlx_lm.convert import MODEL_CONVERSION_DTYPES, mixed_quant_predicate_builder

from .checkpoints import (
    GgufModel,
    StoredHead,
    copy_tower,
    folder_of,
    locate,
    open_model,
    read_layout,
    repo_of,
    write_head,
)
from .checkpoints.lineage import CARD
from .errors import MTPError, first_line
from .files import atomic_folder
from .kernels import select_kernels
from .loading.gguf import empty_model
from .loading.load import give_head
from .loading.target import load_target, load_tokenizer, model_folder
from .models import attach

log = logging.getLogger("mlx_mtp")

Predicate = Callable[..., bool | dict[str, Any]]

_GENERATION = "generation_config.json"
_QUANTISATION_KEYS = ("quantization", "quantization_config")
_INHERITED_KEYS = ("license", "extra_gated", "base_model")
_LICENCES = ("*LICEN[CS]E*", "[Ll]icen[cs]e*", "COPYING*", "NOTICE*", "Notice*", "USE_POLICY*")


@dataclass(frozen=True)
class Recipe:
    """What to do to the model, in the words of mlx-lm's flags."""

    quantize: bool = False
    q_group_size: int | None = None
    q_bits: int | None = None
    q_mode: str = "affine"
    quant_predicate: Predicate | str | None = None
    dtype: str | None = None
    dequantize: bool = False

    def __post_init__(self) -> None:
        if self.quantize and self.dequantize:
            raise MTPError("--quantize and --dequantize undo each other; pass only one")
        tuned = self.q_group_size or self.q_bits or self.quant_predicate or self.q_mode != "affine"
        if tuned and not self.quantize:
            log.warning("warning: nothing is quantised without --quantize")
        if self.dtype not in (None, *MODEL_CONVERSION_DTYPES):
            raise MTPError(f"dtype is {self.dtype!r}; use {', '.join(MODEL_CONVERSION_DTYPES)}")
        if isinstance(self.quant_predicate, str) and self.q_mode != "affine":
            raise MTPError("--quant-predicate works only in affine mode; leave out --q-mode")

    def apply(self, model: nn.Module, config: dict[str, Any]) -> dict[str, Any]:
        """mlx-lm's own steps, whose `convert` cannot be handed a model. Returns the new config."""
        text = config.get("text_config") or {}
        dtype = self.dtype or config.get("torch_dtype") or text.get("dtype")
        if dtype in MODEL_CONVERSION_DTYPES:
            _cast(model, getattr(mx, str(dtype)))
        if self.dequantize:
            utils.dequantize_model(model)
            return {k: v for k, v in config.items() if k not in _QUANTISATION_KEYS}
        if not self.quantize:
            return config
        group, bits, predicate = self.q_group_size, self.q_bits, self.quant_predicate
        if isinstance(predicate, str):
            predicate = mixed_quant_predicate_builder(predicate, model, group)
        return utils.quantize_model(
            model, config, group, bits, mode=self.q_mode, quant_predicate=predicate
        )[1]


def convert(
    hf_path: str | Path,
    mlx_path: str | Path = "mlx_model",
    quantize: bool = False,
    q_group_size: int | None = None,
    q_bits: int | None = None,
    q_mode: str = "affine",
    dtype: str | None = None,
    upload_repo: str | None = None,
    revision: str | None = None,
    dequantize: bool = False,
    quant_predicate: Predicate | str | None = None,
    trust_remote_code: bool = False,
    *,
    head: str | None = None,
    public: bool = False,
) -> None:
    """Write a folder as `mlx_lm.convert` does, with the model's head in `mtp.safetensors`.

    Args:
        head: The head's file, folder or Hub repo, if it is not found by itself.
        public: Let `upload_repo` be a public repo.
    """
    if public and not upload_repo:
        raise MTPError("--public does nothing by itself; name a repo with --upload-repo")
    recipe = Recipe(quantize, q_group_size, q_bits, q_mode, quant_predicate, dtype, dequantize)
    _write(str(hf_path), Path(mlx_path), recipe, head, revision, trust_remote_code)
    if upload_repo:
        _upload(Path(mlx_path), upload_repo, public)


def _write(
    name: str,
    destination: Path,
    recipe: Recipe,
    head: str | None,
    revision: str | None,
    trust_remote_code: bool,
) -> None:
    if os.path.lexists(destination):
        raise MTPError(f"{destination} already exists; delete it, or give --mlx-path a new name")
    folder = model_folder(name, revision, trust_remote_code)
    source = open_model(folder)
    if isinstance(source, GgufModel):
        card, overrides = _gguf_card(source), {"dtype": recipe.dtype} if recipe.dtype else {}
    else:
        locate(name, ["config.json", CARD, *_LICENCES], revision)  # loading does not fetch these
        card, overrides = _inherited_card(folder), {}
    stored = _fitting_head(folder, head, trust_remote_code)
    model, config = load_target(folder, overrides, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(folder, config, None, trust_remote_code)
    try:
        with redirect_stdout(sys.stderr):  # where progress belongs
            config = recipe.apply(model, config)
    except ValueError as error:
        raise MTPError(f"cannot quantise ({first_line(error)}); change the --q- flags") from None
    try:
        with atomic_folder(destination) as partial:
            utils.save(partial, folder, model, tokenizer, config)
            if isinstance(source, GgufModel) and (sampling := source.json(_GENERATION)):
                (partial / _GENERATION).write_text(json.dumps({"do_sample": True} | sampling))
            copy_tower(folder, partial)
            if stored:
                write_head(partial / "mtp.safetensors", stored, config)
            if card:
                hub.metadata_save(partial / CARD, (hub.metadata_load(partial / CARD) or {}) | card)
            for file in _licence_files(folder):
                shutil.copyfile(file, partial / file.name)
    except (OSError, RuntimeError) as error:  # MLX raises the latter when it cannot write
        raise MTPError(
            f"cannot write {destination} ({first_line(error)}); "
            "make room, or give --mlx-path another place"
        ) from None


def _upload(folder: Path, repo: str, public: bool) -> None:
    """Upload a converted model. Unless `public` is given, only to a private repo."""
    if "license" not in (hub.metadata_load(folder / CARD) or {}) and not _licence_files(folder):
        log.warning("warning: the source names no licence, so %s will have none", repo)
    try:
        repo = hub.create_repo(repo, private=not public, exist_ok=True).repo_id
        is_open = not public and not hub.model_info(repo).private
        if not is_open:
            hub.upload_folder(repo_id=repo, folder_path=folder)
    except Exception as error:  # the Hub's HTTP client raises kinds of its own
        command = shlex.join(["hf", "upload", repo, str(folder), *["--private"] * (not public)])
        raise MTPError(
            f"{folder} is written, but its upload failed ({first_line(error)}); "
            f"run 'hf auth login', then: {command}"
        ) from None
    if is_open:
        raise MTPError(
            f"{folder} is written but not uploaded, since {repo} is public; "
            f"to publish it there, run: {shlex.join(['hf', 'upload', repo, str(folder)])}"
        )


def _inherited_card(source: Path) -> dict[str, Any]:
    """The source's licence and terms of access, which bind a conversion too, and its lineage."""
    try:
        card = (hub.metadata_load(source / CARD) if (source / CARD).is_file() else None) or {}
    except Exception as error:  # YAML has errors of its own
        raise MTPError(
            f"the licence in {source / CARD} cannot be read ({first_line(error)}); "
            "mend the file's front matter, and save it as UTF-8"
        ) from None
    inherited = {key: card[key] for key in card if str(key).startswith(_INHERITED_KEYS)}
    return inherited | ({"base_model": repo} if (repo := repo_of(source)) else {})


def _gguf_card(source: GgufModel) -> dict[str, Any]:
    """A GGUF carries its licence in its metadata."""
    keys = ("license", "license.name", "license.link")
    card = {key.replace(".", "_"): source.file.metadata.get(f"general.{key}") for key in keys}
    card["base_model"] = repo_of(folder_of(source.path))
    return {key: value for key, value in card.items() if value}


def _licence_files(folder: Path) -> list[Path]:
    return [file for pattern in _LICENCES for file in folder.glob(pattern) if file.is_file()]


def _fitting_head(folder: Path, head: str | None, trust_remote_code: bool) -> StoredHead | None:
    """Tried on a model whose weights are never read, so norms that are in doubt stay so."""
    if isinstance(opened := open_model(folder), GgufModel):
        model, config = empty_model(opened, {})
    else:
        model, config = load_target(folder, trust_remote_code=trust_remote_code)
    attach(model, select_kernels("stock"), None)
    found = give_head(model, folder, config, head)
    if found is None:
        log.warning("warning: the result will have no head: %s", model.mtp.why_no_head)
        return None
    # The result may be shared, so it names no path on this machine.
    path = Path(found.layout.source)
    source = (repo_of(path) or path.name) if path.exists() else found.layout.source
    stored = replace(read_layout(found.layout), source=source)
    norms = model.mtp.family.unshifted_below
    if norms and stored.shifted is None:
        return stored
    loaded = dict(tree_flatten(model.mtp.head.parameters()))
    return replace(stored, tensors=stored.tensors | {n: loaded[n] for n in norms}, shifted=True)


def _cast(model: nn.Module, dtype: mx.Dtype) -> None:
    may = getattr(model, "cast_predicate", lambda path: True)

    def cast(path: str, array: mx.array) -> mx.array:
        return (
            array.astype(dtype) if may(path) and mx.issubdtype(array.dtype, mx.floating) else array
        )

    model.update(tree_map_with_path(cast, model.parameters()))
