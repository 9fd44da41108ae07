"""How often a head's drafts are accepted by the default model. No timing, so no noise.

python -m scripts.benchmark.acceptance [HEAD ...]
"""

import click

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
    ),
    "prose": (
        *PROMPTS["prose"],
        "Write about two sisters who reopen their grandfather's cinema.",
        "Describe the last hour of a long night shift at a bakery.",
        "Tell how a postman came to deliver a parcel forty years late.",
        "Write a eulogy for an oak that stood in the town square.",
    ),
}


@click.command(help=__doc__)
@click.argument("heads", nargs=-1)
def main(heads: tuple[str, ...]) -> None:
    print("| head | text | context | cycles | kept 1 or more, 2 or more, 3 | tokens a cycle |")
    print("|---|---|---|---|---|---|")
    for head in heads or [None]:
        model, tokenizer = mlx_mtp.load(DEFAULT_MODEL, head=head)
        filler = tokenizer.decode(tokenizer.encode(f"{FILE}\n{LOG}" * 2)[:CONTEXT])
        earlier = [{"role": "user", "content": filler}, {"role": "assistant", "content": "Noted."}]
        for context, turns in (("short", []), (f"{CONTEXT:,}", earlier)):
            prefixes = mlx_mtp.PrefixCache()
            for kind, texts in TEXTS.items():
                kept = []
                for text in texts:
                    chat = [*turns, {"role": "user", "content": text}]
                    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
                    options = {"depth": DEPTH, "drafter": "mtp", "prefix_cache": prefixes}
                    *_, last = mlx_mtp.stream_generate(model, tokenizer, ids, TOKENS, **options)
                    kept += [c.accepted for c in last.stats.trace if len(c.drafts) == DEPTH]
                shares = [sum(count > n for count in kept) / len(kept) for n in range(DEPTH)]
                listed, mean = ", ".join(f"{share:.0%}" for share in shares), 1 + sum(shares)
                cells = head or "bundled", kind, context, len(kept), listed, f"{mean:.2f}"
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
