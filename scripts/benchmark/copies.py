"""Counts the tokens that copies give in a cycle, when a file is read in one form and written in
another. The reply is forced, so this needs no model, and the counts hold on every machine.
"""

import html
import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from statistics import harmonic_mean
from types import SimpleNamespace

import click
from mlx_lm.tokenizer_utils import load

from mlx_mtp.cli.options import DEFAULT_MODEL
from mlx_mtp.drafters.matching import Matcher
from mlx_mtp.drafters.ngram import NgramDrafter
from mlx_mtp.drafters.ngram.form import shared
from mlx_mtp.loading.target import model_folder

DEPTH, LINES = 15, 100
ROOT = Path(__file__).parents[2]
FILES = [Path(shlex.__file__), Path(json.decoder.__file__), ROOT / "metal/attend.metal"]


def margin(template: str) -> Callable[[str], str]:
    return lambda text: "".join(
        template.format(number) + line for number, line in enumerate(text.splitlines(True), 1)
    )


def indented(level: str) -> Callable[[str], str]:
    return lambda text: re.sub(r"(?m)^(    )+", lambda found: len(found[0]) // 4 * level, text)


FORMS: dict[str, Callable[[str], str]] = {
    "plain": str,
    "cat -n": margin("{:6}\t"),
    "12 | ": margin("{} | "),
    "grep -n": margin("src/v2.py:{}:"),
    "diff": margin("+"),
    "quoted": lambda text: margin("> ")(text).replace("> \n", ">\n"),
    "tabs": indented("\t"),
    "2 spaces": indented("  "),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "JSON": json.dumps,
    "JSON twice": lambda text: json.dumps(json.dumps(text)),
    "HTML": html.escape,
}


def count(tokenizer, prompt: str, reply: str, exact: bool = False) -> tuple[float, int]:
    """The tokens in a cycle, and the drafts wasted. `exact` drafts from n-gram matches alone."""
    text = tokenizer.encode(f"{prompt}\0")
    whole, start = tokenizer.encode(f"{prompt}\0{reply}"), len(text)
    options, target = SimpleNamespace(prediction=()), SimpleNamespace(vocab_size=2**31)
    request = SimpleNamespace(tokenizer=tokenizer, options=options, target=target, state={})
    request.prompt, request.known_tokens = [*text], text
    drafter, matcher, cycles, wasted = NgramDrafter(), Matcher(text, 2), 0, 0
    drafter.start(request)
    while coming := whole[len(text) : len(text) + DEPTH + 1]:
        if exact:
            drafts = matcher.following(len(coming) - 1) if matcher.length else []
        else:
            depth = min(len(coming) - 1, len(drafter.chances(request)))
            drafts = drafter.propose([request], [depth])[0].ids if depth else []
        accepted = shared(drafts, coming)
        for token in coming[: accepted + 1]:
            text.append(token)
            matcher.append(token)
        cycles, wasted = cycles + 1, wasted + len(drafts) - accepted
    return (len(whole) - start) / cycles, wasted


@click.command(help=__doc__, short_help="Count the tokens in a cycle of copies.")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", default=DEFAULT_MODEL, help="Whose tokenizer is used.")
@click.option("--prose", default=ROOT / "README.md", type=click.File(), help="Written anew.")
def copies(files: tuple[Path, ...], model: str, prose) -> None:
    tokenizer = load(model_folder(model, None, False))
    texts = ["".join(file.read_text().splitlines(True)[:LINES]) for file in files or FILES]

    def mean(read: str, written: str, exact: bool = False) -> str:
        pairs = ((FORMS[read](text), FORMS[written](text)) for text in texts)
        return f"{harmonic_mean(count(tokenizer, *pair, exact)[0] for pair in pairs):.1f}"

    names = [name.replace("|", "\\|") for name in FORMS]
    print("| read as, written as |", " | ".join(names), "| plain, by exact matches |")
    print("|---" * (len(FORMS) + 2) + "|")
    for name, read in zip(names, FORMS, strict=True):
        cells = [*(mean(read, written) for written in FORMS), mean(read, "plain", exact=True)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    text = prose.read()
    ours, exact = (count(tokenizer, "Write.", text, exact)[1] for exact in (False, True))
    print(f"\nDrafts wasted on prose: {ours}, against {exact} by exact matches")
