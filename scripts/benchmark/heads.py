"""The bundled head's speed against another head's and against no drafts, at automatic depth.

python -m scripts.benchmark.heads OTHER_HEAD
"""

from functools import partial

import click

import mlx_mtp

from .acceptance import TOKENS, cases
from .paired import default_models, load, race, report


@click.command(help=__doc__)
@click.argument("other")
@click.option("--drafter", default="auto", type=click.Choice(["auto", "mtp"]))
@click.option("--every", default=1, type=click.IntRange(1), help="Take one prompt in so many.")
def main(other: str, drafter: str, every: int) -> None:
    generate = partial(mlx_mtp.stream_generate, max_tokens=TOKENS, drafter=drafter)
    with default_models() as folders:
        for name, folder in folders.items():
            ours, theirs = (load(mlx_mtp, folder, head=head) for head in (None, other))
            arms = {"ours": (ours, "auto"), other: (theirs, "auto"), "depth 0": (ours, 0)}
            prefixes = {arm: mlx_mtp.PrefixCache() for arm in arms}
            for kind, context, prompts in cases(ours[1]):
                races = []
                for ids in prompts[::every]:
                    streams = {
                        arm: generate(*model, ids, depth=k, prefix_cache=prefixes[arm])
                        for arm, (model, k) in arms.items()
                    }
                    races.append(race(streams, TOKENS))
                for arm in (other, "depth 0"):
                    sides = ([rates[side] for rates in races] for side in ("ours", arm))
                    report(f"{name}, {kind}, {context}: against {arm}", *sides, "tokens/s")


if __name__ == "__main__":
    main()
