"""Options and value types that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..defaults import DEFAULT_MODEL
from ..errors import require_mlx

Decorator = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def depth(text: str) -> int | str:
    if text.lower() == "auto":
        return "auto"
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a depth: use auto, or 0 or more drafts")
    return int(text)


def token_limit(text: str | int) -> int:
    """In llama.cpp, -m names the model."""
    try:
        return int(text)
    except ValueError:
        cure = "name a model with --model"
        raise ValueError(f"-m is the most tokens to write, not {text!r}: {cure}") from None


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('it must be a JSON object, such as {"key": 1}')
    return value


def logit_bias(text: str) -> dict[int, Any]:
    biases = json_object(text)
    if not all(token.isdecimal() for token in biases):
        raise ValueError('each key must be a token id, as in {"42": -5}')
    return {int(token): bias for token, bias in biases.items()}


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
        help="A block drafter or a smaller model; auto fetches the published block drafter.",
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

depth_option = click.option(
    "--depth",
    "--num-draft-tokens",
    "--spec-draft-n-max",
    "depth",
    type=depth,
    default="auto",
    show_default=True,
    metavar="auto|N",
    help="Drafts per cycle; 0 is plain decoding.",
)

drafter_option = click.option(
    "--drafter",
    type=click.Choice(["auto", "mtp", "block", "model", "ngram"], case_sensitive=False),
    default="auto",
    help="The head, a block drafter, a draft model, earlier text, or the fastest of them.",
)

engine_options = together(
    drafter_option,
    click.option(
        "--kernels",
        type=click.Choice(["auto", "stock"], case_sensitive=False),
        default="auto",
        help="'stock' uses none of mlx_mtp's kernels.",
    ),
)

sampling_options = together(
    click.option(
        "--temp", type=float, help="0 is greedy. [default: 0; serve and chat take the checkpoint's]"
    ),
    click.option(
        "--top-p", type=float, help="Keep the likeliest tokens up to this sum. [default: 1]"
    ),
    click.option("--top-k", type=int, help="Keep this many of the likeliest. [default: all]"),
    click.option(
        "--min-p", type=float, help="Drop those under this share of the best. [default: 0]"
    ),
    click.option(
        "--min-tokens-to-keep", type=int, help="Tokens that --min-p cannot drop. [default: 1]"
    ),
    click.option(
        "--xtc-probability", type=float, help="Chance of excluding the top choices. [default: 0]"
    ),
    click.option(
        "--xtc-threshold", type=float, help="Probability that makes a top choice. [default: 0.1]"
    ),
    click.option(
        "--seed", type=int, help="One seed gives one text, at any depth. [default: random]"
    ),
    click.option("--logit-bias", type=logit_bias, metavar="JSON", help='Such as {"42": -5}.'),
    *(
        option
        for kind in ("repetition", "presence", "frequency")
        for option in (
            click.option(f"--{kind}-penalty", type=float, help="As in mlx-lm. [default: none]"),
            click.option(
                f"--{kind}-context-size",
                type=int,
                help="The last tokens it counts. [default: 20"
                + ("]" if kind == "repetition" else "; in serve and chat, the whole reply]"),
            ),
        )
    ),
)

cache_options = together(
    click.option("--prefill-step-size", type=int, help="Prompt tokens per pass. [default: 2048]"),
    click.option(
        "--max-kv-size", type=int, help="Keep only so many tokens in the KV cache. [default: all]"
    ),
    click.option("--kv-bits", type=int, help="Quantise the KV cache to this many bits."),
    click.option("--kv-group-size", type=int, help="Its group size. [default: 64]"),
    click.option("--quantized-kv-start", type=int, help="Tokens before it starts. [default: 5000]"),
)
