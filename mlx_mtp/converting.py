"""mlx-lm's conversion, with the head kept beside the result."""

import json
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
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
    literally,
    locate,
    open_model,
    read_layout,
    repo_of,
    write_head,
)
from .checkpoints.config import Config, section
from .checkpoints.lineage import CARD
from .errors import MTPError, first_line
from .files import atomic_folder
from .kernels import select_kernels
from .loading.load import give_head
from .loading.target import load_target, load_tokenizer, model_folder, require_mlx_lm
from .models import attach

log = logging.getLogger("mlx_mtp")

Predicate = Callable[..., bool | dict[str, Any]]

_GENERATION = "generation_config.json"
_QUANTISATION_KEYS = ("quantization", "quantization_config")
_INHERITED_KEYS = ("license", "extra_gated", "base_model")
_LICENCES = ("*LICEN[CS]E*", "[Ll]icen[cs]e*", "COPYING*", "NOTICE*", "Notice*", "USE_POLICY*")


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
    if quantize and dequantize:
        raise MTPError("--quantize and --dequantize undo each other; pass only one")
    if not quantize and (q_group_size or q_bits or quant_predicate or q_mode != "affine"):
        log.warning("warning: nothing is quantised without --quantize")
    if dtype not in (None, *MODEL_CONVERSION_DTYPES):
        raise MTPError(f"dtype is {dtype!r}; use {', '.join(MODEL_CONVERSION_DTYPES)}")
    if isinstance(quant_predicate, str) and q_mode != "affine":
        raise MTPError("--quant-predicate works only in affine mode; leave out --q-mode")
    if os.path.lexists(destination := Path(mlx_path)):
        raise MTPError(f"{destination} already exists; delete it, or give --mlx-path a new name")

    folder = model_folder(str(hf_path), revision, trust_remote_code)
    require_mlx_lm(folder, "convert it with mlx_vlm.convert")
    if not (is_gguf := folder.is_file()):
        locate(hf_path, ["config.json", CARD, *_LICENCES], revision)  # loading does not fetch these
    card, stored = _inherited_card(folder), _fitting_head(folder, head, trust_remote_code)
    overrides = {"dtype": dtype} if is_gguf and dtype else {}
    model, config = load_target(folder, overrides, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(folder, config, None, trust_remote_code)

    # These are mlx-lm's own steps, whose `convert` cannot be handed a model.
    _cast(model, dtype or config.get("torch_dtype") or section(config, "text_config").get("dtype"))
    if dequantize:
        utils.dequantize_model(model)
        config = {key: value for key, value in config.items() if key not in _QUANTISATION_KEYS}
    if quantize:
        config = _quantise(model, config, q_group_size, q_bits, q_mode, quant_predicate)
    try:
        with atomic_folder(destination) as partial, literally(folder) as path:
            utils.save(partial, path, model, tokenizer, config)
            if is_gguf and (sampling := open_model(folder).json(_GENERATION)):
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
    if upload_repo:
        _upload(destination, upload_repo, public)


def _quantise(
    model: nn.Module,
    config: Config,
    group: int | None,
    bits: int | None,
    mode: str,
    predicate: Predicate | str | None,
) -> Config:
    try:
        with redirect_stdout(sys.stderr):  # where progress belongs
            if isinstance(predicate, str):
                predicate = mixed_quant_predicate_builder(predicate, model, group)
            return utils.quantize_model(
                model, config, group, bits, mode, quant_predicate=predicate
            )[1]
    except ValueError as error:
        raise MTPError(f"cannot quantise ({first_line(error)}); change the --q- flags") from None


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


def _inherited_card(path: Path) -> Config:
    """The source's licence and terms of access, which bind a conversion too, and its lineage."""
    if isinstance(source := open_model(path), GgufModel):
        keys = ("license", "license.name", "license.link")
        card = {key.replace(".", "_"): source.file.metadata.get(f"general.{key}") for key in keys}
    else:
        try:
            card = (hub.metadata_load(path / CARD) if source.has(CARD) else None) or {}
        except Exception as error:  # YAML has errors of its own
            raise MTPError(
                f"the licence in {path / CARD} cannot be read ({first_line(error)}); "
                "mend the file's front matter, and save it as UTF-8"
            ) from None
    card["base_model"] = source.repo or card.get("base_model")
    return {k: v for k, v in card.items() if str(k).startswith(_INHERITED_KEYS) and v is not None}


def _licence_files(folder: Path) -> list[Path]:
    return [file for pattern in _LICENCES for file in folder.glob(pattern) if file.is_file()]


def _fitting_head(folder: Path, head: str | None, trust_remote_code: bool) -> StoredHead | None:
    """Tried on a model whose weights are never read, so norms that are in doubt stay so."""
    model, config = load_target(folder, trust_remote_code=trust_remote_code, blank=True)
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


def _cast(model: nn.Module, dtype: str | None) -> None:
    may = getattr(model, "cast_predicate", lambda path: True)

    def cast(path: str, array: mx.array) -> mx.array:
        is_cast = may(path) and mx.issubdtype(array.dtype, mx.floating)
        return array.astype(getattr(mx, str(dtype))) if is_cast else array

    if dtype in MODEL_CONVERSION_DTYPES:
        model.update(tree_map_with_path(cast, model.parameters()))
