"""Runs a real model through the commands on this machine, and prints the findings as Markdown.

    python -m scripts.smoke_test Qwen/Qwen3.5-0.8B

It exits with 1 if a kernel fails its check, under half of the first drafts are accepted, or the
text is not mlx-lm's.
"""

import json
import subprocess
import sys
import time
from typing import Any

import click

from mlx_mtp.bench.prompts import PROMPTS

LEAST_ACCEPTANCE = 0.5


def command(*arguments: object) -> str:
    """What it prints. Its messages go to this process's standard error."""
    line = [sys.executable, "-m", "mlx_mtp", *map(str, arguments)]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        block(f"`{arguments[0]}` failed", done.stdout)
        raise click.ClickException(f"mlx_mtp {arguments[0]} exited with {done.returncode}")
    return done.stdout


def block(title: str, text: str) -> None:
    click.echo(f"### {title}\n\n````\n{text.strip()}\n````\n")


def faults(report: str, drafting: dict[str, Any]) -> list[str]:
    """`report` is what `doctor` says, and `drafting` a generation with one draft in each cycle."""
    found = [" ".join(line.split()) for line in report.splitlines() if "not used:" in line]
    if drafting["backend"] == "stock":
        found.append("there are no kernels here")
    if drafting["accepted"] < LEAST_ACCEPTANCE * drafting["drafted"] or not drafting["drafted"]:
        found.append(f"{drafting['accepted']} of {drafting['drafted']} first drafts were accepted")
    return found


@click.command(help=__doc__)
@click.argument("model")
def main(model: str) -> None:
    def generate(*flags: object) -> dict[str, Any]:
        prompt = PROMPTS["code"][0]
        return json.loads(command("generate", "--model", model, "-p", prompt, "--json", *flags))

    generate("--kernels", "stock", "-m", 1)  # which downloads it
    began = time.monotonic()
    generate("-m", 1)
    click.echo(
        f"## {model}\n\nThe first start with kernels took {time.monotonic() - began:.0f} s.\n"
    )
    block("`tune`", command("tune", "--model", model))
    block("`doctor`", report := command("doctor", "--model", model))

    runs = {
        "plain, on stock MLX": generate("--depth", 0, "--kernels", "stock"),
        "plain": generate("--depth", 0),
        "depth 1": generate("--depth", 1, "--drafter", "mtp"),
        "auto": generate(),
    }
    click.echo("| `generate`, one run | tokens/s | drafts accepted |\n|---|---|---|")
    for name, run in runs.items():
        accepted = f"{run['accepted']} of {run['drafted']}"
        click.echo(f"| {name} | {run['generation_tps']:.1f} | {accepted} |")
    click.echo()
    block("`verify`", command("verify", "--model", model))
    if found := faults(report, runs["depth 1"]):
        block("Faults", "\n".join(found))
        raise click.ClickException("; ".join(found))


if __name__ == "__main__":
    main()
