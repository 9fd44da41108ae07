"""The bundled head's speed against another head's and against no drafts, at automatic depth.

python -m scripts.benchmark.heads OTHER_HEAD
"""

import click

import mlx_mtp
from mlx_mtp.bench.prompts import encode

from .acceptance import TEXTS
from .paired import default_models, load, race, report
from .parts import TOKENS


@click.command(help=__doc__)
@click.argument("other")
@click.option("--drafter", default="auto", type=click.Choice(["auto", "mtp"]))
@click.option("--every", default=2, type=click.IntRange(1), help="Take one prompt in so many.")
def main(other: str, drafter: str, every: int) -> None:
    with default_models() as folders:
        for name, folder in folders.items():
            ours, theirs = (load(mlx_mtp, folder, head=head) for head in (None, other))
            arms = {"ours": (ours, "auto"), other: (theirs, "auto"), "depth 0": (ours, 0)}
            for kind, texts in TEXTS.items():
                races = []
                for text in texts[::every]:
                    ids = encode(ours[1], text)
                    streams = {
                        arm: mlx_mtp.stream_generate(*model, ids, TOKENS, depth=k, drafter=drafter)
                        for arm, (model, k) in arms.items()
                    }
                    races.append(race(streams, TOKENS))
                for arm in (other, "depth 0"):
                    sides = ([rates[side] for rates in races] for side in ("ours", arm))
                    report(f"{name}, {kind}: against {arm}", *sides, "tokens/s")


if __name__ == "__main__":
    main()
