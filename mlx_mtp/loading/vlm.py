"""Gets a model from mlx-vlm, for the families that mlx-lm lacks."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import __version__
from mlx_lm.models.cache import trim_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checkpoints import Folder, weight_files
from ..errors import MTPError, first_line
from ..models.config import Config, TextConfig
from ..models.vlm import STREAM_MODELS, Qwen4, StreamModel, VlmModel
from ..vision.families import install_for_script

# Between two ways to read one text, of the logits' spread. It leaves room for 16-bit rounding.
MAX_DIFFERENCE = 0.15


def vlm_class(name: str | Path, config: Config) -> type[VlmModel]:
    """The adapter for a family that mlx-lm does not know."""
    unknown = f"{name} is of the family {config['model_type']!r}, which mlx-lm {__version__}"
    install_for_script()
    if find_spec("mlx_vlm") is None:
        raise MTPError(
            f'{unknown} does not know; run pip install ".[vision]" in the checkout, '
            "which adds mlx-vlm's families"
        )
    if (package := _package(config)) is None:
        raise MTPError(f"{unknown} does not know, nor mlx-vlm; name a model that either supports")
    kind = STREAM_MODELS.get(package.__name__.rpartition(".")[2], VlmModel)
    for key, value in TextConfig(config).stored.items():
        if value != kind.required.get(key, value):
            raise MTPError(
                f"the config.json of {name} sets {key} to {value!r:.60}, which mlx-vlm's "
                f"{config['model_type']} model cannot run; name another model"
            )
    return kind


def load_model(kind: type[VlmModel], folder: Path, config: Config) -> VlmModel:
    """Its weights are lazy. Any vision tower is left out."""
    from mlx_vlm.generate.diffusion import is_diffusion_model
    from mlx_vlm.utils import load_model

    with _staged(folder, _restated(kind, config)) as path, _quietly():
        whole = load_model(path, lazy=True)
    if is_diffusion_model(whole):
        raise MTPError(f"{folder} does not write token by token; run it with mlx-vlm")
    model = kind(whole.language_model)
    if isinstance(model, Qwen4):
        model.leave_table_on_disk(folder)
    for module in model.modules() if mx.default_device() == mx.cpu else ():
        if type(module).__name__ == "SwitchLinear":  # whose 16-bit product needs our kernel there
            module.__class__ = SwitchLinear
    return model.eval()


def weightless_model(kind: type[VlmModel], config: Config) -> nn.Module:
    from mlx_vlm.utils import update_module_configs

    package, config = _package(config), {"vision_config": {}} | _restated(kind, config)
    args = update_module_configs(package.ModelConfig.from_dict(config), package, config, ["text"])
    return kind(package.Model(args).language_model)


def check_passes(model: nn.Module, name: str | Path, ids: list[int]) -> None:
    """A family that we have not tested must give the same logits however its text is cut."""
    if not isinstance(model, VlmModel) or isinstance(model, StreamModel):
        return
    tokens = mx.array([ids[:24]], mx.uint32)

    def agrees(drafts: int) -> bool:
        """After a prompt, each token has a pass, with so many wrong drafts behind it."""
        *kv, rest = caches = model.make_cache()
        logits = [model(tokens[:, :10], caches)]
        for token in mx.split(tokens[:, 10:], tokens.shape[1] - 10, axis=1):
            if drafts:
                rest.begin(1 + drafts, True)
            logits.append(model(mx.concatenate([token, tokens[:, :drafts]], axis=1), caches)[:, :1])
            if drafts:
                rest.keep(1)
                trim_prompt_cache(kv, drafts)
        errors = (mx.concatenate(logits, axis=1) - whole).std(axis=-1) / whole.std(axis=-1)
        # A token's experts may flip at a near tie, so a few may differ.
        return bool((errors < MAX_DIFFERENCE).mean() > 0.85)

    try:
        whole = model(tokens).astype(mx.float32)
        why = None if agrees(0) else "its result depends on how the text is cut into passes"
    except Exception as error:  # a family may need more than token ids, and raise anything
        why = first_line(error)
    if why:
        raise MTPError(f"{name} cannot be run exactly ({why}); run it with mlx-vlm")
    try:
        model.caching.rolls_back = model.caching.rolls_back and agrees(3)
    except Exception:  # as when its layers do not record their states
        model.caching.rolls_back = False


def with_vlm_chat(tokenizer: Any, config: Config) -> Any:
    """The tokenizer, with the style of tool calls and the prompt that only mlx-vlm knows."""
    from mlx_vlm.models.deepseek_v4.processing_deepseek_v4 import DEFAULT_CHAT_TEMPLATE
    from mlx_vlm.tools.registry import _infer_tool_parser, load_tool_module

    # DeepSeek publishes Python in place of a template. Conversions carry one that shows no tools.
    in_code = config["model_type"] == "deepseek_v4"
    in_code &= tokenizer.chat_template in (None, DEFAULT_CHAT_TEMPLATE)
    style = "deepseek_v4" if in_code else _infer_tool_parser(tokenizer.chat_template)
    if tokenizer.has_tool_calling or style is None:
        return tokenizer
    calls = load_tool_module(style)
    return TokenizerWrapper(
        tokenizer._tokenizer,
        lambda _: tokenizer.detokenizer,
        tokenizer.eos_token_ids,
        _deepseek_v4_prompt if in_code else None,
        calls.tool_call_start,
        calls.tool_call_end,
        calls.parse_tool_call,
    )


def _deepseek_v4_prompt(
    messages: list[Any], tools: Any = None, continue_final_message: bool = False, **options: Any
) -> str:
    from mlx_vlm.models.deepseek_v4.processing_deepseek_v4 import encode_deepseek_v4_prompt

    messages = [*messages[:-1], messages[-1] | {"wo_eos": continue_final_message}]
    known = map(options.get, ("enable_thinking", "reasoning_effort", "add_generation_prompt"))
    return encode_deepseek_v4_prompt(messages, tools, *known)


def _package(config: Config) -> Any:
    """mlx-vlm's package for the family, or None if it has none with a language model."""
    from mlx_vlm.utils import get_model_type

    family = isinstance(config["model_type"], str) and get_model_type(config)
    if not (family and family.isidentifier() and find_spec(name := f"mlx_vlm.models.{family}")):
        return None
    package = import_module(name)
    return package if hasattr(package, "LanguageModel") or hasattr(package, "language") else None


def _restated(kind: type[VlmModel], config: Config) -> Config:
    stored = TextConfig(config).stored
    text = kind.restated(stored)
    return text if stored is config else config | {"text_config": text}


@contextmanager
def _staged(folder: Path, config: Config) -> Iterator[Path]:
    """Links to the model's files, beside `config`, since mlx-vlm reads all that a folder holds.

    It would take the end token in generation_config.json for the one that n-grams restart at.
    """
    weights = weight_files(Folder(folder))
    with TemporaryDirectory() as scratch:
        for file in folder.absolute().iterdir():
            stray = file.suffix == ".safetensors" and file.name not in weights
            if not stray and file.name not in ("config.json", "generation_config.json"):
                Path(scratch, file.name).symlink_to(file)
        Path(scratch, "config.json").write_text(json.dumps(config))
        yield Path(scratch)


@contextmanager
def _quietly() -> Iterator[None]:
    """mlx-vlm logs to the root logger, which would then print all that we log a second time."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
