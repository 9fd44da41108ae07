"""Code completion: the prompt that asks a model to fill a gap, and where its suggestion ends."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from ..chat import Engine, Prompt
from ..engine import TooLong
from ..errors import MTPError

# Each family's tokens that open the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
)
_REPO, _FILE = ("<|repo_name|>", "<|fim_repo|>", "<reponame>"), "<|file_sep|>"
# A chat model's own end token is seldom the one that ends a middle.
_ENDS = "<|endoftext|>", "<|end_of_text|>", "<EOT>", "▁<EOT>", "<file_sep>", "<|file_separator|>"
_PADDING = "<|fim_pad|>", "<fim_pad>", "<fim-pad>"


@dataclass
class Gap:
    """The text around the cursor."""

    prefix: str | list[int]
    suffix: str
    line: str = ""  # the end of the prefix, which changes with each key
    files: Sequence[tuple[str, str]] | None = None  # the names and texts of others, oldest first


class Infill:
    """Writes a gap as llama.cpp does, so that a model sees the same prompt in both."""

    def __init__(self, engine: Engine) -> None:
        self._template, ids = engine.template, engine.tokenizer.get_vocab()
        markers = next((own for own in _MARKERS if all(name in ids for name in own)), ())
        self._markers = [ids[name] for name in markers]
        self._repo, self._file = [ids[name] for name in _REPO if name in ids][:1], ids.get(_FILE)
        known = [name for name in (*markers, *_REPO, _FILE, *_ENDS, *_PADDING) if name in ids]
        self.end_ids = {ids[name] for name in known}
        # Qwen's are not flagged as special, so the template would let a file spell them.
        rests = "|".join(re.escape(name.partition("<")[2]) for name in known)
        self._inside_marker = re.compile(f"(?<=<)(?={rests})")

    def prompt(self, gap: Gap, add_bos: bool, room: int | None) -> tuple[Prompt, bool]:
        """With `room`, what lies furthest from the gap is cut to fit. Also says if any was."""
        if not self._markers:
            raise MTPError(
                "this model has no fill-in-the-middle tokens; use one that was trained for code "
                "completion, such as Qwen's, or send a plain prompt"
            )
        (pre, suf, mid), line = self._markers, self._encode(gap.line)
        opening, own_name = self._template.raw("") if add_bos else [], []
        if gap.files is not None:
            opening += [*self._repo, *self._encode("myproject\n")] if self._repo else []
            own_name = self._heading("filename") if self._file is not None else []
        prefix, cut_start = self._near(gap.prefix, room, at_end=True)
        suffix, cut_end = self._near(gap.suffix, room, at_end=False)
        whole, files = len(prefix) + len(suffix), list[list[int]]()
        if room is not None:
            room = max(0, room - len([*opening, *own_name, *line, pre, suf, mid]))
            suffix = suffix[: max(room // 4, room - len(prefix))]
            prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
            room -= len(prefix) + len(suffix)
            with suppress(TooLong):
                for name, text in reversed(gap.files or ()):
                    if (room := room - len(file := self._heading(name) + self._encode(text))) < 0:
                        break
                    files.insert(0, file)
        # The next prompt is likely to part after the last of the files, or on the cursor's line.
        parts = [token for file in (opening, *files) for token in file], [*own_name, pre, *prefix]
        ids = [*parts[0], *parts[1], *line, suf, *suffix, mid]
        cut = len(prefix) + len(suffix) < whole or len(files) < len(gap.files or ())
        return Prompt(ids, [*accumulate(map(len, parts))]), cut or cut_start or cut_end

    def _heading(self, name: str) -> list[int]:
        if self._file is None:
            return self._encode("\n\n--- snippet ---\n\n")
        return [self._file, *self._encode(f"{name}\n")]

    def _near(
        self, text: str | list[int], room: int | None, at_end: bool
    ) -> tuple[list[int], bool]:
        """The ids of a text, or of one end of it if it is far too long to be tokenised."""
        try:
            return self._encode(text) if isinstance(text, str) else text, False
        except TooLong:
            if room is None:
                raise
            half = len(text) // 2
            return self._near(text[half:] if at_end else text[:half], room, at_end)[0], True

    def _encode(self, text: str) -> list[int]:
        pieces = self._inside_marker.split(text)
        return [token for piece in pieces for token in self._template.literal(piece)]


class LineLimits:
    """llama.cpp's ends for a suggestion: a line indented too little, or one that ends too late."""

    def __init__(self, indent: int, milliseconds: int) -> None:
        self._shallow = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])" if indent else "(?!)")
        self._seconds, self._began, self._line = milliseconds / 1000, 0.0, ""
        self.reached = False

    def add(self, text: str) -> str:
        """As much of a token's text as comes before the end."""
        self._began = self._began or time.monotonic()
        line = self._line + text
        if found := self._shallow.search(line):
            self.reached = True
            return line[len(self._line) : found.end()]
        self._line = indent[0] if (indent := re.search(r"\n[ \t]*\Z", line)) else ""
        self.reached = "\n" in text and 0 < self._seconds < time.monotonic() - self._began
        return text
