"""The arms of a sweep: one engine at one setting under one preset, with a process of its own."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ... import device, machine
from ...checkpoints import Gguf, find_gguf, read_gguf
from ...errors import MTPError
from ...files import fingerprint
from ...presets import Preset
from ..engines.base import Engine
from ..engines.gguf_writer import can_write, gguf_for
from ..engines.llama_build import INSTALL, find_build
from ..engines.llama_engine import LlamaEngine
from ..engines.llama_settings import common_flags, drafters_of, settings, withheld
from ..engines.mlx_engine import MlxEngine
from ..results.row import AUTO, LLAMA_CPP, MLX_LM, OURS, PLAIN
from .matrix import Matrix
from .subject import Subject

log = logging.getLogger("mlx_mtp")

RUNTIME_BYTES = 500_000_000  # what a process takes besides its weights and cache


@dataclass(eq=False)
class Arm:
    preset: Preset
    engine: str
    setting: str
    version: str
    weights: str
    memory: int  # an estimate, in bytes
    start: Callable[[], Engine]
    fingerprint: str = ""  # of the files that only this arm reads


class Arms:
    """`notes` says what was left out, and what would make the comparison unfair."""

    def __init__(self, matrix: Matrix, subject: Subject) -> None:
        self._matrix, self._subject = matrix, subject
        self._read: Callable[[Path], Gguf] = cache(read_gguf)
        self._fingerprint: Callable[[tuple[Path, ...]], str] = cache(fingerprint)
        self._build = find_build(matrix.llama_server) if LLAMA_CPP in matrix.engines else None
        self.notes = subject.notes
        if self._build:
            self._note(*self._build.handicaps(device.current()))
        elif LLAMA_CPP in matrix.engines:
            self._note(f"llama.cpp was not run, as it is not on PATH; {INSTALL}.")
        if MLX_LM in matrix.engines and device.current() == "cpu":
            self.notes.append("Stock MLX is slow on a CPU: mlx-lm does far better on a GPU.")

    def of(self, preset: Preset, context: int) -> list[Arm]:
        return [*self._mlx(preset, context), *self._llama(preset, context)]

    def _mlx(self, preset: Preset, context: int) -> Iterator[Arm]:
        matrix, subject = self._matrix, self._subject
        memory = self._memory(subject.size, context)
        ways: dict[str, list[tuple[str, int | str | None]]] = {
            MLX_LM: [(PLAIN, None)],
            OURS: [(AUTO if d == AUTO else f"depth {d}", d) for d in matrix.depths],
        }
        for engine in filter(ways.__contains__, matrix.engines):
            loading: dict[str, Any] = {"trust_remote_code": matrix.trust_remote_code}
            loading |= {"adapter_path": str(subject.adapters)} if subject.adapters else {}
            loading |= {"head": matrix.head} if engine == OURS and matrix.head else {}
            package = engine.replace("_", "-")
            version = f"{engine} {machine.version(package)} on MLX {machine.version('mlx')}"
            for setting, depth in ways[engine]:
                start = partial(MlxEngine, subject.folder, depth, matrix.threads, loading)
                yield Arm(preset, engine, setting, version, subject.kind, memory, start)

    def _llama(self, preset: Preset, context: int) -> Iterator[Arm]:
        matrix, subject, build = self._matrix, self._subject, self._build
        if build is None:
            return
        if name := matrix.gguf or preset.gguf:
            gguf = self._named(name)
        elif can_write(subject.config):
            gguf = self._read(
                gguf_for(subject.folder, subject.ends, build.server, subject.adapters)
            )
        else:
            self._note("llama.cpp was not run, for want of this model's GGUF; name it with --gguf.")
            return
        draft = self._draft(preset) if any(matrix.depths) else None
        drafters = drafters_of(gguf, draft, preset)
        if name and any(matrix.depths) and not (gguf.has_head or draft):
            self._note(
                "llama.cpp drafted by n-grams only: the GGUF has no MTP head; "
                "use one that has, or name a drafter with --gguf-draft."
            )
        if name and subject.adapters:
            self._note("llama.cpp ran its GGUF as it is; check that the adapters are merged in it.")
        if keys := withheld(preset):
            self._note(f"llama.cpp ran without the preset's {', '.join(keys)}.")
        common = common_flags(preset, context, matrix.threads, matrix.clients)
        for setting, flags in settings(build, drafters, preset, matrix.depths).items():
            used = [gguf, draft] if draft and str(draft.path) in flags else [gguf]
            memory = self._memory(sum(file.nbytes for file in used), context)
            files = self._fingerprint((*build.files, *(p for file in used for p in file.parts)))
            start = partial(LlamaEngine, build, used, common + flags)
            yield Arm(preset, LLAMA_CPP, setting, str(build), gguf.kind, memory, start, files)

    def _draft(self, preset: Preset) -> Gguf | None:
        name = self._matrix.gguf_draft or preset.values.get("spec-draft-model")
        return self._read(find_gguf(name)) if name else None

    def _named(self, name: str) -> Gguf:
        """A larger model would take the ids without complaint, and lose by far."""
        gguf, subject = self._read(find_gguf(name)), self._subject
        width = gguf.get("embedding_length")
        if width and subject.width and width != subject.width:
            raise MTPError(
                f"{name} is not {subject.name}: their widths are {width} and {subject.width}; "
                "give --model the MLX weights of the same model"
            )
        return gguf

    def _memory(self, weights: int, context: int) -> int:
        caches = self._matrix.clients * self._subject.cache_bytes(context)
        return int(weights * 1.15) + caches + RUNTIME_BYTES

    def _note(self, *notes: str) -> None:
        """Said at once too, so that the user need not wait for the table to act on it."""
        for note in notes:
            if note not in self.notes:
                log.warning("%s", note)
                self.notes.append(note)
