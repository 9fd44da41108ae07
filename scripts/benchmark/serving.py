"""Measures the server and the prefix cache, on the default model and on a tiny hybrid.

python -m scripts.benchmark.serving [PART ...]

It needs the test extra.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import click
import openai
import psutil

from mlx_mtp import PrefixCache, load, stream_generate
from mlx_mtp.cli.options import DEFAULT_MODEL
from tests.support import tiny

from .paired import begin_report, interleave, report

WORDS = ["the", "red", "old", "ship", "stone", "river", "falls", "under", "seven", "quiet", "lamp"]
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@dataclass
class Bench:
    client: openai.OpenAI  # of a server of the default model
    hybrid: Path
    scale: float
    rounds: int

    @cached_property
    def loaded(self) -> tuple[Any, ...]:
        return load(DEFAULT_MODEL)

    def size(self, full: int) -> int:
        return max(4, int(full * self.scale))


@contextmanager
def serving(model: str | Path, *flags: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "mlx_mtp", "serve", "--model", str(model), "--port", "0"]
    with tempfile.TemporaryDirectory() as work, (log := Path(work, "log")).open("w") as errors:
        process = subprocess.Popen([*command, *flags], stderr=errors)
        try:
            while not (found := re.search(r"Serving .* at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise click.ClickException(log.read_text())
                time.sleep(0.1)
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=found[1], api_key="-", max_retries=0, http_client=direct
            )
            yield client, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def said(role: str, seed: int, words: int) -> dict[str, str]:
    """For the default model, each word is a token."""
    return {"role": role, "content": " ".join(Random(seed).choices(WORDS, k=words))}


def arrivals(
    client: openai.OpenAI, messages: list[Any], **fields: Any
) -> Iterator[tuple[float, str]]:
    with client.chat.completions.create(
        model="", messages=messages, stream=True, **fields
    ) as chunks:
        for chunk in chunks:
            yield time.perf_counter(), chunk.choices[0].delta.content or ""


def reply(client: openai.OpenAI, messages: list[Any], **fields: Any) -> str:
    return "".join(text for _, text in arrivals(client, messages, **fields))


def first_token(bench: Bench) -> None:
    def wait(messages: list[Any], cache: bool) -> float:
        began = time.perf_counter()
        chunks = arrivals(bench.client, messages, max_tokens=4, extra_body={"cache_prompt": cache})
        return 1000 * (min(at for at, _ in chunks) - began)

    cold, warm = [], []
    for seed in range(bench.rounds):
        turns = [said("system", seed, bench.size(1920)), said("user", seed, 12)]
        turns.append({"role": "assistant", "content": reply(bench.client, turns, max_tokens=32)})
        turns.append(said("user", seed + 1, 12))
        warm.append(wait(turns, cache=True))
        cold.append(wait(turns, cache=False))
    report("time to the first token of turn two, cold against warm", cold, warm, "ms")


def restart(bench: Bench) -> None:
    def wait(turns: list[Any], folder: str) -> float:
        with serving(DEFAULT_MODEL, "--cache-dir", folder) as (client, _):
            reply(client, STORY, max_tokens=1)  # the client's first call is slow
            began = time.perf_counter()
            return 1000 * (min(at for at, _ in arrivals(client, turns, max_tokens=4)) - began)

    cold, warm = [], []
    for seed in range(bench.rounds):
        with tempfile.TemporaryDirectory() as folder:
            turns = [said("system", seed, bench.size(3970)), said("user", seed, 12)]
            cold.append(wait(turns, folder))
            warm.append(wait(turns, folder))
    report("time to the first token, cold against after a restart", cold, warm, "ms")


def saving(bench: Bench) -> None:
    """Each turn of a conversation is decoded while the turn before it is being written."""
    model, tokenizer = bench.loaded

    def turn(cache: PrefixCache, text: list[int], seed: int) -> float:
        text += tokenizer.encode(said("user", seed, bench.size(100))["content"])
        options = {"depth": 0, "logit_bias": dict.fromkeys(tokenizer.eos_token_ids, -100)}
        began = time.perf_counter()
        responses = stream_generate(model, tokenizer, text, 48, prefix_cache=cache, **options)
        text += [response.token for response in responses]
        return 48 / (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        caches = {"disk": PrefixCache(path=folder), "memory": PrefixCache()}
        arms = {name: partial(turn, cache, []) for name, cache in caches.items()}
        speeds = interleave(arms, range(4 * bench.rounds), 1)
        caches["disk"].flush()
    report("a conversation, saved against not", speeds["disk"], speeds["memory"], "tokens/s")
    assert caches["disk"].disk is not None
    written, held = caches["disk"].disk.written_bytes, caches["disk"].nbytes
    sizes = f"{written / 1e6:.1f} against {held / 1e6:.1f} MB"
    print(f"| its bytes written, against its cache's size | {written / held:.2f}x | {sizes} | 1 |")


def streaming(bench: Bench) -> None:
    count, (model, tokenizer) = bench.size(128), bench.loaded
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True)

    def http(_: None) -> float:
        fields = {"max_tokens": count, "temperature": 0, "stream_options": {"include_usage": True}}
        chunks = bench.client.chat.completions.create(
            model="", messages=STORY, stream=True, **fields
        )
        (began, _), *_, (ended, last) = ((time.perf_counter(), chunk) for chunk in chunks)
        return (last.usage.completion_tokens - 1) / (ended - began)

    def api(_: None) -> float:
        responses = stream_generate(model, tokenizer, prompt, count, depth=2)
        times = [time.perf_counter() for _ in responses]
        return (len(times) - 1) / (times[-1] - times[0])

    speeds = interleave({"http": http, "api": api}, [None], 1 + 2 * bench.rounds)
    report("streaming, HTTP against Python", speeds["http"][1:], speeds["api"][1:], "tokens/s")


def prefill(bench: Bench) -> None:
    def milliseconds(seed: int, **options: Any) -> float:
        prompt = said("user", seed, bench.size(1024))["content"]
        (only,) = stream_generate(*bench.loaded, prompt, 1, **options)
        return 1000 * only.prompt_tokens / only.prompt_tps

    arms = {"head": partial(milliseconds, drafter="mtp"), "none": partial(milliseconds, depth=0)}
    times = interleave(arms, [0], bench.rounds)
    report("prefill time, with the head against without", times["head"], times["none"], "ms")


def host_time(bench: Bench) -> None:
    """The CPU time of Python's thread, which sleeps while it waits for the device."""
    loaded, turn = load(bench.hybrid), bench.size(64)

    def opened(size: int) -> Iterator[Any]:
        prompt = Random(0).choices(range(33, 127), k=size)
        options = {"depth": 3, "temp": 1.0, "seed": 0, "prefill_step_size": 512}
        responses = stream_generate(*loaded, prompt, -1, **options)
        next(responses)
        return responses

    def per_cycle(responses: Iterator[Any], _: None) -> float:
        stats = next(responses).stats
        cycles, began = stats.cycles, time.thread_time()
        while stats.cycles < cycles + turn:
            next(responses)
        return 1e6 * (time.thread_time() - began) / turn

    long, short = bench.size(20_000), bench.size(2_000)
    arms = {size: partial(per_cycle, opened(size)) for size in (long, short)}
    times = interleave(arms, [None], 2 * bench.rounds)
    report(
        f"host time per cycle, at {long:,} tokens against {short:,}", *map(times.get, arms), "µs"
    )


