"""Runs cells in an interleaved order, and turns each outcome or failure into a row."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime

from tqdm.auto import tqdm

from ...errors import MTPError
from ...progress import progress_file
from ..engines.base import Engine, Job, Outcome
from ..engines.mlx_engine import MlxEngine
from ..results.report import impersonal
from ..results.row import MLX_LM, OURS, Row
from .arms import Arm
from .plan import Cell
from .pool import Pool, memory_budget, shifts

log = logging.getLogger("mlx_mtp")

FIRST_TOKENS = 8
_BAR = "{percentage:3.0f}% {n}/{total} runs, {elapsed} gone, {remaining} left{postfix}"


def run_cells(
    cells: list[Cell],
    record: Callable[[Row], None],
    progress: bool,
    needless: Callable[[Cell], bool] = lambda cell: False,
) -> None:
    bar = tqdm(
        total=len(cells),
        bar_format=_BAR,
        smoothing=0,
        leave=False,
        disable=not progress,
        file=progress_file(),
    )
    curves = dict[str, list[tuple[int, float]]]()  # by preset, which sets the KV cache's type
    with bar, closing(Pool()) as pool:
        for shift, planned in _turns(cells):
            due = [cell for cell in planned if not needless(cell)]
            bar.total = (bar.total or 0) - len(planned) + len(due)
            pool.keep_only(shift)
            # All are loaded first, so that no load comes between the two runs of a pair.
            for cell in {cell.arm: cell for cell in due}.values():
                bar.set_postfix_str(f"loading {cell.row.label}")
                with suppress(MTPError):  # each of its cells will record it
                    engine = pool.engine(cell.arm, cell.warm_up)
                    ours = cell.arm.engine == OURS and cell.row.preset not in curves
                    if ours and isinstance(engine, MlxEngine):
                        curves[cell.row.preset] = _curve(pool, cell, engine)
            for cell in due:
                bar.set_postfix_str(f"{cell.row.label} on {cell.row.prompt}")
                row = _measured(pool, cell)
                curve = curves.get(row.preset, []) if row.engine == OURS else []
                record(replace(row, verify_ms=curve))
                bar.update()


def _curve(pool: Pool, cell: Cell, engine: MlxEngine) -> list[tuple[int, float]]:
    """It is only a plot, so its failure, which ends the process, must not spoil a run."""
    try:
        return engine.verify_ms(cell.job.options)
    except MTPError as error:
        log.warning("The cost of a verify pass was not measured: %s", error)
        pool.stop(cell.arm)
        return []


def _turns(cells: list[Cell]) -> Iterator[tuple[list[Arm], list[Cell]]]:
    """Run by run, each shift's cells: a prompt on every arm in random order, then the next."""
    draw = random.Random(0)
    prompts = list(dict.fromkeys(cell.row.prompt for cell in cells))
    packed = shifts(list(dict.fromkeys(cell.arm for cell in cells)), memory_budget())

    def place(cell: Cell) -> tuple[int, bool, float]:
        # mlx-lm goes last: on a CPU it takes so long that it would part the others.
        return prompts.index(cell.row.prompt), cell.arm.engine == MLX_LM, draw.random()

    for run in sorted({cell.row.run for cell in cells}):
        for shift in packed:
            yield (
                shift,
                sorted((c for c in cells if c.row.run == run and c.arm in shift), key=place),
            )
        packed.reverse()  # so that a machine that warms up slows no engine more than another


def _measured(pool: Pool, cell: Cell) -> Row:
    row = replace(cell.row, time=datetime.now(UTC).strftime("UTC %Y-%m-%d %H:%M:%S.%f"))
    job = cell.job
    try:
        if cell.arm.preset.tokens_left(max(map(len, job.prompts)), job.max_tokens) < job.max_tokens:
            raise MTPError("the prompt and the reply do not fit the preset's ctx-size; raise it")
    except MTPError as error:
        return replace(row, error=str(error))
    try:
        engine = pool.engine(cell.arm, cell.warm_up)
        with engine.child.watching_memory() as peak:
            outcome = engine.run(job)
            resident = peak()
    except MTPError as error:
        pool.stop(cell.arm)  # its next cell gets a fresh process
        return replace(row, error=impersonal(str(error)))
    if fault := _length_fault(job, outcome.replies):
        return replace(row, error=fault)
    return _filled(row, engine, outcome, resident)


def _length_fault(job: Job, replies: list[list[int]]) -> str | None:
    """A model that writes on past its end token repeats itself, which flatters drafts."""
    if any(token in job.ends for reply in replies for token in reply[:-1]):
        return "it wrote on past an end token; use a GGUF that has the model's end tokens"
    if max(map(len, replies)) < 2:
        return "the reply ended at once, which leaves no decoding to time; use another prompt"
    return None


def _filled(row: Row, engine: Engine, outcome: Outcome, resident: int) -> Row:
    def rate(tokens: int, seconds: float) -> float:
        return max(round(tokens / max(seconds, 1e-6), 2), 0.01)

    tokens = sum(map(len, outcome.replies))
    if len(outcome.replies) == 1:
        speed = rate(tokens - 1, outcome.rest_seconds)
    else:  # one request is prefilled while another decodes, so only the total is well defined
        speed = rate(tokens, outcome.first_seconds + outcome.rest_seconds)
    return replace(
        row,
        tokens=tokens,
        decode_tps=speed,
        prefill_tps=rate(row.prompt_tokens, outcome.first_seconds),
        first_token_ms=round(1000 * outcome.first_seconds, 2),
        drafted=outcome.drafted,
        accepted=outcome.accepted,
        acceptance=outcome.acceptance,
        # A GPU's buffers need not count as resident.
        peak_mb=round(max(resident, outcome.mlx_peak_bytes) / 1e6, 2),
        mlx_peak_mb=round(outcome.mlx_peak_bytes / 1e6, 2),
        weights_mb=round(engine.weight_bytes / 1e6, 2),
        first_tokens=outcome.replies[0][:FIRST_TOKENS],
        command=impersonal(engine.child.command),
        notes=[*row.notes, *map(impersonal, engine.notes)],
    )
