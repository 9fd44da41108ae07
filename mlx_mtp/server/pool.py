"""The models that the operator has listed, and the memory that they share.

A model loads when a request first needs it, and the least recently used idle one unloads when
memory is short. The event loop claims models, and the model's thread decides what loads and
unloads. Downloads and loads run on other threads, so that the loaded models go on answering.
"""

import gc
import logging
import math
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import NamedTuple

from ..background import in_background
from ..chat import Engine
from ..engine import Scheduler
from ..errors import MTPError, first_line
from ..files import readable_size
from ..machine import release_memory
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
    load: Callable[[int], tuple[Engine, list[Preset]]]  # takes the limit for its memory
    check: Callable[[], None] = lambda: None  # raises what a load would, and reads no weights


@dataclass
class Loaded:
    planner: Planner
    scheduler: Scheduler
    limit: int

    @property
    def engine(self) -> Engine:
        return self.planner.engine

    @property
    def weight_bytes(self) -> int:
        return self.limit - self.engine.memory.free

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
        self.bytes = 0  # of its weights, when it was last loaded

    @property
    def idle(self) -> bool:
        busy = self.loaded and self.loaded.scheduler.busy
        return not busy and all(job.ended for job in self.jobs)

    def require(self) -> Loaded:
        """For a job that has been granted this model."""
        if loaded := self.loaded:
            return loaded
        raise Failure(499, "the client left")


