"""Makes one run on a loaded server, and fills its row."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from time import monotonic, process_time

import psutil

from ... import device
from ...errors import MTPError
from ..engines.llama_settings import KINDS
from ..engines.server import Json, Server
from ..results.markdown import impersonal
from ..results.row import BUSY, DEPTH_0, Row
from .plan import Cell

FIRST_TOKENS = 8
SAMPLE_SECONDS = 0.1
# The machine was busy if other programs took this share of its cores, and over so many seconds.
BUSY_SHARE, BUSY_SECONDS = 0.15, 0.1


@dataclass
class Usage:
    seconds: float = 0.0
    resident_bytes: int = 0  # at the most
    busy: bool = False


def measure(server: Server, cell: Cell) -> Row:
    with _watching(server.child.process.pid) as usage:
        answers = server.run(cell.job)
    # One mapping for each client, in llama.cpp's names. Other keys come only from some engines.
    replies = [answer | answer["timings"] for answer in answers]
    _check(cell, replies)
    first, tokens = replies[0], sum(reply["predicted_n"] for reply in replies)
    prefill_ms = max(reply["prompt_ms"] for reply in replies)
    if len(replies) == 1:
        # Not the server's own rate, which may count the first token but not its time.
        speed = _rate(tokens - 1, first["predicted_ms"])
    else:  # one request is prefilled while another decodes, so only the total is well defined
        speed = _rate(tokens, 1000 * usage.seconds)
    mlx_bytes = max(reply.get("peak_bytes", 0) for reply in replies)
    on_gpu = 0 if device.current() == "cpu" else mlx_bytes  # which need not count as resident
    return replace(
        cell.row,
        tokens=tokens,
        decode_tps=speed,
        prefill_tps=_rate(cell.row.prompt_tokens, prefill_ms),
        first_token_ms=round(prefill_ms, 2),
        drafted=sum(reply.get("draft_n", 0) for reply in replies),
        accepted=sum(reply.get("draft_n_accepted", 0) for reply in replies),
        acceptance=[(right, made) for right, made in first.get("draft_by_position", ())],
        verify_ms=[(depth + 1, round(ms, 2)) for depth, ms in first.get("cycle_ms", ())],
        peak_mb=round(max(usage.resident_bytes, on_gpu) / 1e6, 2),
        mlx_peak_mb=round(mlx_bytes / 1e6, 2),
        first_tokens=first.get("tokens", [])[:FIRST_TOKENS],
        notes=cell.row.notes + _notes(cell.row, first) + [BUSY] * usage.busy,
    )


def _check(cell: Cell, replies: list[Json]) -> None:
    job, longest = cell.job, max(reply["predicted_n"] for reply in replies)
    if [reply["prompt_n"] for reply in replies] != list(map(len, job.prompts)):
        raise MTPError("it did not read exactly the prompt's tokens afresh; update it")
    # A model that writes on past its end token repeats itself, which flatters drafts.
    if any(token in job.ends for reply in replies for token in reply.get("tokens", [])[:-1]):
        raise MTPError("it wrote on past an end token; use a GGUF that has the model's end tokens")
    if longest < 2:
        raise MTPError("the reply ended at once, so no decoding was timed; use another prompt")
    must_draft = any(kind in cell.arm.server.command for kind in KINDS)
    if must_draft and longest > 3 and not any(reply.get("draft_n") for reply in replies):
        raise MTPError("llama-server made no drafts; update it, or check its drafter's GGUF")


def _notes(row: Row, reply: Json) -> list[str]:
    notes = []
    if reply.get("mtp_off") and row.setting != DEPTH_0 and not row.option("draft_model"):
        notes.append(f"{row.engine} drafted without a head: {impersonal(reply['mtp_off'])}.")
    if reply.get("backend") == "stock":
        notes.append(f"{row.engine} ran without its kernels; 'mlx_mtp doctor' says why.")
    return notes


def _rate(tokens: int, ms: float) -> float:
    return max(round(1000 * tokens / max(ms, 1e-3), 2), 0.01)


@contextmanager
def _watching(pid: int) -> Iterator[Usage]:
    """What the process and the rest of the machine use during the block, known at its end."""
    usage, done = Usage(), threading.Event()

    def sample() -> None:
        with suppress(psutil.Error):
            resident = psutil.Process(pid).memory_info().rss
            usage.resident_bytes = max(usage.resident_bytes, resident)

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            sample()

    threading.Thread(target=watch, daemon=True).start()
    others, began = _others_seconds(pid), monotonic()
    try:
        yield usage
    finally:
        done.set()
    usage.seconds = monotonic() - began
    sample()
    allowed = BUSY_SHARE * usage.seconds * (psutil.cpu_count() or 1) + BUSY_SECONDS
    usage.busy = _others_seconds(pid) - others > allowed


def _others_seconds(pid: int) -> float:
    """The processor time so far of all but that process and this one, a virtual host's included."""
    times = psutil.cpu_times()
    total = times.user + times.nice + times.system + getattr(times, "steal", 0)
    with suppress(psutil.Error):
        total -= sum(psutil.Process(pid).cpu_times()[:2])
    return total - process_time()