def memory(bench: Bench) -> None:
    draw, sizes, total = Random(0), [], bench.size(500)
    schema = {"type": "json_object"}
    kinds = [{}, {"temperature": 1}, {"logprobs": True}, {"response_format": schema}, {"stop": "e"}]
    with serving(bench.hybrid, "--cache-ram", "8") as (client, process):
        for index in range(total):
            turns = [
                said("system", draw.randrange(4), 30),
                said("user", index, draw.randint(1, 40)),
            ]
            chunks = arrivals(client, turns, max_tokens=draw.randint(1, 16), **kinds[index % 5])
            with closing(chunks):
                list(islice(chunks, None if index % 7 else 1))  # every seventh client hangs up
            sizes.append(process.memory_info().rss / 1e6)
    early, late = (median(sizes[max(0, end - 5) : end]) for end in (max(1, total // 10), total))
    measure = f"resident memory, after {total} mixed requests against {total // 10}"
    print(f"| {measure} | {late / early:.3f}x | {late:.0f} against {early:.0f} MB | 1 |")


def crowd(bench: Bench) -> None:
    def ask(index: int, leaves: bool) -> str | None:
        turns = [said("system", 0, 30), said("user", index, 5 + 3 * index)]
        fields = {"temperature": index % 2, "seed": index}
        if leaves:
            return next(arrivals(client, turns, max_tokens=5000, **fields)) and None
        return reply(client, turns, max_tokens=bench.size(64), **fields)

    leaving = [index % 3 == 1 for index in range(16)]
    with serving(bench.hybrid) as (client, _), ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16), leaving))
        same = [together[i] == ask(i, False) for i, leaves in enumerate(leaving) if not leaves]
    measure = f"16 clients, of which {sum(leaving)} hang up"
    print(f"| {measure} | {sum(same)} of {len(same)} replies as when alone | | |")


PARTS = {
    part.__name__: part
    for part in (first_token, restart, saving, streaming, prefill, host_time, memory, crowd)
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of each timing.")
@click.option("--scale", default=1.0, type=click.FloatRange(0.01, 1), help="Of every size.")
def main(parts: tuple[str, ...], rounds: int, scale: float) -> None:
    with (
        tempfile.TemporaryDirectory() as work,
        serving(DEFAULT_MODEL, "--depth", "2") as (client, _),
    ):
        hybrid = tiny.write_qwen(Path(work), max_position_embeddings=32768)
        bench = Bench(client, hybrid, scale, rounds)
        begin_report()
        for part in parts or PARTS:
            PARTS[part](bench)


if __name__ == "__main__":
    main()
