"""Writes a generation as text, as JSON, and as a trace."""

import json
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

import click

from ..engine import Response, Stats
from ..errors import MTPError
from ..files import atomic_path


def print_text(responses: Iterable[Response], show_drafts: bool) -> Response:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for response in responses:
        drafted = show_drafts and response.from_draft and response.text
        sys.stdout.write(click.style(response.text, fg="green") if drafted else response.text)
        sys.stdout.flush()
    print(flush=True)
    return response


def print_json(responses: Iterable[Response]) -> Response:
    segments, tokens = [], []
    for last in responses:
        segments.append(last.text)
        tokens.append(last.token)
    own = ("finish_reason", "prompt_tokens", "prompt_tps", "generation_tps", "peak_memory")
    drafting = ("backend", "cycles", "drafted", "accepted", "mtp_off")
    result = {"text": "".join(segments), "tokens": tokens}
    result |= {name: getattr(last, name) for name in own}
    result |= {name: getattr(last.stats, name) for name in drafting}
    print(json.dumps(result), flush=True)
    return last


@contextmanager
def traced(
    responses: Generator[Response, None, None], path: Path | None
) -> Iterator[Iterator[Response]]:
    """Pass the responses on, then write their cycles to `path`: after Ctrl-C too."""
    if path is not None and not path.parent.is_dir():
        raise MTPError(f"{path.parent} is not a folder; create it, or give --trace another path")
    stats: Stats | None = None

    def watched() -> Iterator[Response]:
        nonlocal stats
        for response in responses:
            stats = response.stats
            yield response

    try:
        with closing(responses):
            yield watched()
    finally:
        if path is not None and stats is not None:
            _write_trace(stats, path)


def _write_trace(stats: Stats, path: Path) -> None:
    text = "".join(json.dumps(asdict(c) | {"ms": round(c.ms, 3)}) + "\n" for c in stats.trace)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_text(text)
            return
        with atomic_path(path.resolve()) as partial:
            partial.write_text(text)
    except OSError as error:
        raise MTPError(
            f"cannot write {path} ({error.strerror}); make room, or give --trace another path"
        ) from None
