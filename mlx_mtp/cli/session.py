"""The flags that `serve` and `chat` share, and the engine that they describe."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..options import OPTIONS
from ..presets import Preset
from ..presets.templates import read_template
from . import options

if TYPE_CHECKING:
    from ..chat import Engine


session_options = options.together(
    options.model_options,
    options.preset_options,
    click.option(
        "--ctx-size",
        "-c",
        type=click.IntRange(0),
        help="Most tokens of a prompt and its reply. [default: the model's]",
    ),
    options.template_arguments("--chat-template-kwargs", "--chat-template-args"),
    click.option(
        "--chat-template",
        "--chat-template-file",
        "chat_template",
        metavar="FILE|NAME",
        help="In place of the model's: a Jinja template, or llama.cpp's name for one.",
    ),
    options.without_effect("--pipeline", "the model runs in one process"),
    options.generation_flags(*OPTIONS, max_tokens=-1),
    options.numeric_options,
    click.option(
        "--cache-ram",
        type=click.IntRange(-1),
        default=8192,
        show_default=True,
        metavar="MIB",
        help="The prefix cache's budget; 0 turns it off, and -1 is no limit.",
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


class Session:
    """What the flags say about every model. Make it while the command runs."""

    def __init__(self, flags: dict[str, Any]) -> None:
        from ..cache import PrefixCache
        from ..loading.memory import default_memory_limit
        from .model import LOADING_FLAGS

        self._flags = flags = dict(flags)
        self.loading = {key: flags.pop(key) for key in LOADING_FLAGS}
        self.memory_limit = (flags.pop("memory_limit") or 0) << 20 or default_memory_limit()
        self.cache_bytes = self.memory_limit if (size := flags.pop("cache_ram")) < 0 else size << 20
        self._disk = {
            "path": flags.pop("cache_dir"),
            "max_disk_bytes": flags.pop("cache_disk") << 20,
        }
        PrefixCache(**self._disk)  # which refuses a folder that cannot be used
        self._context_size, template = flags.pop("ctx_size"), flags.pop("chat_template")
        self._template = template and read_template(template)
        self._template_kwargs = flags.pop("chat_template_config") or {}

    def with_flags(self, preset: Preset) -> Preset:
        """The preset under the flags."""
        given = options.over_preset(self._flags, preset.options)
        given = {key: value for key, value in given.items() if value is not None}
        template = {"chat_template": self._template} if self._template else {}
        size = self._context_size
        return replace(
            preset,
            options=given,
            template_kwargs=preset.template_kwargs | self._template_kwargs | template,
            context_size=preset.context_size if size is None else size or None,
        )

    def open(
        self, model: str | None, presets: Sequence[Preset], memory_limit: int
    ) -> tuple["Engine", list[Preset]]:
        """Loads the model. The `presets` come back with the checkpoint's defaults below them."""
        from ..chat import Engine
        from ..engine.options import effective_keywords
        from ..models import Target
        from .model import load_model

        loading, keywords = self.loading | {"model": model}, [each.options for each in presets]
        loaded, tokenizer = load_model(loading, presets, keywords, memory_limit=self.memory_limit)
        target = Target(loaded)
        presets = [replace(p, options=effective_keywords(target, p.options)) for p in presets]
        engine = Engine(loaded, tokenizer, self.cache_bytes, memory_limit, **self._disk)
        presets = [_for_loaded(preset, Path(tokenizer.name_or_path)) for preset in presets]
        for preset in presets:
            engine.try_out(preset)
        return engine, presets


def _for_loaded(preset: Preset, folder: Path) -> Preset:
    from ..presets import published

    if found := published.published_options(folder, preset.options):
        flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in found.items())
        click.echo(f"Sampling defaults of {preset.name}, from {published.FILE}: {flags}", err=True)
    # The template itself has gone to the tokenizer.
    variables = {k: v for k, v in preset.template_kwargs.items() if k != "chat_template"}
    return replace(preset, options=found | preset.options, template_kwargs=variables)
