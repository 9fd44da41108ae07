"""Loads a checkpoint with mlx-lm, then gives it the kernels and its head."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm

from .checkpoints import check_model_folder, context_size, find_head, locate, model_files, read_head
from .errors import MTPError, first_line
from .kernels import select_kernels
from .models import FAMILIES, attach, attach_head
from .tuning import check_kernels


def load(
    path_or_hf_repo: str | Path,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | Path | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    head: str | Path | None = None,
    kernels: str = "auto",
) -> tuple[Any, ...]:
    """Load a model and its tokenizer as `mlx_lm.load` does, and the model's MTP head with them.

    Args:
        head: The head's file, folder or Hub repo. By default it is looked for in the checkpoint,
            in a side file, and among the heads that ship with mlx_mtp.
        kernels: `"stock"` uses none of mlx_mtp's kernels.

    Returns:
        `(model, tokenizer)`, and the config too with `return_config`. mlx-lm can use both.
    """
    folder = locate(path_or_hf_repo, model_files(), revision)
    check_model_folder(folder)
    if adapter_path is not None:
        _check_adapter(Path(adapter_path))
    stored = None if head is None else read_head(head)
    # Left unset, transformers would ask on the terminal whether to run a repo's code.
    tokenizer_config = {"trust_remote_code": trust_remote_code, **(tokenizer_config or {})}
    try:
        model, tokenizer, config = mlx_lm.load(
            str(folder),
            tokenizer_config,
            model_config,
            adapter_path,
            lazy=True,
            return_config=True,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:  # mlx-lm and the tokenizer libraries raise all kinds
        what = f"{path_or_hf_repo}" + (f" with {adapter_path}" if adapter_path else "")
        raise MTPError(
            f"mlx-lm cannot load {what} ({first_line(error)}); "
            "check that the files are whole, and of a model that mlx-lm supports"
        ) from error

    attach(model, select_kernels(kernels), context_size(config))
    if not lazy:
        # The state, unlike the parameters, has arrays such as rope's, which other threads need too.
        mx.eval(model.state)
    if stored is None:
        model.mtp.why_no_head = _attach_found_head(model, folder, config)
    elif type(model) in FAMILIES:
        attach_head(model, stored)
    else:
        raise MTPError(f"{_unsupported(config)}; leave out --head")
    if not lazy:
        check_kernels(model)
    return (model, tokenizer, config) if return_config else (model, tokenizer)


def _attach_found_head(model: nn.Module, folder: Path, config: dict[str, Any]) -> str:
    """Returns why the model is left without a head. Nobody asked for one, so that is no error."""
    if type(model) not in FAMILIES:
        return f"{_unsupported(config)}; use a Qwen3.5/3.6 dense or Llama-family model"
    try:
        if stored := find_head(folder, config):
            attach_head(model, stored)
            return ""
    except MTPError as error:
        return str(error)
    if (config.get("text_config") or config).get("mtp_num_hidden_layers"):
        return (
            "the checkpoint's MTP head was stripped, as mlx-lm's conversion does; "
            "name the original checkpoint or a head-only repo with --head"
        )
    return "the checkpoint has no MTP head; name one with --head"


def _unsupported(config: dict[str, Any]) -> str:
    return f"MTP heads for {config['model_type']} models are not supported"


def _check_adapter(folder: Path) -> None:
    for name in ("adapter_config.json", "adapters.safetensors"):
        if not (folder / name).is_file():
            raise MTPError(f"{folder} has no {name}; name the folder that mlx_lm.lora wrote")
