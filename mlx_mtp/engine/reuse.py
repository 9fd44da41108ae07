"""Where a request's caches come from, and where they go when it ends.

That is a caller's `prompt_cache`, or a prefix cache, or nowhere.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ..cache import MIN_HIT, CacheNote, Caches, DrafterCache, Prefix, PrefixTracker
from ..drafters import Drafter, DraftRequest
from ..errors import MTPError, first_line
from ..models import Hidden, Target
from .options import Options

Snapshots = Mapping[str, DrafterCache]  # by the drafter's name


def copy_prompt_cache(target: Target, cache: list[Any]) -> list[Any]:
    """A copy that is known to come from the same weights, and has the same drafters' caches."""
    notes, copied = target.attachment.cache_notes, deepcopy(cache)
    for layer, own in zip(cache, copied, strict=True):
        if layer in notes:
            notes[own] = notes[layer]
    return copied


class Reuse:
    def __init__(self, target: Target, options: Options) -> None:
        self._target, self._options, self._weights = target, options, target.weights_version
        self.tracker: PrefixTracker | None = None
        self._hidden: Hidden = {}  # of the last token that is reused
        self._inherited: Snapshots = {}

    @property
    def keeps_caches(self) -> bool:
        given = self._options.prompt_cache is not None
        return given or bool(self.tracker and self.tracker.store.keeps_anything)

    def open(self, text: list[int], prompt_size: int) -> Caches:
        """The caches for reading `text`: the prompt, and after a preemption the reply so far."""
        target, options = self._target, self._options
        stock, self.draft_caches = _stock_caches(target, options)
        caches = target.caches(stock)
        self.quantise_at = _quantisation_point(options, caches.length, prompt_size)
        if options.prompt_cache is not None:
            note = target.attachment.cache_notes.get(stock[-1])
            if note and not caches.empty:
                if self._weights and note.weights not in (None, self._weights):
                    raise MTPError(
                        "the model's weights have changed since they filled this prompt_cache; "
                        "make a new one"
                    )
                self._inherited = note.drafters
                self._hidden = note.hidden if note.length == caches.length else {}
        elif options.prefix_cache is not None and self._weights:
            packing = (options.kv_bits, options.kv_group_size) if options.kv_bits else None
            kind = self._weights, packing, self.quantise_at
            store, breakpoints = options.prefix_cache, options.prefix_marks
            if options.images:  # the next question may be about the same images
                breakpoints = [*breakpoints, options.images.spans[-1].end]
            self.tracker = PrefixTracker(store, kind, caches, self._keys(text), breakpoints)
        return caches

    def resume(self, request: DraftRequest, others: Sequence[Prefix]) -> Hidden:
        """Skip what is known, and start the drafters. Returns the last token's states."""
        hidden, inherited = self._hidden, self._inherited
        if self.tracker:
            owners = {name: d.owner for name, d in request.drafters.items() if any(d.cost)}
            request.position, hidden, inherited = self.tracker.resume(others, owners)
        end = request.offset + request.position
        for drafter in request.drafters.values():
            _start(drafter, request, inherited.get(drafter.name), hidden)
        # Caches of drafters that this request lacks are passed on, for a later one that has them.
        spare = (
            (n, cache.until(end)) for n, cache in inherited.items() if n not in request.drafters
        )
        self._inherited = {name: cache.detached() for name, cache in spare if cache}
        return hidden

    def snapshots(self, request: DraftRequest) -> Snapshots:
        own = {
            name: cache for name, d in request.drafters.items() if (cache := d.snapshot(request))
        }
        return {**self._inherited, **own}

    def prefix(self, request: DraftRequest, hidden: Hidden, snapshots: Snapshots) -> Prefix:
        assert self.tracker is not None
        quantised_at = int(self.quantise_at) if request.caches.quantised else 0
        tokens = self._keys(request.known_tokens[: request.position])
        return self.tracker.prefix(tokens, hidden, snapshots, quantised_at)

    def save(self, request: DraftRequest, hidden: Hidden, snapshots: Snapshots) -> None:
        if (given := self._options.prompt_cache) is not None:
            request.caches.settle()
            given[:] = *request.caches.layers, *self.draft_caches
            hidden = {layer: mx.contiguous(states) for layer, states in hidden.items()}
            mx.eval(hidden, [cache.arrays for cache in snapshots.values()])
            note = CacheNote(self._weights, request.caches.length, hidden, snapshots)
            self._target.attachment.cache_notes[request.caches.layers[-1]] = note
        elif self.keeps_caches and self.tracker and request.position >= MIN_HIT:
            self.tracker.store.put(self.prefix(request, hidden, snapshots))

    def _keys(self, tokens: list[int]) -> list[int]:
        """What the prefix cache knows a text by. The ids alone are the same for any image."""
        return self._options.images.cache_keys(tokens) if self._options.images else tokens


def _start(
    drafter: Drafter, request: DraftRequest, cache: DrafterCache | None, hidden: Hidden
) -> None:
    """A head pairs a state with the token after it, so it reads the last reused state again."""
    drafter.start(request)
    again = bool(drafter.layers) and hidden.keys() >= {*drafter.layers}
    cache = cache and cache.until(request.offset + request.position - again)
    if cache and cache.owner is drafter.owner:
        drafter.restore(request, cache)
        if again:
            drafter.update(request, hidden)


def _quantisation_point(options: Options, cached: int, prompt_size: int) -> float:
    """The length at which the KV cache is quantised. The text depends on it, so it is fixed now."""
    if not options.kv_bits:
        return math.inf
    if options.prefix_cache is not None:  # the same whatever part of the prompt is reused
        return max(1, options.quantized_kv_start)
    # As in mlx-lm: the first end of a pass that is far enough on, were the request alone.
    due, step = max(1, options.quantized_kv_start - cached), options.prefill_step_size
    return cached + (
        min(math.ceil(due / step) * step, prompt_size - 1) if due < prompt_size else due
    )


def _stock_caches(target: Target, options: Options) -> tuple[list[Any], list[Any]]:
    """The model's, and a draft model's, which as in mlx-lm may follow them in `prompt_cache`."""
    given = options.prompt_cache
    fresh = make_prompt_cache(target.model, options.max_kv_size)
    if options.kv_bits:
        _check_quantisable(target, options.kv_bits, options)
    if given is None:
        return fresh, []
    draft_model = options.draft_model or target.attachment.draft_model
    extra = len(make_prompt_cache(draft_model)) if draft_model else 0
    if not isinstance(given, list) or len(given) not in (len(fresh), len(fresh) + extra):
        raise MTPError(
            f"prompt_cache is not a list of this model's {len(fresh)} caches; "
            "make it with mlx_lm.models.cache.make_prompt_cache(model)"
        )
    return given[: len(fresh)], given[len(fresh) :]


def _check_quantisable(target: Target, bits: int, options: Options) -> None:
    """Refuse now, not thousands of tokens on. The graph that shows it is never run."""
    caches = target.fresh_caches(options.max_kv_size)
    try:
        caches.quantise(bits, options.kv_group_size)
        target(mx.zeros(1, mx.uint32), caches)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise MTPError(
            f"this model's cache cannot be quantised so ({first_line(error)}); "
            "leave out kv_bits, or try a smaller kv_group_size"
        ) from None
