"""Turns a matrix into cells, each with its job and a blank row."""

import hashlib
import logging
import os
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import psutil

from ... import device, machine
from ...errors import MTPError
from ...options import GenerationOptions, in_groups
from ...presets import Preset
from ...sampling import make_settings
from ..doctor import memory_gb
from ..engines.server import Job
from ..results.row import FORMAT, MLX_LM, Row
from .arms import Arm, Arms
from .matrix import Matrix, Prompt
from .subject import Subject, short_name

log = logging.getLogger("mlx_mtp")

WARM_UP = Prompt("warm-up", "warm-up", "Count from one to ten in Python.", 24)
SPARE_CONTEXT = 64  # for drafts beyond the last token
MOST_THREADS = 16
# A sweep sets these itself, so that every engine has the same limit at each depth.
_SWEPT = ("depth", *in_groups("reply"))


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
    drafting = [preset for preset in matrix.presets if any(matrix.depths)]
    drafters = sorted({tuple(subject.drafters(preset).fingerprint) for preset in drafting})
    files = subject.fingerprint, drafters, arms.install.fingerprint
    setup = device.current(), matrix.tokens, matrix.threads, _environment()
    batch = _name("b", FORMAT, place, files, setup, occasion)
    shared: dict[str, Any] = place | {"threads": matrix.threads or 0, "batch": batch}

    def job_of(prompt: Prompt, preset: Preset, given: dict[str, Any], length: int) -> Job:
        prompts = [subject.ids(text, preset, length) for text in prompt.texts(matrix.clients)]
        limit = min(matrix.tokens, prompt.most_tokens)
        return Job(prompts, limit, subject.ends, {"seed": 0} | given)

    cells = []
    for preset, given in zip(matrix.presets, options, strict=True):
        jobs = {p: job_of(p, preset, given, matrix.prompt_tokens) for p in matrix.prompts}
        warm_up = job_of(WARM_UP, preset, given, 0)
        needed = max(job.context for job in (warm_up, *jobs.values())) + SPARE_CONTEXT
        shared |= {"preset": preset.name, "options": _described(given, matrix, subject, preset)}
        own = arms.of(preset, given, preset.context_size or needed)
        for arm, run, (prompt, job) in product(own, range(1, matrix.runs + 1), jobs.items()):
            seeded = replace(job, options=given | {"seed": job.options["seed"] + run - 1})
            row = Row(task=prompt.task, prompt=prompt.name, run=run, **shared, **arm.columns)
            row.prompt_tokens = sum(map(len, job.prompts))
            row.cell, row.notes = _name("c", row, seeded, preset, arm.fingerprint), arms.notes
            cells.append(Cell(arm, seeded, _warm_up(row, warm_up), row))
    if not cells:
        raise MTPError("no engine that was asked for can run; add mlx_mtp to the engines")
    return cells


def _warm_up(row: Row, job: Job) -> Job:
    """On a CPU, mlx-lm has nothing to compile, and may take a second for each token."""
    if row.engine == MLX_LM and device.current() == "cpu":
        return replace(job, prompts=[ids[-2:] for ids in job.prompts], max_tokens=2)
    return job


def _options(preset: Preset, vocab_size: int) -> dict[str, Any]:
    options = {name: value for name, value in preset.options.items() if name not in _SWEPT}
    if preset.options.keys() & in_groups("reply"):
        log.warning("[%s]: limits, stops and schemas do not apply to a benchmark", preset.name)
    make_settings(GenerationOptions(**options), vocab_size)  # refuses bad values
    return options


def _described(given: dict[str, Any], matrix: Matrix, subject: Subject, preset: Preset) -> str:
    """The `options` column: the sampling, and what else sets these runs apart."""
    drafters = subject.drafters(preset) if any(matrix.depths) else None
    draft = drafters and (drafters.model or drafters.drafter)
    race = {"draft_model": draft and short_name(draft), "prompt_tokens": matrix.prompt_tokens}
    race |= {"clients": matrix.clients * (matrix.clients > 1), "restart": matrix.restart}
    shown = {name: value for name, value in given.items() if _matters(name, given)}
    shown |= {name: value for name, value in race.items() if value}
    return " ".join(f"{name}={value}" for name, value in shown.items())


def _matters(name: str, options: dict[str, Any]) -> bool:
    """A penalty's window does not without the penalty, and nor does a temperature of 0."""
    needs = name.replace("_context_size", "_penalty")
    return bool(options.get(needs)) or (needs == name and name != "temp")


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


def _name(letter: str, *facts: Any) -> str:
    """It starts with a letter, or a spreadsheet might take it for a number."""
    return letter + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
