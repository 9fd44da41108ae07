"""`compare` and `bench`, which the commands of those names call."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import mlx.nn as nn

from ...defaults import DEFAULT_MODEL
from ...device import use_device
from ...errors import MTPError
from ...loading.origin import origin_of
from ...options import COMPARED
from ...presets import Preset, choose_preset
from ...sampling import SAMPLER_KEYWORDS
from ..results.csv_file import appending, read_rows
from ..results.groups import grouped
from ..results.markdown import joined, table
from ..results.report import Results
from ..results.row import ENGINES, Row
from .budget import Budget
from .matrix import Matrix, chosen_prompts, default_model, listed
from .plan import Cell, plan
from .runner import run_cells

log = logging.getLogger("mlx_mtp")

CSV_NAME = "results.csv"
RUNS = 3
PROMPTS = ("code-1", "factual-1", "prose-1")


def compare(
    model: str | Path | nn.Module | None = None,
    *,
    gguf: str | Path | None = None,
    gguf_draft: str | Path | None = None,
    engines: str | Sequence[str] = ENGINES,
    depths: str | Sequence[int | str] | None = None,
    prompts: str | Sequence[str | Mapping[str, str]] | Mapping[str, str] | None = None,
    runs: int | None = None,
    thorough: bool = False,
    restart: bool = False,
    tokens: int = 64,
    prompt_tokens: int = 0,
    threads: int | None = None,
    clients: int = 1,
    models_preset: str | Path | None = None,
    preset: str | None = None,
    against_greedy: bool = False,
    llama_server: str | Path | None = None,
    baseline: str | Path | None = None,
    head: str | Path | None = None,
    draft_model: str | Path | None = None,
    adapter_path: str | Path | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    out: str | Path | None = None,
    progress: bool = True,
    command: str = "",
    **options: Any,
) -> Results:
    """Time mlx-lm, mlx_mtp and llama.cpp on the same token ids, and return a row for each run.

    The arguments are the flags of `mlx_mtp compare`. `model` may also be one from `mlx_mtp.load`,
    whose files each engine then loads. `options` are `drafter`, `tree` and the sampling keywords
    of `stream_generate`. Files are written only if `out` names a folder, and their report opens
    with `command`. After Ctrl-C it returns the finished runs, with `interrupted` set.
    """
    if unknown := options.keys() - COMPARED:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    use_device(device)
    chosen = choose_preset(models_preset, preset)
    given = {name: value for name, value in options.items() if value is not None}
    chosen = replace(chosen, options=chosen.options | given)
    source: dict[str, Any] = {"model": default_model(_text(gguf), [chosen], DEFAULT_MODEL)}
    if model is not None:
        source = {"model": model} if isinstance(model, str | Path) else dict(origin_of(model))
    named = {"head": head, "draft_model": draft_model, "adapter_path": adapter_path}
    source |= {key: str(value) for key, value in named.items() if value}
    source["trust_remote_code"] = bool(trust_remote_code or source.get("trust_remote_code"))
    matrix = Matrix(
        str(source.pop("model")),
        chosen_prompts(PROMPTS if prompts is None else prompts),
        [_greedy(chosen), chosen] if against_greedy else [chosen],
        listed("engines", engines),
        listed("depths", (0, chosen.options.get("depth", 0), "auto") if depths is None else depths),
        RUNS if runs is None else runs,
        tokens,
        threads,
        clients=clients,
        llama_server=llama_server,
        gguf=_text(gguf),
        gguf_draft=_text(gguf_draft),
        baseline=baseline,
        prompt_tokens=prompt_tokens,
        restart=restart or thorough,
        quick=runs is None and not thorough and not restart,
        **source,
    )
    cells = plan(matrix, occasion=uuid4().hex)
    budget = Budget(cells, not thorough, matrix.quick, every_prompt=prompts is not None)
    with appending(Path(out, CSV_NAME)) if out else nullcontext(lambda row: None) as append:
        interrupted = run_cells(cells, append, progress, budget)
    return _finished(cells, budget.rows, out, command, interrupted, budget.notes())


def bench(matrix: Matrix, out: Path, command: str) -> Results:
    """Measure the cells that `out` does not yet hold, and those that failed before."""
    cells, path = plan(matrix), out / CSV_NAME
    with appending(path) as append:
        due = _due(cells, path)
        if len(due) < len(cells):
            log.info("Resuming: %d of %d runs are in %s", len(cells) - len(due), len(cells), path)
        interrupted = bool(due) and run_cells(due, append, True, Budget(due))
    return _finished(cells, read_rows(path), out, command, interrupted)


def planned_runs(matrix: Matrix, out: Path) -> str:
    """What `bench` would measure, as a Markdown table."""
    cells = plan(matrix)
    due = _due(cells, out / CSV_NAME)
    arms = grouped((cell.row for cell in due), lambda row: (row.preset, row.label))
    rows = [
        [*names, str(len(own)), ", ".join(dict.fromkeys(row.prompt for row in own))]
        for names, own in arms.items()
    ]
    runs = table(["preset", "engine", "runs", "prompts"], rows) if rows else ""
    return joined([runs, f"{len(due)} of {len(cells)} runs are still to be made."])


def _due(cells: list[Cell], path: Path) -> list[Cell]:
    done = {row.cell for row in read_rows(path) if not row.error} if path.exists() else set()
    return [cell for cell in cells if cell.row.cell not in done]


def _text(path: str | Path | None) -> str | None:
    return str(path) if path else None


def _greedy(preset: Preset) -> Preset:
    if not preset.options.get("temp"):
        raise MTPError("the comparison is greedy already; give --temp with --against-greedy")
    options = {
        name: value for name, value in preset.options.items() if name not in SAMPLER_KEYWORDS
    }
    return replace(preset, name=f"{preset.name}, greedy", options=options)


def _finished(
    cells: list[Cell],
    rows: list[Row],
    out: str | Path | None,
    command: str,
    interrupted: bool,
    notes: Sequence[str] = (),
) -> Results:
    """The plan's rows in the plan's order. The file may hold those of other plans too."""
    found = {row.cell: row for row in rows}
    results = Results(found[cell.row.cell] for cell in cells if cell.row.cell in found)
    if all(row.error for row in results):
        raise (
            KeyboardInterrupt if interrupted else MTPError(f"every run failed: {results[0].error}")
        )
    if interrupted:
        notes = [f"Interrupted: these are {len(results)} of {len(cells)} runs."]
    results.command, results.interrupted, results.notes = command, interrupted, tuple(notes)
    if out:
        results.save(out)
    return results
