"""Turns a matrix into cells, each with its job and a blank row."""

import hashlib
import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from ... import device, machine
from ...errors import MTPError
from ...files import fingerprint
from ...presets import Preset
from ...sampling import make_settings
from ...sampling.settings import PROCESSOR_KEYWORDS, SAMPLER_KEYWORDS
from ..doctor import memory_gb
from ..engines.base import Job
from ..results.row import FORMAT, Row
from .arms import Arm, Arms
from .matrix import Matrix, Prompt
from .subject import Subject

log = logging.getLogger("mlx_mtp")

WARM_UP = Prompt("warm-up", "warm-up", "Count from one to ten in Python.", 24)
SPARE_CONTEXT = 64  # for drafts beyond the last token
MOST_THREADS = 16
# A sweep sets these itself, so that every engine has the same limit at each depth.
_SWEPT = ("depth", "max_tokens", "stop")
_SOURCES = (".py", ".cpp", ".h", ".metal", ".cu", ".cuh")


@dataclass(eq=False)
class Cell:
    arm: Arm
    job: Job
    warm_up: Job
    row: Row


def plan(matrix: Matrix, occasion: str = "") -> list[Cell]:
    """Plans of one `occasion` name their cells alike, which lets a sweep resume."""
    subject = Subject(matrix)
    matrix = replace(matrix, threads=matrix.threads or default_threads())
    options = [_options(preset, subject.vocab_size) for preset in matrix.presets]
    arms = Arms(matrix, subject)
    system = f"{machine.system()}, {memory_gb():.0f} GB"
    place = {"chip": machine.chip(), "system": system, "model": subject.name}
    setup = device.current(), matrix.tokens, matrix.threads, _environment(), _own_code()
    drafting = [preset for preset in matrix.presets if any(matrix.depths)]
    drafters = sorted({tuple(subject.drafters(preset).fingerprint) for preset in drafting})
    batch = _name("b", FORMAT, place, subject.fingerprint, drafters, setup, occasion)
    shared: dict[str, Any] = place | {"threads": matrix.threads or 0, "batch": batch}
    cells, clients = [], {"clients": matrix.clients} if matrix.clients > 1 else {}
    for preset, given in zip(matrix.presets, options, strict=True):
        job_of = partial(_job, subject, matrix, preset, {"seed": 0} | given)
        jobs, warm_up = {prompt: job_of(prompt) for prompt in matrix.prompts}, job_of(WARM_UP)
        needed = max(job.context for job in (warm_up, *jobs.values())) + SPARE_CONTEXT
        for arm in arms.of(preset, preset.context_size or needed):
            for run in range(1, matrix.runs + 1):
                for prompt, job in jobs.items():
                    seeded = replace(job, options=given | {"seed": given.get("seed", 0) + run - 1})
                    row = _blank(arm, prompt, seeded, run, shared)
                    row.notes, row.options = arms.notes, _described(given | clients)
                    cells.append(Cell(arm, seeded, warm_up, row))
    if not cells:
        raise MTPError("no engine that was asked for can run; add mlx_mtp to the engines")
    return cells


def _job(
    subject: Subject, matrix: Matrix, preset: Preset, options: dict[str, Any], prompt: Prompt
) -> Job:
    prompts = [subject.ids(text, preset) for text in prompt.texts(matrix.clients)]
    return Job(prompts, min(matrix.tokens, prompt.most_tokens), subject.ends, options)


def _blank(arm: Arm, prompt: Prompt, job: Job, run: int, shared: dict[str, Any]) -> Row:
    row = Row(
        preset=arm.preset.name,
        engine=arm.engine,
        setting=arm.setting,
        task=prompt.task,
        prompt=prompt.name,
        run=run,
        prompt_tokens=sum(map(len, job.prompts)),
        weights=arm.weights,
        version=arm.version,
        **shared,
    )
    row.cell = _name("c", row, job, arm.preset, arm.fingerprint)
    return row


def _options(preset: Preset, vocab_size: int) -> dict[str, Any]:
    options = {name: value for name, value in preset.options.items() if name not in _SWEPT}
    if preset.options.keys() & {"max_tokens", "stop"}:
        log.warning("[%s]: n-predict and reverse-prompt do not apply to a benchmark", preset.name)
    sampling = options.keys() & {*SAMPLER_KEYWORDS, *PROCESSOR_KEYWORDS, "seed"}
    make_settings(vocab_size, **{name: options[name] for name in sampling})  # refuses bad values
    return options


def _described(options: dict[str, Any]) -> str:
    shown = {name: value for name, value in options.items() if (name, value) != ("temp", 0)}
    return " ".join(f"{name}={value}" for name, value in shown.items() if _matters(name, options))


def _matters(name: str, options: dict[str, Any]) -> bool:
    kind = name.removesuffix("_context_size")
    return kind == name or bool(options.get(f"{kind}_penalty"))


def default_threads() -> int | None:
    """On a GPU they only feed the device, and each engine knows best how many it needs."""
    if device.current() != "cpu":
        return None
    given = os.environ.get("MLX_MTP_THREADS", "")
    # Whole cores, as llama.cpp takes by default: two of its threads on one core slow each other.
    cores = min(machine.cores(), psutil.cpu_count(logical=False) or MOST_THREADS, MOST_THREADS)
    return int(given) if given.isdecimal() else cores


def _environment() -> list[tuple[str, str]]:
    tuning = (name for name in os.environ if name.startswith("MLX_") and "KEY" not in name)
    return [(name, os.environ[name]) for name in sorted(tuning)]


def _own_code() -> str:
    """A checkout changes without a new version number."""
    package = Path(__file__).parents[2]
    gpu = [package.parent / "metal", package.parent / "cuda"] if device.current() != "cpu" else []
    files = (file for folder in (package, *gpu) for file in sorted(folder.rglob("*.*")))
    return fingerprint(file for file in files if file.suffix in _SOURCES)


def _name(letter: str, *facts: Any) -> str:
    """It starts with a letter, or a spreadsheet might take it for a number."""
    return letter + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
