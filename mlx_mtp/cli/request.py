"""Turns the flags of `generate` into a call of the API, with mlx-lm's meanings."""

import json
import logging
import sys
from collections.abc import Generator
from typing import Any

from mlx_lm.models.cache import load_prompt_cache

from ..api import Response, stream_generate
from ..engine import Options
from ..errors import MTPError, first_line, require_utf8
from ..loading.load import load
from ..presets import choose_preset
from ..sampling import spared_by_xtc
from .options import DEFAULT_MODEL, over_preset

_log = logging.getLogger(__name__)


def responses_for(flags: dict[str, Any]) -> Generator[Response, None, None]:
    """The flags that this does not take out are keywords of `stream_generate`."""
    preset = choose_preset(flags.pop("models_preset"), flags.pop("preset"))
    flags = over_preset(flags, preset.options)
    if preset.gguf and flags["model"] is None:
        _log.warning("%s is for llama.cpp only; name its MLX form with --model", preset.gguf)
    text = _prompt_text(flags.pop("prompt"))
    Options(flags["max_tokens"], flags["depth"], stop=flags["stop"])  # refuse before a long load
    name, tokenizer_config = flags.pop("model"), dict[str, Any]()
    if file := flags.pop("prompt_cache_file"):
        flags["prompt_cache"], name, tokenizer_config = _saved_cache(file, name, flags)
    model, tokenizer = load(
        DEFAULT_MODEL if name is None else name,
        tokenizer_config | {"trust_remote_code": flags["trust_remote_code"]},
        {"quantize_activations": flags.pop("quantize_activations")},
        **{key: flags.pop(key) for key in ("adapter_path", "trust_remote_code", "head", "kernels")},
    )
    for token in flags.pop("extra_eos_token"):
        if not token.isdecimal() and token not in tokenizer.get_vocab():
            raise MTPError(f"{token!r} is not a token of this model; use --stop to end at any text")
        tokenizer.add_eos_token(token)
    if flags["xtc_probability"]:
        flags["xtc_special_tokens"] = spared_by_xtc(tokenizer)

    system, reply = flags.pop("system_prompt"), flags.pop("prefill_response")
    template_config = flags.pop("chat_template_config")
    templated = not flags.pop("ignore_chat_template") and tokenizer.has_chat_template
    if templated:
        config = preset.template_kwargs | (template_config or {})
        text = _as_chat(tokenizer, text, system, reply, config, continues_cache=bool(file))
    elif system or reply or template_config:
        raise MTPError(
            "--system-prompt, --prefill-response and --chat-template-config need a chat template, "
            "and none is in use; put their text into --prompt"
        )
    elif preset.template_kwargs:
        _log.warning("no chat template is in use to take %s", ", ".join(preset.template_kwargs))
    ids = tokenizer.encode(require_utf8(text), add_special_tokens=not templated)
    flags["max_tokens"] = preset.tokens_left(len(ids), flags["max_tokens"])
    yield from stream_generate(model, tokenizer, ids, **flags)


def _prompt_text(flag: str) -> str:
    if flag == "-":
        stdin = sys.stdin.fileno()
        with open(stdin, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as source:
            text = source.read()
    else:
        text = flag.replace("\\n", "\n").replace("\\t", "\t")
    if not text.strip():
        raise MTPError("the prompt is empty; give some text with --prompt")
    return require_utf8(text)


def _as_chat(
    tokenizer: Any,
    text: str,
    system: str | None,
    reply: str | None,
    config: dict[str, Any],
    continues_cache: bool,
) -> str:
    def render(content: str) -> str:
        turns = [("system", system), ("user", content), ("assistant", reply)]
        try:
            return tokenizer.apply_chat_template(
                [{"role": role, "content": said} for role, said in turns if said is not None],
                tokenize=False,
                continue_final_message=reply is not None,
                add_generation_prompt=reply is None,
                **config,
            )
        except Exception as error:  # a template may raise anything
            raise MTPError(
                f"the chat template failed ({first_line(error)}); "
                "change the flags that feed it, or use --ignore-chat-template"
            ) from None

    # A saved cache already holds everything that the template puts before the user's text.
    return render(text)[render("<query>").index("<query>") if continues_cache else 0 :]


def _saved_cache(
    file: str, name: str | None, flags: dict[str, Any]
) -> tuple[list[Any], str, dict[str, Any]]:
    """The caches, the model that they belong to, and its tokenizer's config."""
    try:
        caches, metadata = load_prompt_cache(file, return_metadata=True)
        owner, tokenizer_config = metadata["model"], json.loads(metadata["tokenizer_config"])
    except (RuntimeError, ValueError, KeyError, TypeError):
        raise MTPError(
            f"{file} is not a prompt cache; write one with mlx_lm.cache_prompt"
        ) from None
    if name not in (None, owner):
        raise MTPError(f"{file} belongs to {owner}, not {name}; leave out --model")
    for cache in caches:
        for key in ("bits", "group_size"):
            wanted = flags[f"kv_{key}"]
            if wanted not in (None, getattr(cache, key, wanted)):
                raise MTPError(f"{file} is quantised otherwise than the --kv flags say; drop them")
    return caches, owner, tokenizer_config
