"""The options of a generation, each declared once.

Python's keywords, the commands' flags, the keys of presets and matrices, and the fields of requests
are all made from `GenerationOptions`. This imports no MLX, so that `--help` is quick.
"""

# ruff: noqa: RUF009 (`option` makes a field)

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .defaults import MAX_DEPTH
from .errors import Kind, number

DRAFTERS = ("auto", "mtp", "block", "eagle3", "model", "ngram")
PENALTIES = ("repetition", "presence", "frequency")
ONLY_THE_BEST = 1e-6  # a top-p that the best token always exceeds
WHOLE_TEXT = 2**31 - 1  # tokens; no window needs to be wider


class Option(NamedTuple):
    """Among the spellings, a word with a dash in front is a flag, and any other a request's field.

    Its own name needs no mention. A preset's keys are that name and llama.cpp's flags.
    """

    default: Any
    kind: Kind
    help: str
    group: str = "sampling"  # or "reply", "drafts", or "cache", which no request may set
    also: str = ""  # mlx-lm's, OpenAI's and Anthropic's spellings, which mean what ours means
    llama: str = ""  # the spellings that have llama.cpp's meaning, with its long flag first
    means: Callable[[Any], Any] | None = None  # our value for one of llama.cpp's, if they differ
    unset: str = ""  # what the help says for the default

    def spellings(self, flags: bool, llama: bool = False) -> list[str]:
        words = (self.llama if llama else self.also).split()
        return [word for word in words if word.startswith("-") == flags]


def option(*declaration: Any, **others: Any) -> Any:
    declared = Option(*declaration, **others)
    return field(default=declared.default, metadata={"option": declared})


def one_of(*values: Any) -> Kind:
    words = {str(value): value for value in values}
    return Kind(f"one of {', '.join(words)}", values.__contains__, lambda text: words[text.lower()])


def _biases(text: str) -> dict[int, Any]:
    if found := re.fullmatch(r"(\d{1,9})([+-].+)", text):  # llama.cpp's form
        return {int(found[1]): float(found[2])}
    return {int(token): bias for token, bias in json.loads(text).items()}


def _stops(stop: Any) -> tuple[Any, ...]:
    return tuple(stop) if isinstance(stop, Collection) and not isinstance(stop, str) else (stop,)


def _is_drafter(given: Any) -> bool:
    own = callable(getattr(given, "propose", given)) and not isinstance(given, type)
    return own or given in DRAFTERS


_ON = dict.fromkeys(("on", "enabled", "true", "1"), True)
_ON |= dict.fromkeys(("off", "disabled", "false", "0"), False)
SWITCH = Kind("true or false", lambda on: isinstance(on, bool), lambda text: _ON[text.lower()])
OBJECT = Kind('a JSON object, such as {"key": true}', lambda o: isinstance(o, Mapping), json.loads)
SHARE, _WINDOW = number(0, 1), number(0, WHOLE_TEXT, whole=True)
_LIMIT = Kind(
    "a whole number of 1 or more, or -1 for no limit",
    lambda count: number(-1, whole=True).accepts(count) and count != 0,
    int,
)
_STOPS = Kind(
    "stop strings of at least one character",
    lambda stop: all(isinstance(each, str) and each for each in _stops(stop)),
)
_DEPTH = Kind(
    f"'auto' or a number from 0 to {MAX_DEPTH}",
    ("auto", *range(MAX_DEPTH + 1)).__contains__,
    lambda text: "auto" if text.lower() == "auto" else int(text),
)
_DRAFTER = Kind(f"{one_of(*DRAFTERS).wanted}, or a function or a Drafter", _is_drafter, str.lower)
_BIASES = Kind('a JSON object of token ids and biases, such as {"42": -5}', OBJECT.accepts, _biases)
_SCHEMA = Kind(
    'a JSON Schema as an object, such as {"type": "array"}',
    lambda schema: isinstance(schema, dict | None),
    lambda text: json.loads(text or "null"),
)
_COUNTED = "The last tokens that it counts; 0 is all."
_REPLY = "20; in serve and chat, the whole reply"


