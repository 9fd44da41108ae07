"""The arms of a sweep: one engine at one setting under one preset, with a process of its own."""

import logging
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from ... import device, machine
from ...checkpoints import Gguf, find_gguf, names_gguf, open_model, read_gguf
from ...checkpoints.gguf.find import heads_beside
from ...errors import MTPError
from ...files import fingerprint
from ...presets import Preset
from ..engines import llama_settings as llama
from ..engines.gguf_writer import can_write, gguf_for
from ..engines.llama_build import INSTALL, Build, find_build
from ..engines.llama_settings import DRAFT_MODEL, USUAL_DEPTH
from ..engines.mlx_settings import find_baseline, serving, stock, this_install
from ..engines.server import Engine
from ..results.markdown import impersonal
from ..results.row import AUTO, LLAMA_CPP, MLX_LM, OURS, PLAIN, UNFAIR
from .matrix import Matrix
from .subject import Subject

log = logging.getLogger("mlx_mtp")

# A process takes its weights times the first, its cache, and the second.
OVERHEAD, RUNTIME_BYTES = 1.15, 500_000_000
STOCK_SECONDS = 3  # of mlx-lm's decoding on a CPU in a quick comparison. It could take minutes


@dataclass(eq=False)
class Arm:
    preset: Preset
    server: Engine
    memory: int  # an estimate for its process, in bytes
    columns: dict[str, Any]  # those that all its rows share
    fingerprint: str = ""  # of the files that only this arm reads
    essential: bool = True  # whether even the quickest comparison has it


class Arms:
    """`notes` says what was left out, and what would make the comparison unfair."""

    def __init__(self, matrix: Matrix, subject: Subject) -> None:
        self._matrix, self._subject = matrix, subject
        self._fingerprint: Callable[[tuple[Path, ...]], str] = cache(fingerprint)
        self.install = this_install()
        self._installs = [self.install] * (OURS in matrix.engines)
        self._installs += [find_baseline(matrix.baseline)] if matrix.baseline else []
        self._build = find_build(matrix.llama_server) if LLAMA_CPP in matrix.engines else None
        small = "So small a model says little about a GPU: repeat this with the model you use."
        self.notes = [small] * (subject.nbytes < 1e9)
        if self._build:
            self._note(*self._build.handicaps(device.current()))
            if matrix.quick and self._installs and any(n.endswith(UNFAIR) for n in self.notes):
                self._note("So llama.cpp was not run; --thorough or --runs times it all the same.")
                self._build = None
        elif LLAMA_CPP in matrix.engines:
            self._note(f"llama.cpp was not run, as it is not on PATH; {INSTALL}.")
        if MLX_LM in matrix.engines and device.current() == "cpu":
            self.notes.append("Stock MLX is slow on a CPU: mlx-lm does far better on a GPU.")

    def of(self, preset: Preset, options: dict[str, Any], context: int) -> list[Arm]:
        """In the order in which they get time and memory. `options` are the preset's, checked."""
        arms = [*self._ours(preset, options), *self._llama(preset, context), *self._stock(preset)]
        for arm in arms:
            arm.memory += self._matrix.clients * self._subject.cache_bytes(context) + RUNTIME_BYTES
        return sorted(arms, key=lambda arm: not arm.essential)

    def _ours(self, preset: Preset, options: dict[str, Any]) -> Iterator[Arm]:
        matrix, subject = self._matrix, self._subject
        for depth, install in product(reversed(matrix.depths), self._installs):
            flags = subject.loading | {"head": matrix.head, "depth": depth} | options
            # Unless it is told "none", it takes a downloaded block drafter, which llama.cpp lacks.
            flags |= {"draft_model": (depth and subject.drafters(preset).name) or "none"}
            flags |= {"parallel": matrix.clients} | ({} if depth else {"drafter": None})
            server, setting = serving(install, flags, matrix.threads), f"depth {depth}"
            columns = _columns(server, AUTO if depth == AUTO else setting, install.version, subject)
            yield Arm(preset, server, self._loaded(preset, depth), columns, install.fingerprint)

    def _stock(self, preset: Preset) -> Iterator[Arm]:
        """mlx-lm can draft with a model, for one request, and where no layer is recurrent."""
        matrix, subject = self._matrix, self._subject
        able = matrix.clients == 1 and not subject.is_recurrent and any(matrix.depths)
        draft = able and llama.allows(preset, DRAFT_MODEL) and subject.drafters(preset).model
        depths = [USUAL_DEPTH if depth == AUTO else depth for depth in matrix.depths if draft]
        seconds = STOCK_SECONDS if matrix.quick and device.current() == "cpu" else None
        version = f"{MLX_LM} {machine.version(MLX_LM)} on MLX {machine.version('mlx')}"
        for depth in dict.fromkeys([0, *depths] if MLX_LM in matrix.engines else []):
            loading = subject.loading | ({"draft_model": str(draft)} if depth else {})
            server = stock({"loading": loading, "depth": depth, "seconds": seconds}, matrix.threads)
            setting = f"draft model depth {depth}" if depth else PLAIN
            columns = _columns(server, setting, version, subject)
            yield Arm(preset, server, self._loaded(preset, depth), columns, essential=not depth)

    def _loaded(self, preset: Preset, depth: int | str) -> int:
        drafters = self._subject.drafters(preset).size if depth else 0
        return int(OVERHEAD * (self._subject.nbytes + drafters))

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
        if keys := llama.withheld(preset):
            self._note(f"llama.cpp ran without the preset's {', '.join(keys)}.")
        common = llama.common_flags(preset, context, matrix.threads, matrix.clients)
        drafters = llama.drafters_of(gguf, draft, preset)
        found = llama.settings(build, drafters, preset, matrix.depths)
        drafting = [setting for setting in found if not setting.startswith(PLAIN)]
        usual = [setting for setting in drafting if setting.endswith(f"depth {USUAL_DEPTH}")]
        for setting, flags in found.items():
            used = [gguf, draft] if draft and str(draft.path) in flags else [gguf]
            memory = int(OVERHEAD * sum(file.nbytes for file in used))
            files = self._fingerprint((*build.files, *(p for file in used for p in file.parts)))
            server = llama.llama_server(build, gguf, common + flags)
            columns = _columns(server, setting, str(build), gguf)
            essential = setting in [PLAIN, *(usual or drafting)[:1]]
            yield Arm(preset, server, memory, columns, files, essential)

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
        elif ours.model or ours.drafter:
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

    def _note(self, *notes: str) -> None:
        """Said at once too, so that the user need not wait for the table to act on it."""
        for note in map(impersonal, notes):
            if note not in self.notes:
                log.warning("%s", note)
                self.notes.append(note)


def _columns(server: Engine, setting: str, version: str, model: Subject | Gguf) -> dict[str, Any]:
    what = {"engine": server.name, "setting": setting, "version": version}
    weights = {"weights": model.file_type, "weights_mb": round(model.nbytes / 1e6, 2)}
    return what | weights | {"command": impersonal(shlex.join(server.command))}
