"""Loads the model that a command's flags and presets name."""

from collections.abc import Sequence
from typing import Any

from ..drafters import FORMATS
from ..errors import MTPError
from ..loading.load import load
from ..loading.target import model_folder
from ..presets import Preset
from ..presets.templates import NAMED_TEMPLATES
from .options import DEFAULT_MODEL

LOADING_FLAGS = (
    "model",
    "adapter_path",
    "trust_remote_code",
    "head",
    "draft_model",
    "dtype",
    "kernels",
)


def load_model(
    flags: dict[str, Any],
    presets: Sequence[Preset],
    options: Sequence[dict[str, Any]],
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    memory_limit: int | None = None,
) -> tuple[Any, ...]:
    """The model and its tokenizer. It takes the flags of loading out of `flags`.

    The `presets` share their model, template and drafter.
    `options` are the keywords that each preset will generate with, the typed flags included.
    """
    loading = {key: flags.pop(key) for key in LOADING_FLAGS}
    trusted = loading["trust_remote_code"]
    tokenizer_config = (tokenizer_config or {}) | {"trust_remote_code": trusted}
    # At load, since the style of tool calls is inferred from the template then.
    if template := presets[0].chat_template:
        tokenizer_config["chat_template"] = template
    if (name := loading.pop("model")) is None:
        name = _named_by(presets[0], trusted)
    if loading["draft_model"] is None:
        loading["draft_model"] = next((p.draft_model for p in presets if p.draft_model), None)
    if loading["draft_model"] is None and not any(map(_may_use_published, options)):
        loading["draft_model"] = "none"
    model, tokenizer = load(
        name, tokenizer_config, model_config, memory_limit=memory_limit, **loading
    )
    # llama.cpp's named templates leave BOS to the tokenizer, which does not add it to a chat here.
    if template in NAMED_TEMPLATES.values() and tokenizer.bos_token_id in tokenizer.encode("")[:1]:
        tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    return model, tokenizer


def _may_use_published(options: dict[str, Any]) -> bool:
    return options.get("depth") != 0 and options.get("drafter") in (None, "auto", *FORMATS)


def _named_by(preset: Preset, trust_remote_code: bool) -> str:
    """The default model never answers in the name of a preset's own."""
    if (name := preset.model) is None:
        return DEFAULT_MODEL
    try:
        model_folder(name, None, trust_remote_code)
    except MTPError as error:
        raise MTPError(
            f"the model of [{preset.name}] does not load ({str(error).rpartition('; ')[0]}); "
            "mend the preset, or name another form of the model with --model"
        ) from None
    return name
