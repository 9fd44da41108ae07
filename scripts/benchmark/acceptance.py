"""How often a head's drafts are accepted by the default model. No timing, so no noise.

python -m scripts.benchmark.acceptance [HEAD ...]
"""

from collections.abc import Iterator
from typing import Any

import click
import numpy as np

import mlx_mtp
from mlx_mtp.bench.prompts import FILE, LOG, PROMPTS
from mlx_mtp.cli.options import DEFAULT_MODEL

TOKENS, DEPTH, CONTEXT = 192, 3, 2000
# No head was trained on these either.
TEXTS = {
    "code": (
        *PROMPTS["code"],
        "Write a Python function that works out the next leap year after a given one.",
        "Write a Python decorator that logs how long a function takes.",
        "Write a Python generator that yields the moving median of a stream.",
        "Write a Java method that rotates a square grid by ninety degrees.",
        "Write a Python function that wraps a paragraph to a given line width.",
        "Write a Python function that scores a game of bowling.",
        "Write a Python function that tells whether a sudoku grid is solved.",
        "Write a Python function that gives change in the fewest coins.",
        "Write a Python class for a traffic light.",
        "Write a Python class for a sparse vector, with a dot product.",
        "Write a Python script that prints a month's calendar.",
        "Write a Python script that pings a list of hosts in parallel.",
        "Write Python code for one step of Conway's game of life.",
        "Write a Python function that translates text into Morse code.",
        "Write a JavaScript function that turns a title into a slug.",
        "Write a React component with a button that counts its clicks.",
        "Write a Java class for a thermostat.",
        "Write a C function that counts the set bits of an integer.",
        "Write a Rust function that returns the rows of Pascal's triangle.",
        "Write a Go program that echoes each line of its input.",
    ),
    "prose": (
        *PROMPTS["prose"],
        "Write about two sisters who reopen their grandfather's cinema.",
        "Describe the last hour of a long night shift at a bakery.",
        "Tell how a postman came to deliver a parcel forty years late.",
        "Write a eulogy for an oak that stood in the town square.",
        "Write about a tailor who is asked for a suit without pockets.",
        "Describe a swimming pool on the day that it closes for good.",
        "Tell how an interpreter's slip of the tongue ended a feud.",
        "Write a speech for the opening of a small bridge.",
        "Describe the view from a crane above a building site.",
        "Write about a family that argues over a piano.",
        "Tell the legend of why the heron stands on one leg.",
        "Write a review of a restaurant that serves only soup.",
        "Write about a referee's walk home after a bad decision.",
        "Describe a laundrette as its regulars know it.",
    ),
}


def cases(tokenizer: Any) -> Iterator[tuple[str, str, list[list[int]]]]:
    """Each kind of text in each length of context, with its prompts."""
    filler = tokenizer.decode(tokenizer.encode(f"{FILE}\n{LOG}" * 2)[:CONTEXT])
    earlier = [{"role": "user", "content": filler}, {"role": "assistant", "content": "Noted."}]
    for context, turns in (("short", []), (f"{CONTEXT:,}", earlier)):
        for kind, texts in TEXTS.items():
            chats = ([*turns, {"role": "user", "content": text}] for text in texts)
            prompts = [tokenizer.apply_chat_template(c, add_generation_prompt=True) for c in chats]
            yield kind, context, prompts


def interval(runs: list[list[int]]) -> str:
    """Of the share of first drafts accepted: 95%, by a bootstrap over the prompts."""
    counts = np.array([(np.count_nonzero(run), len(run)) for run in runs])
    accepted, cycles = np.random.default_rng(0).choice(counts, (2000, len(runs))).sum(axis=1).T
    return "{:.0f}-{:.0f}".format(*np.percentile(100 * accepted / cycles, [2.5, 97.5]))


@click.command(help=__doc__)
@click.argument("heads", nargs=-1)
def main(heads: tuple[str, ...]) -> None:
    print(
        "| head | text | context | cycles | first draft accepted | two | three | tokens a cycle |"
    )
    print("|---" * 8 + "|")
    for head in heads or [None]:
        model, tokenizer = mlx_mtp.load(DEFAULT_MODEL, head=head)
        options = {"depth": DEPTH, "drafter": "mtp", "prefix_cache": mlx_mtp.PrefixCache()}
        for kind, context, prompts in cases(tokenizer):
            runs = []
            for ids in prompts:
                *_, last = mlx_mtp.stream_generate(model, tokenizer, ids, TOKENS, **options)
                runs.append([c.accepted for c in last.stats.trace if len(c.drafts) == DEPTH])
            accepted = [count for run in runs for count in run]
            shares = [sum(count > n for count in accepted) / len(accepted) for n in range(DEPTH)]
            first, later = f"{shares[0]:.1%} ({interval(runs)})", shares[1:]
            cells = head or "bundled", kind, context, len(accepted), first
            cells += *(f"{share:.0%}" for share in later), f"{1 + sum(shares):.2f}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
