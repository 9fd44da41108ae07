"""The models that the operator has listed, and the memory that they share.

A model loads when a request first needs it, and the least recently used idle one unloads when
memory is short. The event loop claims models, and only the model's thread loads and unloads them.
"""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock, Thread

import mlx.core as mx

from ..chat import Engine
from ..engine import Scheduler
from ..errors import MTPError, first_line
from ..files import readable_size
from ..presets import Preset
from .failures import Failure
from .job import Job
from .planner import Planner

log = logging.getLogger(__name__)

LOAD_MARGIN = 1.25  # times the weights, so that a model has room for its drafter and a request


@dataclass(frozen=True)
class ModelSource:
    """One set of weights, and the presets that it answers for."""

    path: str
    presets: Sequence[Preset]
    fetch: Callable[[], int]  # downloads the weights if need be, and returns their size
    load: Callable[[int], tuple[Engine, list[Preset]]]  # takes the limit for MLX's memory


@dataclass
class Loaded:
    planner: Planner
    scheduler: Scheduler
    weight_bytes: int

    @property
    def engine(self) -> Engine:
        return self.planner.engine

    @property
    def bytes_in_use(self) -> int:
        """Of the weights and the running requests, which no other model can take."""
        return self.weight_bytes + self.engine.memory.needed(self.scheduler.running)


class Model:
    def __init__(self, source: ModelSource) -> None:
        self.source, self.name = source, source.presets[0].name
        self.loaded: Loaded | None = None
        self.size: Future[int] | None = None  # set from the first request until the load ends
        self.load_error: str | None = None  # why the last load failed
        self.jobs: list[Job] = []
        self.last_used = 0.0

    @property
    def idle(self) -> bool:
        busy = self.loaded and self.loaded.scheduler.busy
        return not busy and all(job.ended for job in self.jobs)

    def require(self) -> Loaded:
        """For a job that has been granted this model."""
        if loaded := self.loaded:
            return loaded
        raise Failure(499, "the client left")


