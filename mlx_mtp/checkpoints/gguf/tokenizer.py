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

# A GGUF names few end tokens, and llama.cpp knows the others by their spelling.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|flush|>", "<|calls|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>", "<|ifm|im_end|>"),
}
# Each of these keys names an end token. Where it is absent, llama.cpp looks for these spellings.
_NAMED_ENDS = {
    **dict.fromkeys(("eos", "eot", "eom"), ()),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# These mark gpt-oss's format and Solar's, where `<|end|>` ends only one message of a reply.
_PARTED_REPLIES = {"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED = (  # the letters that have a case, less those that DeepSeek's list omits
    r"[[\p{Lu}\p{Ll}\p{Lt}\u0295]&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d"
    r"\ua790-\uab6d\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df96}]]"
)
# For each value of `tokenizer.ggml.pre`, the patterns that split the text, one after another.
SPLITS = {name: [pattern] for name, pattern in known.GGUF_PRE_TOKENIZER_SPLITS.items()}
SPLITS |= {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact", "command-r")},
    "pixtral": SPLITS["tekken"],
    "glm4": SPLITS["llama3"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?{_CASED}+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _CJK,
        r"\p{N}+",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        r"[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
}
# These begin with BOS unless the file says not to.
_WITH_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
_WHOLE_WORDS = (*_WITH_BOS, "glm4")  # a word that is in the vocabulary is never merged otherwise
_TEMPLATE = "tokenizer.chat_template"  # further ones have ".NAME" after it
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def end_tokens(file: Gguf) -> list[int]:
    values = file.tokenizer
    tokens, kinds = values.get("tokens", []), values.get("token_type", [])
    ends, spellings = [], {"</s>", *END_TOKENS}
    for key, otherwise in _NAMED_ENDS.items():
        if 0 <= (named := values.get(f"{key}_token_id", -1)) < len(tokens):
            ends.append(named)
        else:
            spellings.update(otherwise)
    spelt = {token: index for index, token in enumerate(tokens) if token in spellings}
    if "</s>" in spelt and kinds[spelt["</s>"] :][:1] != [TokenType.CONTROL]:
        del spelt["</s>"]  # in Qwen and Gemma it is HTML
    in_parts = any(pair <= spelt.keys() for pair in _PARTED_REPLIES)
    message_end = spelt.get("<|end|>") if in_parts else None
    return [index for index in dict.fromkeys([*ends, *spelt.values()]) if index != message_end]


def require_known_tokenizer(file: Gguf) -> None:
    """Another way of splitting text would give other ids without any error."""
    kind, split = (file.tokenizer.get(key) for key in ("model", "pre"))
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and split in SPLITS):
        what = f"pre-tokenizer {split!r}" if kind == "gpt2" else f"tokenizer {kind!r}"
        raise MTPError(f"{file} has the {what}, which is not supported; name its MLX conversion")


def write_tokenizer(file: Gguf, folder: Path) -> None:
    """Write the files from which transformers loads it."""
    require_known_tokenizer(file)
    values = file.tokenizer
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
    usual = not byte_level or values["pre"] in _WITH_BOS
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
    model = models.BPE(_vocab(values), merges, ignore_merges=split in _WHOLE_WORDS)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[split]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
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
