"""Rebuilds a GGUF's tokenizer and chat template, to give the ids that llama.cpp gives."""

import json
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers.integrations.gguf import gguf_tokenizer_mapping as known

from ...errors import MTPError
from .file import Gguf

# A GGUF names one end token, and llama.cpp knows the others by their spelling.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
}
# Values of `tokenizer.ggml.pre`. Those in transformers' table split text by a pattern of their own.
GPT2_SPLIT = ("gpt-2",)
DIGITS_THEN_GPT2_SPLIT = ("smollm", "starcoder", "refact", "command-r")
# These take a word that is in the vocabulary whole, and begin with BOS unless the file says not to.
LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
_TEMPLATE = "tokenizer.chat_template"  # further ones have ".NAME" after it
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def _values(file: Gguf) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}


def end_tokens(file: Gguf) -> list[int]:
    values = _values(file)
    named = [values[key] for kind in ("eos", "eot", "eom") if (key := f"{kind}_token_id") in values]
    spelt = [index for index, token in enumerate(values.get("tokens", ())) if token in END_TOKENS]
    return list(dict.fromkeys(named + spelt))


def require_known_tokenizer(file: Gguf) -> None:
    """Another way of splitting text would give other ids without any error."""
    kind, split = (_values(file).get(key) for key in ("model", "pre"))
    splits = {*known.GGUF_PRE_TOKENIZER_SPLITS, *GPT2_SPLIT, *DIGITS_THEN_GPT2_SPLIT}
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and split in splits):
        what = f"pre-tokenizer {split!r}" if kind == "gpt2" else f"tokenizer {kind!r}"
        raise MTPError(f"{file} has the {what}, which is not supported; name its MLX conversion")


def write_tokenizer(file: Gguf, folder: Path) -> None:
    """Write the files from which transformers loads it."""
    require_known_tokenizer(file)
    values = _values(file)
    tokens, byte_level = values["tokens"], values["model"] == "gpt2"
    tokenizer = _byte_level(values) if byte_level else _sentencepiece(values)
    ends = set(end_tokens(file))
    tokenizer.add_tokens(
        [
            AddedToken(tokens[index], normalized=False, special=kind != TokenType.USER_DEFINED)
            for index, kind in enumerate(values.get("token_type", ()))
            if kind in _ADDED or index in ends
        ]
    )
    ids = {name: values.get(f"{key}_token_id", len(tokens)) for name, key in _SPECIAL.items()}
    config = {name: tokens[index] for name, index in ids.items() if 0 <= index < len(tokens)}
    usual = not byte_level or values["pre"] in LIKE_LLAMA3
    # llama.cpp gives Gemma 4 its BOS even where an early conversion says not to.
    if "bos_token" in config and (
        values.get("add_bos_token", usual) or values["model"] == "gemma4"
    ):
        bos = {"id": "BOS", "ids": [ids["bos_token"]], "tokens": [config["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(
            ["BOS", "$A"], special_tokens=[bos]
        )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    templates = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
        for key, text in file.metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and text
    }
    if templates:
        config["chat_template"] = templates["default"] if [*templates] == ["default"] else templates
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _byte_level(values: dict[str, Any]) -> Tokenizer:
    """transformers' own builder loses control tokens such as DeepSeek's, and SmolLM's digits."""
    split = values["pre"]
    merges = known.get_merges({"merges": []} | values)
    model = models.BPE(_vocab(values), merges, ignore_merges=split in LIKE_LLAMA3)
    pattern = known.GGUF_PRE_TOKENIZER_SPLITS.get(split)
    first = pattern or (split in DIGITS_THEN_GPT2_SPLIT and r"\p{N}")
    steps = [pre_tokenizers.Split(Regex(first), "isolated")] if first else []
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(values: dict[str, Any]) -> Tokenizer:
    """Like llama.cpp, it puts its space before every stretch of text between special tokens."""
    prefixed = values.get("add_space_prefix", values["model"] == "llama")
    model = models.BPE(_vocab(values), known.get_merges(values), byte_fallback=True, fuse_unk=True)
    spaces = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [spaces])
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return tokenizer


def _vocab(values: dict[str, Any]) -> dict[str, int]:
    return {token: index for index, token in enumerate(values["tokens"])}