class ModelPool:
    """`limit` is for all that the models hold, and `cache_bytes` for all their prefix caches."""

    def __init__(
        self,
        sources: Sequence[ModelSource],
        limit: int,
        cache_bytes: int,
        max_models: int,
        parallel: int,
        thinking_budget: int,
    ) -> None:
        self.models = [*map(Model, sources)]
        self.names = {p.name: (model, p) for model in self.models for p in model.source.presets}
        self.limit, self.parallel, self._thinking_budget = limit, parallel, thinking_budget
        self._cache_bytes, self._max_models = cache_bytes, max_models or len(sources)
        self.claims: list[tuple[Model, Job]] = []  # that wait for a model, the oldest first
        # While a load or a step waits for memory, no claim is granted, or it could wait for ever.
        self._load_waits = self.step_waits = False
        self._lock = Lock()  # so that no model unloads as a job is given it
        if len(self.models) == 1:
            self._load(self.models[0])

    def find(self, name: str | None) -> tuple[Model, Preset]:
        """The first answers a request that names none. Its preset is as it was before the load."""
        # With one there is nothing to mistake, and clients of llama-server send any name.
        if not name or len(self.names) == 1:
            return next(iter(self.names.values()))
        if name not in self.names:
            message = f"there is no model {name[:100]!r}; use one of {', '.join(self.names)}"
            raise Failure(404, message, "model_not_found", "model")
        return self.names[name]

    @property
    def may_see_images(self) -> bool:
        """Of a model that is not loaded, it is not known."""
        loaded = self.loaded()
        return len(loaded) < len(self.models) or any(each.engine.sees_images for _, each in loaded)

    def state(self, model: Model) -> str:
        wanted = any(claimed is model for claimed, _ in [*self.claims])
        return "loaded" if model.loaded else "loading" if wanted else "unloaded"

    def claim(self, model: Model, job: Job) -> bool:
        """Whether the job has its model now. If not, it is left to `serve_claims`."""
        with self._lock:
            if model.loaded and not (self._load_waits or self.step_waits):
                self._grant(model, job)
                return True
            self.claims.append((model, job))
            return False

    def loaded(self) -> list[tuple[Model, Loaded]]:
        """The least recently used first."""
        pairs = [(model, loaded) for model in self.models if (loaded := model.loaded)]
        return sorted(pairs, key=lambda pair: pair[0].last_used)

    def serve_claims(self) -> None:
        """Grant the claims in their order. Those whose weights are still on their way can wait."""
        if self.step_waits:
            return
        for model, job in list(self.claims):
            if not (job.ended or model.loaded):
                model.size = model.size or _in_background(model.source.fetch)
                if not model.size.done():
                    continue
                if not self._try_load(model, model.size):
                    self._load_waits = True
                    return
            with self._lock:
                self.claims.remove((model, job))
                if not job.ended:
                    self._grant(model, job)
        self._load_waits = False

    def make_way(self, model: Model) -> bool:
        """Call before the model's step. Returns False if it must wait for another's requests."""
        own = model.require()
        memory, scheduler = own.engine.memory, own.scheduler
        memory.reserved = 0
        if len(self.loaded()) == 1:
            return True
        requests = [*scheduler.running, *scheduler.waiting][: self.parallel]
        least, wanted = (own.weight_bytes + memory.needed(r) for r in (requests[:1], requests))
        if not self._free(model, least, wanted):
            return False
        memory.reserved = sum(other.bytes_in_use for m, other in self.loaded() if m is not model)
        return True

    def _grant(self, model: Model, job: Job) -> None:
        model.jobs = [*(other for other in model.jobs if not other.ended), job]
        model.last_used = time.monotonic()
        job.grant()

    def _try_load(self, model: Model, fetched: Future[int]) -> bool:
        """Returns False if it must wait for memory. A failure ends the requests for this model."""
        try:
            if (size := fetched.result()) >= self.limit:
                raise MTPError(
                    f"its weights take {readable_size(size)}, and {readable_size(self.limit)} may "
                    "be used; choose a smaller model, or raise --memory-limit"
                )
            needed = min(self.limit, int(size * LOAD_MARGIN))
            if not self._free(model, needed, needed):
                return False
            self._load(model)
        except Exception as error:
            if not isinstance(error, MTPError):
                log.error("%s did not load.", model.name, exc_info=error)
            model.load_error = first_line(error)
            message = f"{model.name} did not load: {model.load_error}"
            for job in [job for wanted, job in self.claims if wanted is model]:
                job.fail(Failure(500, message, "model_not_loaded", "model"))
        model.size = None
        _release_memory()
        return True

    def _load(self, model: Model) -> None:
        began, others = time.monotonic(), mx.get_active_memory() if self.loaded() else 0
        # Its budget is what it would have alone, since the other models can make way for it.
        engine, presets = model.source.load(self.limit + others)
        planner = Planner(engine, {each.name: each for each in presets}, self._thinking_budget)
        weights = self.limit - engine.memory.free
        model.loaded = Loaded(planner, engine.scheduler(self.parallel), weights)
        model.load_error = None
        log.info("Loaded %s in %.1f s.", model.source.path, time.monotonic() - began)
        log.info(
            "  Memory: %s of weights, %s for requests, of which %s for the prefix cache",
            *map(readable_size, (weights, engine.memory.free, engine.cache.max_bytes)),
        )
        for preset in presets:
            log.info("  %s: %s", preset.name, engine.describe(preset))

    def _free(self, model: Model, least: int, wanted: int) -> bool:
        """Free up to `wanted` bytes for the model, unless not even the `least` can be had."""
        with self._lock:
            others = {m: loaded.bytes_in_use for m, loaded in self.loaded() if m is not model}
            idle = [other for other in others if other.idle]
            busy = [size for other, size in others.items() if other not in idle]
            if sum(busy) + least > self.limit or len(busy) >= self._max_models:
                return False
            unloaded = False
            for other in idle:
                if sum(others.values()) + wanted > self.limit or len(others) >= self._max_models:
                    self._unload(other, model)
                    del others[other]
                    unloaded = True
        spare = min(self._cache_bytes, self.limit - sum(others.values()) - wanted)
        for other, loaded in reversed(self.loaded()):
            if other is not model:  # whose scheduler knows which prefixes it is about to use
                loaded.engine.cache.shrink(spare)
            spare = max(0, spare - loaded.engine.cache.nbytes)
        if unloaded:
            _release_memory()
        return True

    def _unload(self, model: Model, needy: Model) -> None:
        loaded, model.loaded, model.jobs = model.require(), None, []
        loaded.scheduler.close()
        loaded.engine.cache.shrink(0)  # a reply that is still being sent refers to this cache
        log.info("Unloaded %s, to make room for %s.", model.source.path, needy.name)


def _release_memory() -> None:
    gc.collect()  # a model has cycles
    mx.clear_cache()


def _in_background(work: Callable[[], int]) -> Future[int]:
    """An executor's thread would keep the server from stopping until a download has ended."""
    future: Future[int] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, name="fetch", daemon=True).start()
    return future
