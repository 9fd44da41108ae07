"""Races servers through HTTP, on replies that end where the model ends them.

Each ARM is a server and its flags, in one argument. The server is `ours`, `llama` or the path of
another checkout of mlx_mtp. The first arm is set against each of the others.

\b
  python -m scripts.benchmark race ours "ours --depth 0" llama
  python -m scripts.benchmark race --model BIG --draft-model SMALL --bits 4 \\
      "ours --draft-model {draft}" \\
      "llama --spec-type draft-simple -md {draft} --spec-draft-p-min 0 --spec-draft-n-max "{2,3,4}

In an arm, {draft} is the draft model in that server's format, with at most 8 bits a weight.
{useless-head} and {useless-draft} are a head and a draft model that are never right.
Arms are greedy unless given --temp.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

import click

from mlx_mtp import device
from mlx_mtp.bench.engines.child import llama_environment
from mlx_mtp.bench.engines.llama_build import INSTALL, Build, find_build
from mlx_mtp.bench.engines.llama_settings import common_flags
from mlx_mtp.bench.engines.server import Server
from mlx_mtp.bench.paired import ratio
from mlx_mtp.bench.prompts import FILE, LOG, PROMPTS, encode
from mlx_mtp.bench.results.blocks import Table
from mlx_mtp.bench.sweep.plan import SPARE_CONTEXT, default_threads
from mlx_mtp.cli.options import DEFAULT_MODEL
from mlx_mtp.errors import MTPError
from mlx_mtp.presets import Preset

from .acceptance import TEXTS
from .paired import interleave, this_machine
from .weights import Weights, store_option

ROOT = Path(__file__).parents[2]
KINDS = PROMPTS | TEXTS
RATES = ("decode", "prefill", "total")
# transformers imports PyTorch wherever it finds it, which would count as our server's memory.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from mlx_mtp.cli import main; main()"

Requests = list[dict[str, Any]]  # the bodies that the clients send at the same moment


class Run(NamedTuple):
    """The first two rates are a request's own, by its server's clock. `total` is by ours."""

    decode: float
    prefill: float
    total: float  # all replies' tokens over the time until the last one ends, prefill included
    tokens: float  # in a reply
    drafted: int
    accepted: int
    peak_bytes: int


class Field(NamedTuple):
    """What all the arms have in common."""

    model: Weights
    draft: Weights | None
    build: Build | None
    clients: int
    context: int

    def starter(self, arm: str) -> Callable[[], Server]:
        """The files that the arm needs are written now, before anything is timed."""
        name, *words = shlex.split(arm)
        flags = [re.sub(r"{([\w-]+)}", partial(self._path, name), word) for word in words]
        threads = default_threads()
        if name == "llama":
            assert self.build
            command = [self.build.server, "--model", self.model.gguf(self.build.server)]
            command += common_flags(Preset(), self.context, threads, self.clients)
            return partial(Server, arm, [*command, "--temp", "0", *flags], llama_environment())
        checkout = ROOT if name == "ours" else Path(name).absolute()
        if not (checkout / "mlx_mtp").is_dir():
            raise MTPError(f"{name} is no server; use ours, llama or the path of a checkout")
        command = [sys.executable, "-P", "-c", WITHOUT_TORCH, "serve", "--model", self.model.mlx()]
        command += ["--parallel", str(self.clients)] * (name == "ours" and self.clients > 1)
        env = os.environ | {"PYTHONPATH": str(checkout)}
        env |= {"MLX_MTP_THREADS": str(threads)} if threads else {}
        return partial(Server, arm, [*command, "--temp", "0", *flags], env)

    def _path(self, server: str, placeholder: re.Match[str]) -> str:
        match placeholder[1]:
            case "useless-head":
                return str(self.model.useless_head())
            case "useless-draft" if self.draft:
                return str(self.draft.useless_draft_model())
            case "draft" if self.draft:
                llama = self.build if server == "llama" else None
                return str(self.draft.gguf(llama.server, True) if llama else self.draft.mlx())
        raise MTPError(f"{placeholder[0]} stands for nothing; see --help, or give --draft-model")


def prompts(tokenizer: Any, kind: str, length: int) -> Iterator[list[int]]:
    """Endless. Those shorter than `length` tokens get unrelated text in front."""
    filler = tokenizer.encode(f"{FILE}\n{LOG}\n" * (1 + length // 1000), verbose=False)
    for number, text in enumerate(cycle(KINDS[kind])):
        if (missing := length - len(encode(tokenizer, text))) > 0:
            # Each begins elsewhere, so that no two clients share the work of a long prefix.
            text = f"{tokenizer.decode(filler[number : number + missing])}\n\n{text}"
        yield encode(tokenizer, text)


def measure(server: Server, requests: Requests) -> Run:
    with server.child.watching_memory() as peak:
        replies, seconds = server.post_together("/v1/completions", requests)
        peak_bytes = peak()

    def total(key: str) -> Any:
        return sum(reply["timings"].get(key, 0) for reply in replies)

    tokens = total("predicted_n")
    return Run(
        decode=1000 * (tokens - len(replies)) / total("predicted_ms"),
        prefill=1000 * total("prompt_n") / total("prompt_ms"),
        total=tokens / seconds,
        tokens=tokens / len(replies),
        drafted=total("draft_n"),
        accepted=total("draft_n_accepted"),
        peak_bytes=peak_bytes,
    )


@contextmanager
def running(start: Callable[[], Server]) -> Iterator[Server]:
    with closing((server := start()).child):
        yield server


def measure_cold(start: Callable[[], Server], requests: Requests) -> Run:
    with running(start) as server:
        return measure(server, requests)


def table(runs: dict[str, list[Run]]) -> Table:
    first, rows = next(iter(runs.values())), []
    for arm, own in runs.items():
        row = [arm]
        for rate in RATES:
            ours, theirs = ([getattr(run, rate) for run in side] for side in (first, own))
            row += [
                f"{geometric_mean(theirs):.1f}",
                "" if own is first else str(ratio(ours, theirs)),
            ]
        drafted, accepted = sum(run.drafted for run in own), sum(run.accepted for run in own)
        row += [f"{mean(run.tokens for run in own):.0f}", f"{accepted} of {drafted}"]
        rows.append([*row, f"{max(run.peak_bytes for run in own) / 1e6:.0f}"])
    rates = (name for rate in RATES for name in (f"{rate} tok/s", "first against it"))
    return Table(["arm", *rates, "reply tokens", "accepted", "peak MB"], rows)


@click.command(help=__doc__, short_help="Race servers through HTTP.")
@click.argument("arms", nargs=-1, required=True)
@click.option("--model", default=DEFAULT_MODEL, help="A 16-bit model.")
@click.option("--draft-model", help="The 16-bit model that {draft} stands for.")
@click.option("--bits", type=click.Choice([16, 8, 6, 5, 4]), default=16, help="Of both models.")
@click.option("--clients", type=click.IntRange(1), default=1, help="Requests sent at once.")
@click.option("--prompts", "kind", type=click.Choice(list(KINDS)), default="code")
@click.option("--prompt-tokens", type=click.IntRange(0), default=0, help="Pad prompts to this.")
@click.option("--tokens", type=click.IntRange(2), default=128, help="The most in a reply.")
@click.option("--rounds", type=click.IntRange(1), default=8, help="Each takes the next prompts.")
@click.option("--cold", is_flag=True, help="Start a fresh server for every run.")
@click.option("--llama-server", metavar="PATH", help="[default: the one on PATH]")
@store_option
def race(
    arms: tuple[str, ...],
    model: str,
    draft_model: str | None,
    bits: int,
    clients: int,
    kind: str,
    prompt_tokens: int,
    tokens: int,
    rounds: int,
    cold: bool,
    llama_server: str | None,
    store: Path,
) -> None:
    try:
        build = None
        if any(arm.split()[:1] == ["llama"] for arm in arms):
            if (build := find_build(llama_server)) is None:
                raise MTPError(f"llama-server is not on PATH; {INSTALL}")
            print(build, *build.handicaps(device.current()), sep="\n")
        weights = Weights(model, bits, store)
        source = prompts(weights.tokenizer, kind, prompt_tokens)
        fields = {"max_tokens": tokens, "cache_prompt": False}
        *timed, warm_up = (
            [fields | {"prompt": ids, "seed": seed} for ids in islice(source, clients)]
            for seed in range(rounds + 1)
        )
        longest = max(len(body["prompt"]) for requests in (*timed, warm_up) for body in requests)
        draft = Weights(draft_model, bits, store) if draft_model else None
        field = Field(weights, draft, build, clients, longest + tokens + SPARE_CONTEXT)
        runs = _run({arm: field.starter(arm) for arm in arms}, timed, None if cold else warm_up)
    except MTPError as error:
        raise click.ClickException(str(error)) from None
    print(
        f"{this_machine()}\n{weights.name}, {bits} bits; {kind} prompts of up to {longest} tokens; "
        f"replies of up to {tokens}; clients: {clients}; rounds: {rounds}\n"
    )
    print(table({arm: runs[arm] for arm in arms}).markdown())


def _run(
    starters: dict[str, Callable[[], Server]], timed: list[Requests], warm_up: Requests | None
) -> dict[str, list[Run]]:
    if warm_up is None:
        return interleave({arm: partial(measure_cold, s) for arm, s in starters.items()}, timed)
    with ExitStack() as stack:
        # One after another, since our server times its kernels when it first meets a model.
        servers = {arm: stack.enter_context(running(start)) for arm, start in starters.items()}
        arms = {arm: partial(measure, server) for arm, server in servers.items()}
        interleave(arms, [warm_up])
        return interleave(arms, timed)
