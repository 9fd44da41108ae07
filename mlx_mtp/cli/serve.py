"""`mlx_mtp serve`."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..errors import MTPError, require_extra, require_mlx
from ..presets import choose_preset, preset_of_flags, read_presets
from .llama_flags import LlamaCommand
from .options import DEFAULT_MODEL, default_template_option, was_typed, without_effect
from .session import Session, session_options

_KEY_VARIABLE = "MLX_MTP_API_KEY"


def _origin(text: str) -> str:
    """As browsers send it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]*", origin):
        raise ValueError(f"{text!r} is not an origin, such as http://localhost:3000")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _origins(text: str) -> list[str]:
    return [*map(_origin, text.split(","))]


def _mebibytes(text: str) -> int:
    """From mlx-lm's spelling of a number of bytes."""
    if not (size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([MG])B?)?", text.strip().upper())):
        raise ValueError(f"{text!r} is not a size, such as 500MB or 4GB")
    return int(float(size[1]) * {None: 1, "M": 1e6, "G": 1e9}[size[2]]) >> 20


@click.command(cls=LlamaCommand)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 picks one."
)
@click.option("--alias", help="The model's names for clients, if there are no presets.")
@click.option(
    "--models-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Serve every model in this folder. Each loads on first use.",
)
@click.option(
    "--models-max",
    type=click.IntRange(0),
    default=4,
    show_default=True,
    help="Models in memory at once; 0 leaves it to --memory-limit.",
)
@click.option("--api-key", envvar=_KEY_VARIABLE, show_envvar=True, help="Needed to use the server.")
@click.option(
    "--allow-origin",
    "--allowed-origins",
    "allow_origin",
    type=_origins,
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
    "--max-queue", type=click.IntRange(0), help="Waiting requests. [default: what memory holds]"
)
@click.option(
    "--reasoning-budget",
    type=click.IntRange(-1),
    default=-1,
    show_default="no limit",
    help="Most tokens of a reply's reasoning.",
)
@click.option(
    "--prompt-cache-bytes", type=_mebibytes, metavar="SIZE", help="--cache-ram, such as 4GB."
)
@click.option(
    "--prompt-cache-size",
    type=click.IntRange(0, 1024),
    help="Texts in the prefix cache. [default: 64]",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    default="info",
    help="'warning' logs only refusals and errors.",
)
@without_effect("--prompt-concurrency", "prompts share --parallel", is_flag=False)
@default_template_option
@session_options
def serve(
    host: str,
    port: int,
    alias: str | None,
    models_dir: Path | None,
    models_max: int,
    api_key: str | None,
    allow_origin: tuple[list[str], ...],
    allow_host: tuple[str, ...],
    parallel: int,
    max_queue: int | None,
    reasoning_budget: int,
    prompt_cache_bytes: int | None,
    prompt_cache_size: int | None,
    log_level: str,
    models_preset: Path | None,
    preset: str | None,
    llama_flags: list[tuple[str, str]],
    **flags: Any,
) -> None:
    """Serve OpenAI's and Anthropic's protocols. The flags are defaults for each request.

    llama-server's common flags work too, such as -m FILE.gguf, -ctk, --spec-type and -ngl.
    """
    if api_key is not None and not api_key.strip() and was_typed("api_key"):
        raise MTPError("--api-key is empty; give it a secret, or leave it out")
    # click takes an empty variable for an unset one, which would leave the server open.
    if _KEY_VARIABLE in os.environ and not (api_key or "").strip():
        raise MTPError(f"{_KEY_VARIABLE} is empty; give it a secret, or unset it")
    if not host.strip():  # which would mean every address
        raise MTPError("--host is empty; give it an address, such as 127.0.0.1")
    if prompt_cache_bytes is not None and was_typed("cache_ram"):
        raise MTPError("--prompt-cache-bytes and --cache-ram name the same thing; give only one")
    if prompt_cache_bytes is not None or prompt_cache_size == 0:
        flags["cache_ram"] = 0 if prompt_cache_size == 0 else prompt_cache_bytes
    logging.getLogger("mlx_mtp").setLevel(log_level.upper())
    require_mlx()
    require_extra("server", "starlette", "uvicorn", "pydantic", "prometheus_client", "pyromark")
    from .. import server
    from ..checkpoints import list_models
    from ..machine import wired
    from .sources import model_sources

    if preset is not None and models_dir:
        raise MTPError("--preset serves one model, and --models-dir several; give only one")
    listed = list_models(models_dir) if models_dir else {}
    if preset is not None:
        presets = [choose_preset(models_preset, preset, llama_flags)]
    elif models_preset:
        presets = list(read_presets(models_preset, (), llama_flags, listed).values())
    else:
        aliases = [name.strip() for name in (alias or "").split(",") if name.strip()]
        own = aliases or [flags["model"] or DEFAULT_MODEL]
        first = preset_of_flags(own[0], llama_flags)
        names = own * (bool(flags["model"]) or not listed) + [*listed]
        presets = [replace(first, name=name) for name in dict.fromkeys(names)]
    hosts = [name.lower() for name in (host, *allow_host)]
    origins = [origin for listed in allow_origin for origin in listed]
    access = server.Access(api_key and api_key.strip(), origins, hosts)
    with server.listen(host, port) as listener:
        session = Session(flags)
        sources = model_sources(session, presets, listed, prompt_cache_size)
        sizes = session.memory_limit, session.cache_bytes
        pool = server.ModelPool(sources, *sizes, models_max, parallel, reasoning_budget)
        with wired():  # or each request would end by unwiring the weights
            server.serve(listener, pool, access, max_queue)
