"""What a sweep is asked to measure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import MTPError, require_number, require_utf8
from ...options import OPTIONS
from ...presets import Preset
from ..prompts import PROMPTS
from ..results.row import ENGINES

SHORT_TOKENS = 16  # the most for a short answer, which shows the costs of starting
MAX_RUNS, MAX_TOKENS, MAX_CLIENTS = 1000, 1_000_000, 256
_OTHER_NAMES = {"creative": "prose"}


class Prompt(NamedTuple):
    name: str
    task: str
    text: str
    most_tokens: int = MAX_TOKENS

    def texts(self, clients: int) -> list[str]:
        """This one and the task's next ones. Repeats are numbered, so that no two are the same."""
        known = PROMPTS.get(self.task, ())
        start = known.index(self.text) if self.text in known else None
        texts = [self.text] if start is None else [*known[start:], *known[:start]]
        numbered = (f"Request {n + 1}: {texts[n % len(texts)]}" for n in range(len(texts), clients))
        return [*texts[:clients], *numbered]


@dataclass
class Matrix:
    model: str
    prompts: Sequence[Prompt]
    presets: Sequence[Preset] = field(default_factory=lambda: [Preset()])
    engines: Sequence[str] = ENGINES
    depths: Sequence[int | str] = (0, 1, 2, 3, 4, "auto")
    runs: int = 3
    tokens: int = 128
    threads: int | None = None
    gguf: str | None = None  # in place of each preset's own
    llama_server: str | Path | None = None
    head: str | None = None
    trust_remote_code: bool = False
    adapter_path: str | None = None
    clients: int = 1
    draft_model: str | None = None
    gguf_draft: str | None = None
    baseline: str | Path | None = None  # another copy of mlx_mtp
    prompt_tokens: int = 0  # shorter prompts are padded to this
    restart: bool = False  # whether each run has fresh processes
    quick: bool = False  # whether what is slow, and would decide nothing, is left out

    def __post_init__(self) -> None:
        require_number("runs", self.runs, 1, MAX_RUNS, whole=True)
        require_number("tokens", self.tokens, 2, MAX_TOKENS, whole=True)
        require_number("clients", self.clients, 1, MAX_CLIENTS, whole=True)
        require_number("prompt_tokens", self.prompt_tokens, 0, MAX_TOKENS, whole=True)
        if self.threads is not None:
            require_number("threads", self.threads, 1, 64, whole=True)
        self.engines = list(dict.fromkeys(map(_engine, listed("engines", self.engines))))
        self.depths = list(dict.fromkeys(map(_depth, listed("depths", self.depths))))


def default_model(gguf: str | None, presets: Sequence[Preset], otherwise: str) -> str:
    """With no model named, every engine runs the very GGUF that llama.cpp is given."""
    files = {gguf or preset.gguf for preset in presets}
    return (files.pop() if len(files) == 1 else None) or otherwise


def listed(name: str, value: Any) -> list[Any]:
    """A list, from a list, one value or "a, b"."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    many = isinstance(value, Iterable) and not isinstance(value, Mapping)
    if not (items := list(value) if many else [value]):
        raise MTPError(f"{name} is empty; name at least one")
    return items


def chosen_prompts(wanted: Any) -> list[Prompt]:
    """Each is a task ("code"), one of its prompts ("code-2"), or {name: text} for one's own."""
    prompts = list[Prompt]()
    for item in listed("prompts", wanted):
        prompts += map(_own, item.items()) if isinstance(item, Mapping) else _built_in(item)
    prompts = list(dict.fromkeys(prompts))
    if not prompts or len({prompt.name for prompt in prompts}) < len(prompts):
        raise MTPError("prompts has none, or two of one name; give each a name of its own")
    return prompts


def _built_in(name: Any) -> list[Prompt]:
    task, dash, number = name.lower().partition("-") if isinstance(name, str) else ("", "", "")
    task = _OTHER_NAMES.get(task, task)
    most = SHORT_TOKENS if task == "short" else MAX_TOKENS
    texts = {str(at): text for at, text in enumerate(PROMPTS.get(task, ()), 1)}
    found = [
        Prompt(f"{task}-{at}", task, texts[at], most) for at in texts if at == number or not dash
    ]
    if not found:
        raise MTPError(
            f"there is no prompt {_brief(name)}; use {', '.join(PROMPTS)}, or one such as code-2"
        )
    return found


def _own(entry: tuple[Any, Any]) -> Prompt:
    name, text = " ".join(str(entry[0]).split()), entry[1]
    if not isinstance(text, str) or not text.strip():
        raise MTPError(f"the prompt {name!r} has no text; give it some")
    return Prompt(name, name, require_utf8(text))


def _engine(name: Any) -> str:
    def letters(text: Any) -> str:
        return "".join(filter(str.isalpha, text.lower())) if isinstance(text, str) else ""

    if found := [engine for engine in ENGINES if letters(engine) == letters(name)]:
        return found[0]
    raise MTPError(f"there is no engine {_brief(name)}; use {', '.join(ENGINES)}")


def _depth(value: Any) -> int | str:
    return OPTIONS["depth"].kind.read("depth", _brief(value).strip("'"))


def _brief(value: Any) -> str:
    """YAML's aliases can nest a list beyond any size that could be printed."""
    return repr(value)[:60] if isinstance(value, str | int | float | None) else "[...]"