@dataclass
class GenerationOptions:
    """The names and meanings are mlx-lm's, where it has the option. None is "left out"."""

    # fmt: off
    max_tokens: int = option(
        256, _LIMIT, "The most tokens of a reply; -1 is no limit.", "reply",
        also="-m max_completion_tokens max_output_tokens",
        # Its clients send 0 to fill the cache, and it then writes one token.
        llama="--n-predict -n --predict n_predict", means=lambda count: max(count, -1) or 1)
    stop: str | Sequence[str] | None = option(
        None, _STOPS, "End before this text. May be repeated.", "reply",
        also="stop_sequences", llama="--reverse-prompt -r")
    json_schema: dict[str, Any] | None = option(
        None, _SCHEMA, "The reply is JSON that fits this schema; -jf FILE reads one.", "reply",
        llama="--json-schema -j")

    depth: int | str = option(
        "auto", _DEPTH, "Drafts per cycle, or auto; 0 is plain decoding.", "drafts",
        also="--num-draft-tokens --spec-draft-n-max",
        llama="--spec-draft-n-max depth num_draft_tokens speculative.n_max",
        means=lambda depth: min(depth, MAX_DEPTH))
    drafter: Any = option(
        "auto", _DRAFTER, f"{', '.join(DRAFTERS)}; auto takes the fastest.", "drafts")
    tree: bool | None = option(
        None, SWITCH, "Draft trees, or only chains.", "drafts", unset="where they pay, under auto")

    temp: float = option(
        0.0, number(0), "0 is greedy.", unset="0; serve and chat take the checkpoint's",
        also="temperature", llama="--temp --temperature", means=lambda temp: max(temp, 0.0))
    top_p: float = option(
        1.0, SHARE, "Keep the likeliest tokens up to this sum.",
        llama="--top-p top_p", means=lambda share: share or ONLY_THE_BEST)  # our 0 is no filter
    top_k: int = option(
        0, number(-1, whole=True), "Keep this many of the likeliest; 0 is all.",
        llama="--top-k top_k", means=lambda count: max(count, 0))
    min_p: float = option(0.0, SHARE, "Drop those under this share of the best.", llama="--min-p")
    min_tokens_to_keep: int = option(1, number(1, whole=True), "Tokens that --min-p cannot drop.")
    xtc_probability: float = option(
        0.0, SHARE, "Chance of excluding the top choices.", llama="--xtc-probability")
    xtc_threshold: float = option(
        0.1, number(0, 0.5), "Probability that makes a top choice; 0.5 is off.",
        llama="--xtc-threshold xtc_threshold", means=lambda share: min(share, 0.5))
    seed: int | None = option(
        None, number(whole=True), "One seed gives one text, at any depth.", unset="random",
        llama="--seed -s seed", means=lambda seed: None if seed in (-1, 2**32 - 1) else seed)
    logit_bias: Mapping[int, float] | None = option(
        None, _BIASES, 'Such as {"42": -5}.', llama="--logit-bias -l")
    repetition_penalty: float = option(
        0.0, number(0), "Divides a repeated token's logit; 0 is off.",
        llama="--repeat-penalty repeat_penalty")
    repetition_context_size: int = option(20, _WINDOW, _COUNTED)
    presence_penalty: float = option(
        0.0, number(), "Is taken from a repeated token's logit.", llama="--presence-penalty")
    presence_context_size: int | None = option(None, _WINDOW, _COUNTED, unset=_REPLY)
    frequency_penalty: float = option(
        0.0, number(), "Is taken from its logit for each repeat.", llama="--frequency-penalty")
    frequency_context_size: int | None = option(None, _WINDOW, _COUNTED, unset=_REPLY)

    prefill_step_size: int = option(
        2048, number(1, whole=True), "Prompt tokens per pass.", "cache",
        llama="--ubatch-size -ub --ubatch")
    max_kv_size: int | None = option(
        None, number(8, whole=True), "Keep only so many tokens in the KV cache.", "cache")
    kv_bits: int | None = option(
        None, one_of(2, 3, 4, 5, 6, 8), "Quantise the KV cache to this many bits.", "cache")
    kv_group_size: int = option(64, one_of(32, 64, 128), "Its group size.", "cache")
    quantized_kv_start: int = option(
        5000, number(0, whole=True), "Tokens before it starts.", "cache")
    # fmt: on

    # Only Python can give these.
    sampler: Callable[[Any], Any] | None = None
    logits_processors: Sequence[Callable[[Any, Any], Any]] = ()
    xtc_special_tokens: Sequence[int] = ()
    penalty_start: int | None = None  # where a penalty with no context size counts from
    placeholders: int = 0  # ids of the prompt that only stand in for its embeddings

    def __post_init__(self) -> None:
        for name, declared in OPTIONS.items():
            if (value := getattr(self, name)) is not declared.default:
                declared.kind.check(name, value)

    @property
    def stops(self) -> tuple[str, ...]:
        return () if self.stop is None else _stops(self.stop)


OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(GenerationOptions) if each.metadata
}


def in_groups(*groups: str) -> list[str]:
    return [name for name, declared in OPTIONS.items() if declared.group in groups]


# A comparison sets the limit and the depth itself, so that they are the same for every engine.
COMPARED = [name for name in in_groups("drafts", "sampling") if name != "depth"]


def read_option(name: str, spelling: str, value: Any, said: str | None = None) -> Any:
    """Our value for one that came under this spelling, maybe as text. An error calls it `said`."""
    declared = OPTIONS[name]
    means = declared.means if spelling in declared.llama.split() else None
    return declared.kind.read(said or spelling, value, means)


def penalty_window(tokens: int) -> dict[str, int]:
    """The options for llama.cpp's `repeat_last_n`, which is one window for all the penalties."""
    if tokens == 0:  # off, whatever the checkpoint recommends
        return {f"{kind}_penalty": 0 for kind in PENALTIES}
    return {f"{kind}_context_size": min(max(tokens, 0), WHOLE_TEXT) for kind in PENALTIES}
