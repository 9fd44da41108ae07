"""Turns the flags of `generate` into a call of the API, with mlx-lm's meanings."""

import json
import logging
import re
import sys
from collections.abc import Generator
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path
from typing import Any

from mlx_lm.models.cache import load_prompt_cache

from ..api import stream_generate
from ..checkpoints import repo_of
from ..engine import Response
from ..errors import MTPError, first_line, require_utf8
from ..files import read_small_text
from ..models import Target
from ..presets import choose_preset
from ..sampling import spared_by_xtc
from ..tokenizing import ChatEncoder, encode_raw, unescaped
from ..vision import place_images, read_images, tower_of
from .model import load_model
from .options import over_preset

_log = logging.getLogger(__name__)

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def responses_for(flags: dict[str, Any]) -> Generator[Response, None, None]:
    """The flags that this does not take out are keywords of `stream_generate`."""
    preset = choose_preset(*map(flags.pop, ("models_preset", "preset", "llama_flags")))
    flags = over_preset(flags, preset.options)
    text = _prompt_text(flags.pop("prompt"), flags.pop("escape"))
    if file := flags.pop("prediction_file"):
        if flags["prediction"] is not None:
            raise MTPError("both --prediction and --prediction-file are given; leave one out")
        flags["prediction"] = read_small_text(file)
    if flags["images"] and find_spec("PIL"):  # refuse a bad one before a long load
        flags["images"] = read_images(flags["images"])
    tokenizer_config = dict[str, Any]()
    if file := flags.pop("prompt_cache_file"):
        flags["prompt_cache"], flags["model"], tokenizer_config = _saved_cache(file, flags)
    model_config = {"quantize_activations": flags.pop("quantize_activations")}
    model, tokenizer = load_model(flags, [preset], [flags], tokenizer_config, model_config)
    if flags["images"]:  # for this refusal, not that of a template which knows no images
        tower_of(Target(model))
    for token in flags.pop("extra_eos_token"):
        if not token.isdecimal() and token not in tokenizer.get_vocab():
            raise MTPError(f"{token!r} is not a token of this model; use --stop to end at any text")
        tokenizer.add_eos_token(token)
    if flags["xtc_probability"]:
        flags["xtc_special_tokens"] = spared_by_xtc(tokenizer)

    ids = _prompt_ids(tokenizer, text, flags, preset.template_kwargs, continues=bool(file))
    if flags["images"]:
        ids, flags["images"] = place_images(Target(model), ids, flags["images"])
    flags["max_tokens"] = preset.tokens_left(len(ids), flags["max_tokens"])
    yield from stream_generate(model, tokenizer, ids, **flags)


def _prompt_text(text: str, escape: bool) -> str:
    if text == "-":
        stdin = sys.stdin.fileno()
        with open(stdin, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as source:
            text = source.read()
    if not text.strip():
        raise MTPError("the prompt is empty; give some text with --prompt")
    if escape:
        text = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)
    return require_utf8(text)


def _prompt_ids(
    tokenizer: Any, text: str, flags: dict[str, Any], preset_kwargs: dict[str, Any], continues: bool
) -> list[int]:
    """Takes out the flags that feed the template. `continues` says that a saved cache precedes."""
    system, reply = flags.pop("system_prompt"), flags.pop("prefill_response")
    kwargs = flags.pop("chat_template_config") or {}
    if flags.pop("ignore_chat_template") or not tokenizer.has_chat_template:
        if system or reply or kwargs:
            _log.warning(
                "warning: --system-prompt, --prefill-response and --chat-template-config have no "
                "effect, since no chat template is in use; put their text into --prompt"
            )
        if preset_kwargs:
            _log.warning("no chat template is in use to take %s", ", ".join(preset_kwargs))
        return encode_raw(tokenizer, text, continues)
    if continues and system is not None:
        _log.warning("warning: --system-prompt has no effect after a saved cache's text")
    encoder, kwargs = ChatEncoder(tokenizer), preset_kwargs | kwargs

    def render(content: str) -> str:
        parts = [*({"type": "image"} for _ in flags["images"]), {"type": "text", "text": content}]
        user = parts if flags["images"] else content
        turns = [("system", system), ("user", user), ("assistant", reply)]
        messages = [{"role": role, "content": said} for role, said in turns if said is not None]
        try:
            return encoder.render(messages, continue_final_message=reply is not None, **kwargs)
        except Exception as error:  # a template may raise anything
            raise MTPError(
                f"the chat template failed ({unescaped(first_line(error))}); "
                "change the flags that feed it, or use --ignore-chat-template"
            ) from None

    # A saved cache already holds everything that the template puts before the user's text.
    return encoder.encode(render(text)[render("<query>").index("<query>") if continues else 0 :])


def _saved_cache(file: str, flags: dict[str, Any]) -> tuple[list[Any], str, dict[str, Any]]:
    """The caches, the model that they belong to, and its tokenizer's config."""
    try:
        caches, metadata = load_prompt_cache(file, return_metadata=True)
        owner, tokenizer_config = metadata["model"], json.loads(metadata["tokenizer_config"])
    except (RuntimeError, ValueError, KeyError, TypeError):
        raise MTPError(
            f"{file} is not a prompt cache; write one with mlx_lm.cache_prompt"
        ) from None
    if (name := flags["model"]) is not None and _canonical(name) != _canonical(owner):
        raise MTPError(f"{file} belongs to {owner}, not {name}; leave out --model")
    for cache in caches:
        for key in ("bits", "group_size"):
            wanted = flags[f"kv_{key}"]
            if wanted not in (None, getattr(cache, key, wanted)):
                raise MTPError(f"{file} is quantised otherwise than the --kv flags say; drop them")
    return caches, name or owner, tokenizer_config


def _canonical(model: str) -> str:
    """One name for every spelling of a model's folder, and for a repo and its snapshot."""
    folder = Path(expanduser(model))  # noqa: PTH111 (Path's own raises for an unknown user)
    return repo_of(folder.resolve()) or str(folder.resolve()) if folder.is_dir() else model
