"""Where a request's caches come from, and where they go when it ends.

That is a caller's `prompt_cache`, or a prefix cache, or nowhere. Which of them it is also decides
where `kv_bits` takes effect.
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
        self.hidden: Hidden = {}  # of the last tokens in the caches
        self._inherited: Snapshots = {}  # what earlier requests' drafters had read
        self._quantised = False

    @property
    def _keeps_caches(self) -> bool:
        given = self._options.prompt_cache is not None
        return given or bool(self.tracker and self.tracker.store.keeps_anything)

    def open(self, text: list[int], prompt_size: int) -> Caches:
        """The caches for reading `text`: the prompt, and after a preemption the reply so far."""
        target, options = self._target, self._options
        stock, self.draft_caches = _stock_caches(target, options)
        caches = target.caches(stock)
        self._quantise_at = _quantisation_point(options, caches.length, prompt_size)
        if options.prompt_cache is not None:
            note = target.attachment.cache_notes.get(stock[-1])
            if note and not caches.empty:
                if self._weights and note.weights not in (None, self._weights):
                    raise MTPError(
                        "the model's weights have changed since they filled this prompt_cache; "
                        "make a new one"
                    )
                self._inherited = note.drafters
                self.hidden = note.hidden if note.length == caches.length else {}
        elif options.prefix_cache is not None and self._weights:
            packing = (options.kv_bits, options.kv_group_size) if options.kv_bits else None
            kind = self._weights, packing, self._quantise_at
            store, breakpoints = options.prefix_cache, options.prefix_marks
            if options.images:  # the next question may be about the same images
                breakpoints = [*breakpoints, options.images.spans[-1].end]
            self.tracker = PrefixTracker(store, kind, caches, self._keys(text), breakpoints)
        return caches

    def resume(self, request: DraftRequest, others: Sequence[Prefix]) -> None:
        """Skip what is known, and start the drafters."""
        inherited = self._inherited
        if self.tracker:
            owners = {name: d.owner for name, d in request.drafters.items() if any(d.cost)}
            request.position, self.hidden, inherited = self.tracker.resume(others, owners)
            self._quantised = request.caches.quantised
        end = request.offset + request.position
        for drafter in request.drafters.values():
            _start(drafter, request, inherited.get(drafter.name), self.hidden)
        # Caches of drafters that this request lacks are passed on, for a later one that has them.
        spare = (
            (n, cache.until(end)) for n, cache in inherited.items() if n not in request.drafters
        )
        self._inherited = {name: cache.detached() for name, cache in spare if cache}

    def room_in_pass(self, request: DraftRequest) -> float:
        """Tokens. Plain decoding quantises the caches between two passes, so none may span that."""
        room = self._quantise_at - request.caches.length
        return room if room > 0 else math.inf

    def room_in_chunk(self, request: DraftRequest) -> float:
        """A chunk of the prompt also ends where the prefix cache wants a snapshot."""
        end = self.tracker.next_breakpoint(request.position) if self.tracker else math.inf
        return min(end - request.position, self.room_in_pass(request))

    def end_chunk(self, request: DraftRequest) -> None:
        self.quantise_if_due(request)
        if self.tracker:
            self.tracker.take_snapshot(request.position, self._last_states())

    def quantise_if_due(self, request: DraftRequest) -> None:
        if request.caches.length >= self._quantise_at and not self._quantised:
            self._quantised = True
            if self.tracker:  # a prompt that parts before this token needs the plain caches
                self._save(request, self.snapshots(request))
            request.caches.quantise(self._options.kv_bits or 0, self._options.kv_group_size)

    def share(self, request: DraftRequest) -> Prefix:
        """The caches as they are now, for another request to go on from."""
        self.quantise_if_due(request)
        return self._prefix(request, self.snapshots(request))

    def close(self, request: DraftRequest, end: int) -> None:
        """If anyone wants the caches, leave them as mlx-lm would after the first `end` tokens."""
        if not self._keeps_caches:
            return
        snapshots = self.snapshots(request)
        self.hidden, request.position = self._last_states(request.position - end), end
        request.caches.cut(request.offset + end)
        if self._options.prompt_cache is not None:
            self.quantise_if_due(request)
        self._save(request, snapshots)

    def snapshots(self, request: DraftRequest) -> Snapshots:
        own = {
            name: cache for name, d in request.drafters.items() if (cache := d.snapshot(request))
        }
        return {**self._inherited, **own}

    def _prefix(self, request: DraftRequest, snapshots: Snapshots) -> Prefix:
        assert self.tracker is not None
        quantised_at = int(self._quantise_at) if request.caches.quantised else 0
        tokens = self._keys(request.known_tokens[: request.position])
        return self.tracker.prefix(tokens, self._last_states(), snapshots, quantised_at)

    def _save(self, request: DraftRequest, snapshots: Snapshots) -> None:
        if (given := self._options.prompt_cache) is not None:
            request.caches.settle()
            given[:] = *request.caches.layers, *self.draft_caches
            hidden = {layer: mx.contiguous(states) for layer, states in self._last_states().items()}
            mx.eval(hidden, [cache.arrays for cache in snapshots.values()])
            note = CacheNote(self._weights, request.caches.length, hidden, snapshots)
            self._target.attachment.cache_notes[request.caches.layers[-1]] = note
        elif self._keeps_caches and self.tracker and request.position >= MIN_HIT:
            self.tracker.store.put(self._prefix(request, snapshots))

    def _last_states(self, skipped: int = 0) -> Hidden:
        """Of the last token, or of the one so far before it."""
        rows = {layer: states.shape[1] - skipped for layer, states in self.hidden.items()}
        return {n: self.hidden[n][:, row - 1 : row] for n, row in rows.items() if row > 0}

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
