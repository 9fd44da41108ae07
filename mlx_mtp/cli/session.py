"""The flags that `serve` and `chat` share, and the engine that they describe."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..files import read_small_text
from . import options

if TYPE_CHECKING:
    from ..chat import Engine
    from ..presets import Preset


def _template(given: str) -> str:
    """mlx-lm takes the template itself, and llama.cpp a file."""
    return given if "{{" in given or "{%" in given else read_small_text(Path(given))


session_options = options.together(
    options.model_options,
    options.preset_options,
    click.option(
        "--max-tokens",
        "-m",
        type=options.token_limit,
        metavar="N",
        default=-1,
        show_default="no limit",
        help="Per reply.",
    ),
    click.option(
        "--ctx-size",
        "-c",
        type=click.IntRange(0),
        help="Most tokens of a prompt and its reply. [default: the model's]",
    ),
    click.option(
        "--chat-template-config",
        "--chat-template-kwargs",
        "--chat-template-args",
        "chat_template_config",
        type=options.json_object,
        metavar="JSON",
        help="Template arguments.",
    ),
    click.option(
        "--chat-template",
        "--chat-template-file",
        "chat_template",
        type=_template,
        metavar="FILE",
        help="A Jinja template to use in place of the model's.",
    ),
    options.without_effect("--pipeline", "the model runs in one process"),
    options.depth_option,
    options.engine_options,
    options.sampling_options,
    options.cache_options,
    click.option(
        "--cache-ram",
        type=click.IntRange(0),
        default=8192,
        show_default=True,
        metavar="MIB",
        help="The prefix cache's budget; 0 turns it off.",
    ),
    click.option(
        "--cache-dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="Keep the prefix cache in this folder too, so that it survives a restart.",
    ),
    click.option(
        "--cache-disk",
        type=click.IntRange(1),
        default=32768,
        show_default=True,
        metavar="MIB",
        help="The most that --cache-dir may hold.",
    ),
    click.option(
        "--memory-limit",
        type=click.IntRange(1),
        metavar="MIB",
        help="For the weights and all caches. [default: 90% of the device's]",
    ),
)


def open_session(
    flags: dict[str, Any], presets: Sequence["Preset"]
) -> tuple["Engine", list["Preset"]]:
    """The loaded engine, and the `presets` with the flags above them and the checkpoint below."""
    from ..cache import PrefixCache
    from ..chat import Engine
    from ..engine import Options
    from ..engine.options import effective_keywords
    from ..models import Target
    from .model import LOADING_FLAGS, load_model

    loading = {key: flags.pop(key) for key in LOADING_FLAGS}
    cache_ram, limit = flags.pop("cache_ram"), (flags.pop("memory_limit") or 0) << 20 or None
    disk = {"path": flags.pop("cache_dir"), "max_disk_bytes": flags.pop("cache_disk") << 20}
    PrefixCache(**disk)  # which refuses a folder that cannot be used
    size, template_kwargs = flags.pop("ctx_size"), flags.pop("chat_template_config") or {}
    if template := flags.pop("chat_template"):
        own = {"chat_template": template}
        presets = [replace(p, template_kwargs=p.template_kwargs | own) for p in presets]
    merged = []
    for preset in presets:
        given = options.over_preset(flags, preset.options)
        given = {key: value for key, value in given.items() if value is not None}
        Options.split(given)  # refuse before a long load
        # The template itself goes to the tokenizer, as the model loads.
        variables = {k: v for k, v in preset.template_kwargs.items() if k != "chat_template"}
        merged.append(
            replace(
                preset,
                options=given,
                template_kwargs=variables | template_kwargs,
                context_size=preset.context_size if size is None else size or None,
            )
        )
    model, tokenizer = load_model(
        loading, presets, [each.options for each in merged], memory_limit=limit
    )
    merged = [replace(p, options=effective_keywords(Target(model), p.options)) for p in merged]
    merged = [_with_published(preset, Path(tokenizer.name_or_path)) for preset in merged]
    engine = Engine(model, tokenizer, cache_ram << 20, limit, **disk)
    for preset in merged:
        engine.try_out(preset)
    return engine, merged


def _with_published(preset: "Preset", folder: Path) -> "Preset":
    from ..presets import published

    if found := published.published_options(folder, preset.options):
        flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in found.items())
        click.echo(f"Sampling defaults of {preset.name}, from {published.FILE}: {flags}", err=True)
    return replace(preset, options=found | preset.options)
