"""What `/metrics` reports, in Prometheus's format."""

import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ..engine import Response, Stats
from .protocols.base import Json

_COUNTERS = {
    "prompt_tokens": "Tokens of prompts, cached or not.",
    "prompt_cached_tokens": "Tokens of prompts that the prefix cache had.",
    "prompt_seconds": "Time that requests spent reading their prompts.",
    "generated_tokens": "Tokens of replies.",
    "draft_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Drafts that the model accepted.",
    "decode_steps": "Passes that requests took part in while decoding.",
}
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """`names` are the operator's model names, so no client can add a series."""

    def __init__(self, names: Collection[str]) -> None:
        self._registry = registry = CollectorRegistry()
        own: Json = {"namespace": "mlx_mtp", "registry": registry}
        counters = {key: Counter(key, text, ["model"], **own) for key, text in _COUNTERS.items()}
        self._counts = {name: {k: c.labels(name) for k, c in counters.items()} for name in names}
        self._requests = Counter("requests", "Ended generations.", ["model", "outcome"], **own)
        self._first_token = Histogram(
            "time_to_first_token_seconds",
            "From a request's arrival, so with any load and wait.",
            ["model"],
            buckets=_SECONDS,
            **own,
        )
        self._running = Gauge("requests_running", "Generations in a batch.", **own)
        self._waiting = Gauge("requests_waiting", "Those that wait for a place or a model.", **own)
        self._loaded = Gauge("model_loaded", "1 if its weights are in memory.", ["model"], **own)
        self._memory = Gauge("memory_bytes", "MLX's memory, and its limit.", ["kind"], **own)

    def count_token(self, name: str, response: Response, arrived: float) -> None:
        counts = self._counts[name]
        counts["generated_tokens"].inc()
        if response.generation_tokens == 1:
            read = response.prompt_tokens - response.cached_tokens
            counts["prompt_tokens"].inc(response.prompt_tokens)
            counts["prompt_cached_tokens"].inc(response.cached_tokens)
            counts["prompt_seconds"].inc(read / response.prompt_tps)
            self._first_token.labels(name).observe(time.monotonic() - arrived)

    def count_request(self, name: str, stats: Stats, outcome: str) -> None:
        counts = self._counts[name]
        counts["draft_tokens"].inc(stats.drafted)
        counts["accepted_tokens"].inc(stats.accepted)
        counts["decode_steps"].inc(stats.cycles)
        self._requests.labels(name, outcome).inc()

    def render(self, status: Json) -> bytes:
        """The gauges are read from what `/status` says."""
        waiting = sum(request["state"] == "waiting" for request in status["requests"])
        self._waiting.set(waiting)
        self._running.set(len(status["requests"]) - waiting)
        for model in status["models"]:
            for name in model["names"]:
                self._loaded.labels(name).set(model["state"] == "loaded")
        for kind, size in status["memory"].items():
            self._memory.labels(kind).set(size)
        return generate_latest(self._registry)
