"""`mlx_mtp chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import MTPError, require_mlx
from ..presets import choose_preset
from .llama_flags import LlamaCommand
from .session import Session, session_options

if TYPE_CHECKING:
    from ..chat import Chat

HELP = (
    "/reset starts afresh, /undo takes back a turn, /quit leaves. "
    "Alt-Enter starts a new line, and Ctrl-C stops a reply."
)
PROMPT = "> "
_COMMAND = re.compile(r"/[\w?-]*( .*)?")  # a line that starts with a path is none
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


@click.command(cls=LlamaCommand)
@click.option("--system-prompt", help="A system message for the chat template.")
@click.option("--verbose", type=bool, default=True, help="False prints no statistics.")
@session_options
def chat(
    system_prompt: str | None,
    verbose: bool,
    models_preset: Path | None,
    preset: str | None,
    llama_flags: list[tuple[str, str]],
    **flags: Any,
) -> None:
    """Chat in the terminal. Replies go to standard output, and all else to standard error."""
    require_mlx()
    from ..chat import Chat
    from ..machine import wired

    session = Session(flags)
    chosen = session.with_flags(choose_preset(models_preset, preset, llama_flags))
    engine, (chosen,) = session.open(flags["model"], [chosen], session.memory_limit)
    # Or each reply would end by unwiring the weights.
    click.get_current_context().with_resource(wired())
    conversation = Chat(engine, chosen, system_prompt)
    commands = {"/reset": conversation.reset, "/undo": conversation.undo, "/help": _help}
    for text in _messages():
        command = text.strip().lower()
        if command in ("/quit", "/exit"):
            break
        if command in commands:
            commands[command]()
        elif _COMMAND.fullmatch(text.rstrip()):
            cure = "use /reset, /undo, /help or /quit, or start with a space to send it"
            _refuse(MTPError(f"{text[:40].rstrip()!r} is not a command; {cure}"))
        elif command:
            _answer(conversation, text, verbose)


def _at_terminal() -> bool:
    return sys.stdin.isatty()


def _help() -> None:
    click.echo(HELP, err=True)


def _refuse(error: MTPError | KeyboardInterrupt) -> None:
    if not _at_terminal():  # later lines were written for a conversation that had this turn
        raise error
    click.echo(f"error: {error}" if isinstance(error, MTPError) else "", err=True)


def _messages() -> Iterator[str]:
    """A line or a paste each, unless it ends in a backslash."""
    lines = []
    for line in _typed() if _at_terminal() else _piped():
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []
    yield "\n".join(lines)


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    editor = PromptSession[str](PROMPT, key_bindings=keys, output=create_output(sys.stderr))
    _help()
    with suppress(EOFError):
        while True:
            try:
                yield editor.prompt()
            except KeyboardInterrupt:  # one that came late for a reply must not lose the chat
                _help()


def _piped() -> Iterator[str]:
    stdin = sys.stdin.fileno()
    with open(stdin, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines:
        yield from (line.removesuffix("\n") for line in lines)


def _answer(conversation: "Chat", text: str, verbose: bool) -> None:
    from ..chat import Reasoning

    kind = None
    try:
        with closing(conversation.say(text)) as events:
            for event in events:
                if kind not in (None, type(event)):
                    click.echo("\n", err=True)
                kind, aside = type(event), isinstance(event, Reasoning)
                click.secho(_CONTROLS.sub("", event.text), nl=False, err=aside, dim=aside or None)
    except (MTPError, KeyboardInterrupt) as error:
        _refuse(error)
        return
    click.echo()
    if verbose:
        click.secho(f"[{conversation.summary()}]", err=True, dim=True)
