"""Builds mlx-lm's model and tokenizer from a GGUF."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.nn as nn
from mlx_lm import utils

from ..checkpoints import GgufModel
from ..checkpoints.gguf.tokenizer import write_tokenizer
from ..models.config import Config, TextConfig, classes_of, overridden
from ..models.positions import set_positions


def load_model(source: GgufModel, overrides: Config, blank: bool) -> tuple[nn.Module, Config]:
    """A `blank` model has the file's shapes and formats, and lazy zeros for weights."""
    text = TextConfig(overridden(source.config, overrides))
    config = text.for_mlx_lm()
    kind, arguments = classes_of(config)
    model = kind(arguments.from_dict(config))
    if config.get("tie_word_embeddings") and "lm_head" in model:
        model.sanitize({})  # where mlx-lm's Gemma 3 learns that it has no output matrix
    set_positions(model, text)
    if formats := source.formats():
        nn.quantize(model, class_predicate=lambda path, _: formats.get(path, False))
        usual = max(formats.values(), key=list(formats.values()).count)
        config["quantization"] = usual | {k: v for k, v in formats.items() if v != usual}
    for is_blank in dict.fromkeys([True, blank]):  # a misfit is found before anything is read
        model.load_weights(list(source.tensors(dtype=config["dtype"], blank=is_blank).items()))
    return model.eval(), config


def load_tokenizer(source: GgufModel, extra: Config, ends: list[int] | None) -> Any:
    """It goes through a folder, so that mlx-lm chooses its detokenizer and its tool parser."""
    with TemporaryDirectory() as folder:
        write_tokenizer(source.file, Path(folder))
        tokenizer = utils.load_tokenizer(folder, extra, eos_token_ids=ends)
    tokenizer.name_or_path = str(source.path)
    return tokenizer