class Load(NamedTuple):
    model: Model
    size: int  # the memory that is kept for it
    result: Future[Loaded]
    displaced: list[Model]  # those that were unloaded for it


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
        self.loading: Load | None = None
        self._displaced: list[Model] = []  # by a load that then failed
        # While a load or a step waits for memory, later claims wait too, or it could wait for ever.
        self._load_waits_since, self.step_waits = math.inf, False
        self._lock = Lock()  # so that no model unloads as a job is given it
        if len(self.models) == 1:
            self.models[0].loaded = self._load(self.models[0])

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

    @property
    def busy(self) -> bool:
        return bool(self.claims or self.loading or self._displaced)

    def state(self, model: Model) -> str:
        wanted = any(claimed is model for claimed, _ in [*self.claims])
        wanted = wanted or bool((load := self.loading) and load.model is model)
        return "loaded" if model.loaded else "loading" if wanted else "unloaded"

    def claim(self, model: Model, job: Job) -> bool:
        """Whether the job has its model now. If not, it is left to `serve_claims`."""
        with self._lock:
            # A load that waits cannot begin before the jobs that are older than it have ended.
            oldest = min((own.arrived for own in model.jobs if not own.ended), default=math.inf)
            if model.loaded and oldest <= self._load_waits_since and not self.step_waits:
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
        if self.loading and self.loading.result.done():
            self._finish(self.loading)
        self._unload_surplus()
        if self.step_waits:
            return
        for model, job in list(self.claims):
            if not (job.ended or model.loaded or self._advance(model)):
                self._load_waits_since = job.arrived
                return
            if job.ended or model.loaded:
                self._settle(model, job)
        self._load_waits_since = math.inf
        if self._displaced and not (self.claims or self.loading):
            model = self._displaced.pop()
            if not model.loaded and model.bytes + self._bytes_in_use() <= self.limit:
                self._start_load(model, model.bytes, [])

    def make_way(self, model: Model) -> bool:
        """Call before the model's step. Returns False if it must wait for another's requests."""
        own = model.require()
        memory, scheduler = own.engine.memory, own.scheduler
        memory.reserved = 0
        if len(self.loaded()) == 1 and not self.loading:
            return True
        requests = [*scheduler.running, *scheduler.waiting]
        least, wanted = (own.weight_bytes + memory.needed(r) for r in (requests[:1], requests))
        if not self._free(model, least, wanted):
            return False
        memory.reserved = self._bytes_in_use() - own.bytes_in_use
        return True

    def _bytes_in_use(self) -> int:
        arriving = self.loading.size if self.loading else 0
        return arriving + sum(loaded.bytes_in_use for _, loaded in self.loaded())

    def _settle(self, model: Model, job: Job) -> None:
        with self._lock:
            self.claims.remove((model, job))
            if not job.ended:
                self._grant(model, job)

    def _grant(self, model: Model, job: Job) -> None:
        model.jobs = [*(other for other in model.jobs if not other.ended), job]
        model.last_used = time.monotonic()
        job.grant()

    def _advance(self, model: Model) -> bool:
        """Take the next step towards loading it. Returns False if it must wait for busy models."""
        if not model.size:
            model.size = in_background(partial(_fetch, model, self.limit - self._bytes_in_use()))
        if self.loading or not model.size.done():
            return True
        try:
            if (size := model.size.result()) >= self.limit:
                raise MTPError(
                    f"its weights take {readable_size(size)}, and {readable_size(self.limit)} may "
                    "be used; choose a smaller model, or raise --memory-limit"
                )
        except Exception as error:
            self._fail(model, error)
            return True
        before = [other for other, _ in self.loaded()]
        needed = min(self.limit, int(size * LOAD_MARGIN))
        busy = sum(not other.idle for other in before)
        if busy >= self._max_models or not self._free(model, needed, needed):
            return False
        self._start_load(model, needed, [other for other in before if not other.loaded])
        return True

    def _start_load(self, model: Model, size: int, displaced: list[Model]) -> None:
        result = in_background(partial(self._load, model), computes=True)
        self.loading = Load(model, size, result, displaced)

    def _finish(self, load: Load) -> None:
        model = load.model
        if error := load.result.exception():
            self.loading, self._displaced = None, load.displaced
            self._fail(model, error)
            return
        model.loaded, model.size, model.load_error = load.result.result(), None, None
        model.last_used, self.loading = time.monotonic(), None
        self._unload_surplus(keep=model)
        release_memory()
        for job in [job for wanted, job in [*self.claims] if wanted is model]:
            self._settle(model, job)

    def _fail(self, model: Model, error: BaseException) -> None:
        if not isinstance(error, MTPError):
            log.error("%s did not load.", model.name, exc_info=error)
        model.size, model.load_error = None, first_line(error)
        message = f"{model.name} did not load: {model.load_error}"
        for job in [job for wanted, job in [*self.claims] if wanted is model]:
            job.fail(Failure(500, message, "model_not_loaded", "model"))
        traceback.clear_frames(error.__traceback__)  # which hold what it had read
        _collect()

    def _load(self, model: Model) -> Loaded:
        began = time.monotonic()
        # Its budget is what it would have alone, since the other models can make way for it.
        engine, presets = model.source.load(self.limit)
        planner = Planner(engine, {each.name: each for each in presets}, self._thinking_budget)
        # One request's choices may take all places, and each other request then gets one more.
        loaded = Loaded(planner, engine.scheduler(2 * self.parallel - 1), self.limit)
        model.bytes = weights = loaded.weight_bytes
        log.info("Loaded %s in %.1f s.", model.source.path, time.monotonic() - began)
        log.info(
            "  Memory: %s of weights, %s for requests, of which %s for the prefix cache",
            *map(readable_size, (weights, engine.memory.free, engine.cache.max_bytes)),
        )
        for preset in presets:
            log.info("  %s: %s", preset.name, engine.describe(preset))
        return loaded

    def _free(self, model: Model, least: int, wanted: int) -> bool:
        """Free up to `wanted` bytes for the model, unless not even the `least` can be had."""
        with self._lock:
            others = {m: loaded.bytes_in_use for m, loaded in self.loaded() if m is not model}
            idle = [other for other in others if other.idle]
            limit = self.limit - (self.loading.size if self.loading else 0)
            if sum(size for other, size in others.items() if other not in idle) + least > limit:
                return False
            unloaded = False
            for other in idle:
                if sum(others.values()) + wanted > limit:
                    self._unload(other, f"to make room for {model.name}")
                    del others[other]
                    unloaded = True
        spare = min(self._cache_bytes, limit - sum(others.values()) - wanted)
        for other, loaded in reversed(self.loaded()):
            if other is not model:  # whose scheduler knows which prefixes it is about to use
                loaded.engine.cache.shrink(spare)
            spare = max(0, spare - loaded.engine.cache.nbytes)
        if unloaded:
            _collect()
        return True

    def _unload_surplus(self, keep: Model | None = None) -> None:
        """`max_models` is enforced after a load, so that one that fails costs no other model."""
        while len(models := [model for model, _ in self.loaded()]) > self._max_models:
            with self._lock:
                if not (idle := [model for model in models if model.idle and model is not keep]):
                    return
                self._unload(idle[0], "to keep to --models-max")
            _collect()

    def _unload(self, model: Model, why: str) -> None:
        loaded, model.loaded, model.jobs = model.require(), None, []
        loaded.scheduler.close()
        loaded.engine.cache.shrink(0)  # a reply that is still being sent refers to this cache
        log.info("Unloaded %s, %s.", model.source.path, why)


def _fetch(model: Model, spare: int) -> int:
    """If others would have to unload for it, its files are checked first."""
    if (size := model.source.fetch()) * LOAD_MARGIN > spare:
        model.source.check()
    return size


def _collect() -> None:
    gc.collect()  # a model has cycles
    release_memory()
