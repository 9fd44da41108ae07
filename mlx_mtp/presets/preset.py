"""A preset, and reading a file of them."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from os.path import expanduser
from pathlib import Path
from typing import Any

from ..errors import MTPError
from ..files import read_small_text
from ..options import OPTIONS, read_option
from .ini import UNNAMED, Entry, read_sections
from .keys import KINDS, OPTION_KEYS, canonical
from .meanings import take_gguf, take_options, take_template_kwargs
from .unsupported import changes_answer

_log = logging.getLogger(__name__)

_CURES = {
    **dict.fromkeys(("lora", "lora-scaled"), "remove the line, and use --adapter-path"),
    **dict.fromkeys(("api-key", "api-key-file"), "remove the line, and give serve --api-key"),
}

Flags = Sequence[tuple[str, str]]  # each as it was typed, with its value


@dataclass(frozen=True)
class Preset:
    """One section of the file, on top of `[*]`."""

    name: str = UNNAMED
    options: dict[str, Any] = field(default_factory=dict)  # keywords of `stream_generate`
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    context_size: int | None = None
    gguf: str | None = None
    values: dict[str, Any] = field(default_factory=dict)  # every key, by llama.cpp's long name

    @property
    def model(self) -> str | None:
        """The model that the section names, in any of llama.cpp's ways."""
        return self.gguf or self.values.get("model-url") or self.values.get("docker-repo")

    @property
    def draft_model(self) -> str | None:
        """The drafter that the section names, of whatever kind, unless it asks for no drafts."""
        return None if self.options.get("depth") == 0 else self.values.get("spec-draft-model")

    @property
    def chat_template(self) -> str | None:
        return self.template_kwargs.get("chat_template")

    def tokens_left(self, prompt_tokens: int, max_tokens: int) -> int:
        """`max_tokens`, lowered if need be so that the prompt and the reply fit the context."""
        if self.context_size is None:
            return max_tokens
        room = self.context_size - prompt_tokens
        if room < 1:
            raise MTPError(
                f"the prompt has {prompt_tokens} tokens, and [{self.name}] has a ctx-size of "
                f"{self.context_size}; shorten the prompt or raise ctx-size"
            )
        return room if max_tokens == -1 else min(max_tokens, room)


def read_presets(
    path: str | Path, names: Collection[str] = (), flags: Flags = (), added: Collection[str] = ()
) -> dict[str, Preset]:
    """The file's presets, or those in `names`, with llama-server's `flags` on top of each.

    The names in `added` are presets too, even if the file has no section for them.
    A key that MLX cannot honour is refused if it would change the answer, else named in a warning.
    """
    path = Path(path).expanduser()
    sections = read_sections(path)
    if not sections:
        raise MTPError(f"{path} holds no preset; add a [name] line, and key = value lines below it")
    shared = sections.pop("*", [])
    sections |= {name: [] for name in added if name not in sections}
    sections = sections or {UNNAMED: []}
    chosen = [_section(path, name, sections) for name in names] or sections
    return _presets({name: shared + sections[name] for name in chosen}, flags, path)


def preset_of_flags(name: str, flags: Flags) -> Preset:
    return _presets({name: []}, flags, None)[name]


def _presets(
    sections: dict[str, list[Entry]], flags: Flags, path: Path | None
) -> dict[str, Preset]:
    typed = [Entry(flag, value, line=0) for flag, value in flags]
    presets, unused, notes = {}, list[str](), list[str]()
    for name, section in sections.items():
        values, entries = _values(path, section + typed)
        rest = dict(values)
        options, template_kwargs = take_options(rest, notes), take_template_kwargs(rest)
        size, gguf = rest.pop("ctx-size", 0) or None, take_gguf(rest)
        presets[name] = Preset(name, options, template_kwargs, size, gguf, values)
        for key, value in rest.items():
            spelt, _, line = entries[key]
            if changes_answer(key, value):
                cure = _CURES.get(key, "remove the line")
                raise MTPError(
                    f"{_place(path, line)}{spelt} is not supported on MLX, and [{name}] would run "
                    f"wrongly without it; {cure if line else cure.replace('the line', 'the flag')}"
                )
            unused.append(spelt)
    if unused:
        kind = "keys" if path else "flags"
        notes.append(f"these {kind} have no effect on MLX: {', '.join(dict.fromkeys(unused))}")
    for note in dict.fromkeys(notes):
        _log.warning("%s: %s", path or "warning", note)
    return presets


def _place(path: Path | None, line: int) -> str:
    return f"{path}, line {line}: " if line else ""


def choose_preset(path: str | Path | None, name: str | None, flags: Flags = ()) -> Preset:
    """What `--models-preset` and `--preset` ask for. With neither, only `flags` set anything."""
    if path is None:
        if name is not None:
            raise MTPError(f"no file is given for the preset {name!r}; add --models-preset FILE")
        return preset_of_flags(UNNAMED, flags)
    if name is None:
        names = [name for name in read_sections(Path(path).expanduser()) if name != "*"]
        if len(names) > 1:
            raise MTPError(f"{path} has several presets; give --preset one of {', '.join(names)}")
    (preset,) = read_presets(path, [] if name is None else [name], flags).values()
    return preset


def _section(path: Path, name: str, sections: Collection[str]) -> str:
    alike = [section for section in sections if section.lower() == name.lower()]
    if name not in sections and len(alike) != 1:
        raise MTPError(f"{path} has no preset {name!r}; use one of {', '.join(sections)}")
    return name if name in sections else alike[0]


def _values(path: Path | None, entries: list[Entry]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """By long name: the last value of each key, and the entry that gave it."""
    values, sources = {}, {}
    for entry in entries:
        key, text, line = entry
        name, said = canonical(key), _place(path, line) + key
        if name == "json-schema-file":
            name, said = "json-schema", f"{_place(path, line)}the text of {text}"
            text = text and read_small_text(Path(expanduser(text)))  # noqa: PTH111
        value: Any = text
        if option := OPTION_KEYS.get(name):
            value = OPTIONS[option].kind.parsed(text)
            read_option(option, f"--{name}", value, said)  # refused here, where its line is known
        elif name in KINDS:
            value = KINDS[name].read(said, text)
        if name == "no-reasoning-preserve":
            name, value = "reasoning-preserve", not value
        values[name], sources[name] = value, entry
    return values, sources
