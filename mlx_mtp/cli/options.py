"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..defaults import DEFAULT_MODEL, DTYPES
from ..errors import Kind, MTPError, require_mlx
from ..options import OBJECT, OPTIONS, SWITCH

Decorator = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _flag(kind: Kind, *names: str, **settings: Any) -> Decorator:
    def read(context: click.Context, option: click.Parameter, value: Any) -> Any:
        try:
            return None if value in (None, ()) else kind.read(names[0], value)
        except MTPError as error:
            raise click.UsageError(str(error), context) from None

    return click.option(*names, callback=read, **settings)


def generation_flags(*names: str, **defaults: Any) -> Decorator:
    """The flags for these options. One that is not typed is None, or has the given default."""

    def flag(name: str) -> Decorator:
        option, own = OPTIONS[name], name.replace("_", "-")
        usual = defaults.get(name, option.unset or option.default)
        text = option.help if usual is None else f"{option.help} [default: {usual}]"
        flags = option.spellings(flags=True)
        shown: Any = {"help": text, "show_default": False, "default": defaults.get(name)}
        if option.kind is SWITCH:
            return click.option(f"--{own}/--no-{own}", *flags, name, **shown)
        shown |= {"type": click.UNPROCESSED, "metavar": "VALUE", "multiple": name == "stop"}
        return _flag(option.kind, f"--{own}", *flags, name, **shown)

    return together(*map(flag, names))


def template_arguments(*others: str) -> Decorator:
    names = "--chat-template-config", *others, "chat_template_config"
    return _flag(OBJECT, *names, metavar="JSON", help="Template arguments.")


def was_typed(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def over_preset(flags: dict[str, Any], preset: dict[str, Any]) -> dict[str, Any]:
    """The running command's `flags`, with the `preset`'s options for those that were not typed."""
    return flags | {name: value for name, value in preset.items() if not was_typed(name)}


def without_effect(flag: str, why: str, is_flag: bool = True) -> Decorator:
    """A flag of mlx-lm's that changes nothing here. A command line that has it still runs."""

    def warn(context: click.Context, option: click.Parameter, value: Any) -> None:
        if value:
            click.echo(f"warning: {flag} has no effect, since {why}", err=True)

    return click.option(flag, is_flag=is_flag, hidden=True, expose_value=False, callback=warn)


default_template_option = without_effect(
    "--use-default-chat-template", "the model's template is used unasked"
)


def _use_device(context: click.Context, option: click.Parameter, name: str) -> None:
    """While the arguments are parsed, so before mlx-lm is imported and makes its stream."""
    if name != "auto":
        require_mlx()
        from ..device import use_device

        use_device(name)


device_option = click.option(
    "--device",
    type=click.Choice(["auto", "metal", "cuda", "cpu"], case_sensitive=False),
    default="auto",
    callback=_use_device,
    expose_value=False,
    help="Where the model runs; auto takes the first of these that is present.",
)


def _model_or_gguf_repo(context: click.Context, option: click.Parameter, name: str | None) -> Any:
    repo, file = context.meta.get("hf_repo"), context.meta.get("hf_file")
    if repo is None:
        if file is not None:
            raise click.UsageError("--hf-file names a file in a repo, so add -hf REPO", context)
        return name
    if name is not None:
        raise click.UsageError("--model and -hf both name a model, so pass only one", context)
    if file is not None:
        return f"{repo.partition(':')[0]}:{file}"
    return repo if ":" in repo or repo.lower().endswith("-gguf") else f"{repo}:"


model_options = together(
    click.option(
        "--model",
        metavar="PATH|REPO",
        callback=_model_or_gguf_repo,
        help=f"A checkpoint or a GGUF. [default: {DEFAULT_MODEL}]",
    ),
    click.option(
        "--hf-repo",
        "-hf",
        metavar="REPO[:QUANT]",
        is_eager=True,
        expose_value=False,
        callback=lambda context, _, repo: context.meta.update(hf_repo=repo),
        help="A GGUF on the Hub, as in llama.cpp. [default QUANT: Q4_K_M]",
    ),
    click.option(
        "--hf-file",
        "-hff",
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=lambda context, _, file: context.meta.update(hf_file=file),
        help="Its file's name, in place of QUANT.",
    ),
    click.option("--head", metavar="PATH|REPO", help="The MTP head, if it is not found by itself."),
    click.option(
        "--draft-model",
        "--model-draft",
        "-md",
        "draft_model",
        metavar="PATH|REPO|auto|none",
        help="A block drafter, EAGLE-3 or a smaller model; auto fetches the published one.",
    ),
    click.option("--trust-remote-code", is_flag=True, help="Let the repo's own code run."),
    device_option,
    click.option("--adapter-path", metavar="PATH", help="A folder of LoRA adapters."),
)

preset_options = together(
    click.option(
        "--models-preset",
        type=click.Path(dir_okay=False, path_type=Path),
        help="An INI file of llama.cpp presets.",
    ),
    click.option("--preset", metavar="NAME", help="The section to use. Flags override it."),
)

numeric_options = together(
    click.option(
        "--dtype",
        type=click.Choice(DTYPES, case_sensitive=False),
        help="For all that is not quantised. [default: the checkpoint's]",
    ),
    click.option(
        "--kernels",
        type=click.Choice(["auto", "stock"], case_sensitive=False),
        default="auto",
        help="'stock' uses none of mlx_mtp's kernels.",
    ),
)
