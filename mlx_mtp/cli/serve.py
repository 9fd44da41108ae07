"""`mlx_mtp serve`."""

import os
import re
from pathlib import Path
from typing import Any

import click

from ..errors import MTPError, require_extra, require_mlx
from .options import DEFAULT_MODEL, was_typed
from .session import open_session, session_options

_KEY_VARIABLE = "MLX_MTP_API_KEY"


def _origin(text: str) -> str:
    """As browsers send it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]*", origin):
        raise ValueError(f"{text!r} is not an origin, such as http://localhost:3000")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 picks one."
)
@click.option("--alias", help="The model's name for clients, if there are no presets.")
@click.option(
    "--api-key", envvar=_KEY_VARIABLE, show_envvar=True, help="Needed for all but /health."
)
@click.option(
    "--allow-origin",
    type=_origin,
    multiple=True,
    metavar="URL",
    help="Let web pages from here use it. May be repeated.",
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="A DNS name for it. May be repeated."
)
@click.option(
    "--parallel",
    "-np",
    "--decode-concurrency",
    type=click.IntRange(1, 256),
    default=4,
    show_default=True,
    help="Requests that run together.",
)
@click.option(
    "--max-queue", type=click.IntRange(0), default=32, show_default=True, help="Waiting requests."
)
@session_options
def serve(
    host: str,
    port: int,
    alias: str | None,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    parallel: int,
    max_queue: int,
    models_preset: Path | None,
    preset: str | None,
    **flags: Any,
) -> None:
    """Serve OpenAI's chat and completion routes. The flags are defaults for each request."""
    if api_key is not None and not api_key.strip() and was_typed("api_key"):
        raise MTPError("--api-key is empty; give it a secret, or leave it out")
    # click takes an empty variable for an unset one, which would leave the server open.
    if _KEY_VARIABLE in os.environ and not (api_key or "").strip():
        raise MTPError(f"{_KEY_VARIABLE} is empty; give it a secret, or unset it")
    if not host.strip():  # which would mean every address
        raise MTPError("--host is empty; give it an address, such as 127.0.0.1")
    require_mlx()
    require_extra("server", "starlette", "uvicorn", "pydantic", "llguidance")
    from .. import server
    from ..machine import wired
    from ..presets import Preset, choose_preset, read_presets

    if preset is not None:
        presets = [choose_preset(models_preset, preset)]
    elif models_preset:
        presets = list(read_presets(models_preset).values())
    else:
        presets = [Preset(alias or flags["model"] or DEFAULT_MODEL)]
    hosts = [name.lower() for name in (host, *allow_host)]
    access = server.Access(api_key and api_key.strip(), allow_origin, hosts)
    with server.listen(host, port) as listener:
        engine, presets = open_session(flags, presets)
        by_name = {each.name: each for each in presets}
        with wired():  # or each request would end by unwiring the weights
            server.serve(listener, engine, by_name, access, parallel, max_queue)
