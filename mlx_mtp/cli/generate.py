"""`mlx_mtp generate`."""

from pathlib import Path
from typing import Any

import click

from ..errors import require_mlx
from ..options import OPTIONS
from . import options
from .launch import for_this_rank
from .llama_flags import LlamaCommand


class _Command(LlamaCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """mlx-lm's --extra-eos-token takes several values, which click has no form for."""
        flag, spread = "--extra-eos-token", list[str]()
        for arg in args:
            spread += [flag, arg] if spread[-2:-1] == [flag] and arg[:1] != "-" else [arg]
        return super().parse_args(ctx, spread)


@click.command(cls=_Command)
@options.model_options
@options.preset_options
@click.option("--prompt", "-p", default="hello", help="The message; '-' reads standard input.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="May be repeated.")
@click.option("--escape", "-e", is_flag=True, help=r"Read \n, \r, \t and \\ in the prompt.")
@click.option("--system-prompt", help="A system message for the chat template.")
@click.option("--prefill-response", help="Text that the reply starts with.")
@click.option("--prediction", help="Text that the reply should resemble, to draft from.")
@click.option(
    "--prediction-file",
    type=click.Path(True, dir_okay=False, path_type=Path),
    help="A file that holds it.",
)
@click.option(
    "--ignore-chat-template", is_flag=True, help="A raw prompt; it may spell special tokens."
)
@options.default_template_option
@options.template_arguments()
@click.option("--extra-eos-token", multiple=True, help="Further tokens that end the text.")
@options.generation_flags(*OPTIONS, max_tokens=100)
@options.numeric_options
@click.option("--prompt-cache-file", metavar="FILE", help="A file from mlx_lm.cache_prompt.")
@click.option("--quantize-activations", "-qa", is_flag=True, help="As in mlx-lm.")
@click.option("--verbose", type=bool, default=True, help="False prints only the text.")
@click.option("--show-drafts", is_flag=True, help="Colour the tokens from accepted drafts.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the text.")
@click.option(
    "--trace", type=click.Path(dir_okay=False, path_type=Path), help="Write a JSON line per cycle."
)
def generate(
    verbose: bool, show_drafts: bool, as_json: bool, trace: Path | None, **flags: Any
) -> None:
    """Generate text. It goes to standard output, and statistics to standard error."""
    trace = for_this_rank(flags, trace)
    require_mlx()
    from .output import print_json, print_text, traced
    from .request import responses_for

    with traced(responses_for(flags), trace) as responses:
        last = print_json(responses) if as_json else print_text(responses, show_drafts)
    if verbose:
        click.echo(last.summary(), err=True)
