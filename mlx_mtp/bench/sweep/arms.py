"""The arms of a sweep: one engine at one setting under one preset, with a process of its own."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ... import device, machine
from ...checkpoints import Gguf, find_gguf, names_gguf, open_model, read_gguf
from ...checkpoints.gguf.find import heads_beside
from ...errors import MTPError
from ...files import fingerprint
from ...presets import Preset
from ..engines.base import Engine
from ..engines.gguf_writer import can_write, gguf_for
from ..engines.llama_build import INSTALL, Build, find_build
from ..engines.llama_engine import LlamaEngine
from ..engines.llama_settings import (
    DRAFT_MODEL,
    USUAL_DEPTH,
    allows,
    common_flags,
    drafters_of,
    settings,
    withheld,
)
from ..engines.mlx_engine import MlxEngine
from ..results.row import AUTO, LLAMA_CPP, MLX_LM, OURS, PLAIN
from .matrix import Matrix
from .subject import Subject

log = logging.getLogger("mlx_mtp")

RUNTIME_BYTES = 500_000_000  # what a process takes besides its weights and cache

Ways = dict[str, tuple[int | str, dict[str, Any]]]  # by setting: the depth, and keywords of `load`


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
        for engine in (engine for engine in matrix.engines if engine != LLAMA_CPP):
            package = engine.replace("_", "-")
            version = f"{engine} {machine.version(package)} on MLX {machine.version('mlx')}"
            ways = self._ours(preset) if engine == OURS else self._stock(preset)
            for setting, (depth, loading) in ways.items():
                loading |= {"trust_remote_code": matrix.trust_remote_code}
                loading |= {"adapter_path": str(subject.adapters)} if subject.adapters else {}
                drafters = subject.drafters(preset).size if depth else 0
                memory = self._memory(subject.size + drafters, context)
                start = partial(MlxEngine, engine, subject.path, depth, matrix.threads, loading)
                yield Arm(preset, engine, setting, version, subject.kind, memory, start)

    def _ours(self, preset: Preset) -> Ways:
        ways: Ways = {}
        for depth in self._matrix.depths:
            # Unless it is told "none", it takes a downloaded block drafter, which llama.cpp lacks.
            draft = self._subject.drafters(preset).name if depth else None
            loading = {"head": self._matrix.head, "draft_model": draft or "none"}
            ways[AUTO if depth == AUTO else f"depth {depth}"] = depth, loading
        return ways

    def _stock(self, preset: Preset) -> Ways:
        """mlx-lm can draft with a model, for one request, and where no layer is recurrent."""
        matrix, subject = self._matrix, self._subject
        ways: Ways = {PLAIN: (0, {})}
        able = matrix.clients == 1 and not subject.is_recurrent and any(matrix.depths)
        if able and allows(preset, DRAFT_MODEL) and (draft := subject.drafters(preset).model):
            for depth in {USUAL_DEPTH if d == AUTO else d for d in matrix.depths if d}:
                ways[f"draft model depth {depth}"] = depth, {"draft_model": str(draft)}
        return ways

    def _llama(self, preset: Preset, context: int) -> Iterator[Arm]:
        matrix, subject, build = self._matrix, self._subject, self._build
        if build is None:
            return
        name = matrix.gguf or preset.gguf
        if own := self._named(name) if name else subject.gguf:
            gguf = own
        elif can_write(subject.config):
            gguf = read_gguf(gguf_for(subject.path, subject.ends, build.server, subject.adapters))
        else:
            self._note("llama.cpp was not run, for want of this model's GGUF; name it with --gguf.")
            return
        draft = self._llama_draft(preset, own, build) if any(matrix.depths) else None
        if own and any(matrix.depths) and not (gguf.has_head or draft):
            self._note(
                "llama.cpp drafted by n-grams only: the GGUF has no MTP head; "
                "use one that has, or name a drafter with --gguf-draft."
            )
        if own and subject.adapters:
            self._note("llama.cpp ran its GGUF as it is; check that the adapters are merged in it.")
        if keys := withheld(preset):
            self._note(f"llama.cpp ran without the preset's {', '.join(keys)}.")
        common = common_flags(preset, context, matrix.threads, matrix.clients)
        drafters = drafters_of(gguf, draft, preset)
        for setting, flags in settings(build, drafters, preset, matrix.depths).items():
            used = [gguf, draft] if draft and str(draft.path) in flags else [gguf]
            memory = self._memory(sum(file.nbytes for file in used), context)
            files = self._fingerprint((*build.files, *(p for file in used for p in file.parts)))
            start = partial(LlamaEngine, build, used, common + flags)
            yield Arm(preset, LLAMA_CPP, setting, str(build), gguf.kind, memory, start, files)

    def _llama_draft(self, preset: Preset, own: Gguf | None, build: Build) -> Gguf | None:
        """The drafter that is named for llama.cpp, else ours. `own` is the user's GGUF, if any."""
        matrix, ours = self._matrix, self._subject.drafters(preset)
        names = matrix.gguf_draft, ours.name, preset.values.get("spec-draft-model"), matrix.head
        named = next((name for name in names if name and names_gguf(name)), matrix.gguf_draft)
        # A GGUF that we write has a placeholder vocabulary, which pairs only with another such.
        if named and own:
            return read_gguf(find_gguf(named))
        if named:
            self._note(f"llama.cpp ran without {named}; name the model's own GGUF with --gguf.")
        elif ours.model and not own and can_write(open_model(ours.model).json("config.json")):
            return read_gguf(gguf_for(ours.model, self._subject.ends, build.server, drafts=True))
        elif ours.model or ours.block:
            cure = "name its GGUF with --gguf-draft" + ", and the model's with --gguf" * (not own)
            self._note(f"llama.cpp ran without the drafter that mlx_mtp had; {cure}.")
        beside = heads_beside(own.path) if own and not own.has_head else []
        return read_gguf(beside[0]) if beside else None

    def _named(self, name: str) -> Gguf:
        """A larger model would take the ids without complaint, and lose by far."""
        gguf, subject = read_gguf(find_gguf(name)), self._subject
        width = gguf.get("embedding_length")
        if width and subject.width and width != subject.width:
            raise MTPError(
                f"{name} is not {subject.name}: their widths are {width} and {subject.width}; "
                "give --model the same model, or leave it out"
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
