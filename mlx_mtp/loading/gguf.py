"""Builds mlx-lm's model and tokenizer from a GGUF."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from ..checkpoints import GgufModel
from ..checkpoints.gguf.config import dtype_of
from ..checkpoints.gguf.quants import format_of
from ..checkpoints.gguf.tensors import Plan, read_planned
from ..checkpoints.gguf.tokenizer import write_tokenizer
from ..errors import MTPError
from ..models.config import Config, TextConfig, classes_of, overridden
from ..models.positions import set_positions


def empty_model(source: GgufModel, overrides: Config) -> tuple[nn.Module, Config]:
    """The model with the file's shapes and formats, and placeholders for its weights."""
    text, planned = TextConfig(overridden(source.config, overrides)), source.plan()
    config = text.for_mlx_lm()
    kind, arguments = classes_of(config)
    model = kind(arguments.from_dict(config))
    set_positions(model, text)
    model.set_dtype(dtype_of(config))
    if formats := _formats(planned):
        nn.quantize(model, class_predicate=lambda path, _: formats.get(path, False))
        usual = max(formats.values(), key=list(formats.values()).count)
        config["quantization"] = usual | {k: v for k, v in formats.items() if v != usual}
    wanted = dict(tree_flatten(model.parameters())).keys()
    stored = {parameter.name for parameters in planned.values() for parameter in parameters}
    if missing := [n for n in wanted - stored if not n.endswith((".scales", ".biases"))]:
        raise MTPError(f"{source} lacks the tensor for {min(missing)}; download it again")
    return model.eval(), config


def load_model(source: GgufModel, overrides: Config) -> tuple[nn.Module, Config]:
    model, config = empty_model(source, overrides)
    model.load_weights(list(read_planned(source.plan(), config, source.path.name).items()))
    return model, config


def load_tokenizer(source: GgufModel, extra: Config, ends: list[int] | None) -> Any:
    """It goes through a folder, so that mlx-lm chooses its detokenizer and its tool parser."""
    with TemporaryDirectory() as folder:
        write_tokenizer(source.file, Path(folder))
        tokenizer = utils.load_tokenizer(folder, extra, eos_token_ids=ends)
    tokenizer.name_or_path = str(source.path)
    return tokenizer


def _formats(planned: Plan) -> dict[str, dict[str, Any]]:
    """By the path of each quantised layer."""
    return {
        parameter.name.removesuffix(".weight"): form._asdict()
        for tensor, parameters in planned.items()
        if (form := format_of(tensor))
        for parameter in parameters
    }
