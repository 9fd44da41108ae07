"""One request's caches: what they hold, where that came from, and where it goes afterwards."""

import math
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ..cache import MIN_HIT, DrafterCache, Prefix, PrefixTracker
from ..drafters import Drafter
from ..errors import MTPError, first_line
from ..models import Hidden, Segment, Target
from .options import Options


@dataclass
class _PromptCaches:
    """Beside each caller's `prompt_cache`, found by its last layer: what mlx-lm's list lacks."""

    notes: WeakKeyDictionary[Any, tuple[object, Mapping[str, DrafterCache]]] = field(
        default_factory=WeakKeyDictionary
    )


def copy_prompt_cache(target: Target, cache: list[Any]) -> list[Any]:
    """A copy that is known to come from the same weights, and has the same drafters' caches."""
    notes, copied = target.attachment.shared(_PromptCaches).notes, deepcopy(cache)
    for layer, own in zip(cache, copied, strict=True):
        if layer in notes:
            notes[own] = notes[layer]
    return copied


class Context:
    """A token of the open pass stays in the caches only if it is committed before the next."""

    def __init__(self, target: Target, text: list[int], options: Options, prompt_size: int) -> None:
        """`text` is to be read: the prompt, and after a preemption the reply so far."""
        self._options, self.frozen_model = options, target.refresh(only_if_due=True)
        stock, self.draft_caches = _stock_caches(target, options)
        self.caches = target.caches(stock)
        self.start = self.caches.length  # what the caller's prompt_cache held already
        self.tokens = text[:-1]  # all that is committed or is to be prefilled
        self.position = 0  # how many of them the closed passes hold
        self.drafters: Collection[Drafter] = ()
        self.hidden: Hidden = {}  # of the open pass
        self._committed = 0  # tokens of the open pass
        self._last_hidden: tuple[Hidden, int] = {}, 0  # the last closed pass's, and its length
        self._inherited: Mapping[str, DrafterCache] = {}
        self._quantise_at = self._pending_at = _quantisation_point(options, self.start, prompt_size)
        self.tracker: PrefixTracker | None = None
        self._notes = target.attachment.shared(_PromptCaches).notes
        if options.prompt_cache is not None:
            self._weights = target.weights_version
            filled_by, self._inherited = self._notes.get(stock[-1], (None, {}))
            if self._weights and filled_by not in (None, self._weights) and not self.caches.empty:
                raise MTPError(
                    "the model's weights have changed since they filled this prompt_cache; "
                    "make a new one"
                )
        elif options.prefix_cache is not None and target.weights_version:
            packing = (options.kv_bits, options.kv_group_size) if options.kv_bits else None
            kind = target.weights_version, packing, self._quantise_at
            store, breakpoints = options.prefix_cache, options.prefix_marks
            if options.images:  # the next question may be about the same images
                breakpoints = [*breakpoints, options.images.spans[-1].end]
            self.tracker = PrefixTracker(store, kind, self.caches, self._keys(text), breakpoints)

    def resume(self, following: int, others: Sequence[Prefix]) -> None:
        """Take what is known of the text from the prefix cache, or from running requests."""
        hidden: Hidden = {}
        if self.tracker:
            owners = {name: cache.owner for name, cache in self._snapshots().items()}
            self.position, hidden, self._inherited = self.tracker.resume(others, owners)
            self._last_hidden = hidden, 1
        for drafter in self.drafters:
            # A snapshot's last states wait for the token after them, which only this prompt has.
            pairs = bool(drafter.layers) and hidden.keys() >= set(drafter.layers)
            position = self.start + self.position - pairs
            cache = self._inherited.get(drafter.name)
            drafter.restore(cache.until(position) if cache else None, position)
            if pairs:
                drafter.prefill(hidden, [*self.tokens[self.position :], following][:1])
        # Caches of drafters that this request lacks are passed on, for a later one that has them.
        own, end = {drafter.name for drafter in self.drafters}, self.start + self.position
        others_caches = ((n, c.until(end)) for n, c in self._inherited.items() if n not in own)
        self._inherited = {name: cache.detached() for name, cache in others_caches if cache}
        if self.tracker and self.caches.quantised:
            self._pending_at = math.inf
        elif self.position:
            self._quantise_if_due()

    @property
    def prefill_left(self) -> int:
        return len(self.tokens) - self.position - self._committed

    def next_chunk(self, limit: int) -> int:
        """The size of the prefill's next chunk, which ends at any breakpoint on its way."""
        ends = [len(self.tokens), self.position + min(limit, self._options.prefill_step_size)]
        if (quantising := self._pending_at - self.start) > self.position:
            ends.append(quantising)  # type: ignore[arg-type]
        breakpoint_ = self.tracker.next_breakpoint(self.position) if self.tracker else math.inf
        end, images = int(min(*ends, breakpoint_)), self._options.images
        return (images.chunk_end(self.position, end) if images else end) - self.position

    def max_drafts(self) -> float:
        """Plain decoding quantises the cache between two given tokens, so no pass may span them."""
        room = self._pending_at - (self.start + len(self.tokens) + 1)
        return room if room >= 0 else math.inf

    def begin_pass(self, tokens: mx.array, provisional: bool, needs_logits: bool) -> Segment:
        self.end_pass()
        self.caches.begin(len(tokens), provisional)
        segment, images = Segment(tokens, self.caches, needs_logits), self._options.images
        return images.overlay(segment, self.position) if images else segment

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        self._committed += 1

    def commit_chunk(self, size: int, following: int) -> None:
        """Wait for a chunk of the prompt, and let the drafters read it."""
        self._committed, start = size, self.position
        self.caches.evaluate(by_layer=size > 64)
        mx.async_eval([*self.hidden.values()])
        after = self.tokens[start + 1 : start + size + 1]
        for drafter in self.drafters:
            drafter.prefill(self.hidden, [*after, following][:size])
        self.end_pass()
        if self.tracker:
            self.tracker.take_snapshot(self.position, self._last_states())

    def end_pass(self) -> None:
        self.caches.commit(self._committed)
        if committed := self._committed:
            self.position, self._committed = self.position + committed, 0
            self._last_hidden = self.hidden, committed
            self._quantise_if_due()

    def follow(self, target: Target, frozen_model: Any) -> None:
        """Go on with a model that has changed, without drafts, and store nothing for others."""
        self.end_pass()
        self.caches.settle()
        self.frozen_model, self.caches = frozen_model, target.caches(self.caches.layers)
        self.drafters, self.tracker = (), None

    def prefix(self) -> Prefix:
        """The caches as they are now, for another request to go on from. Call between steps."""
        assert self.tracker is not None
        self.end_pass()
        quantised_at = int(self._quantise_at) if self.caches.quantised else 0
        tokens = self._keys(self.tokens[: self.position])
        return self.tracker.prefix(tokens, self._last_states(), self._snapshots(), quantised_at)

    def close(self, sound: bool) -> None:
        """Leave the caller's caches as mlx-lm would after the last token committed.

        What is not `sound`, as after a failure of the device, is kept from the prefix cache.
        """
        if self._options.images:
            self._options.images.close()
        if not sound:
            self.tracker = None
        if self._options.prompt_cache is not None:
            self.end_pass()
            self.caches.settle()
            for drafter in self.drafters:
                drafter.close(self.tokens[: self.position])
            self._options.prompt_cache[:] = *self.caches.layers, *self.draft_caches
            snapshots = self._snapshots()
            mx.eval([cache.arrays for cache in snapshots.values()])
            self._notes[self.caches.layers[-1]] = self._weights, snapshots
        elif self.tracker and self.tracker.store.keeps_anything:
            self.end_pass()
            self._save()

    def _keys(self, tokens: list[int]) -> list[int]:
        """What the prefix cache knows a text by. The ids alone are the same for any image."""
        return self._options.images.cache_keys(tokens) if self._options.images else tokens

    def _save(self) -> None:
        if self.tracker and self.tracker.store.keeps_anything and self.position >= MIN_HIT:
            self.tracker.store.put(self.prefix())

    def _snapshots(self) -> dict[str, DrafterCache]:
        own = {drafter.name: cache for drafter in self.drafters if (cache := drafter.snapshot())}
        return {**self._inherited, **own}

    def _last_states(self) -> Hidden:
        hidden, length = self._last_hidden
        return {layer: states[:, length - 1 : length] for layer, states in hidden.items()}

    def _quantise_if_due(self) -> None:
        if self.start + self.position >= self._pending_at:
            self._pending_at = math.inf
            self._save()  # a prompt that parts before this token needs the plain cache
            self.caches.quantise(self._options.kv_bits or 0, self._options.kv_group_size)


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
        caches.begin(1, provisional=False)
        target(mx.zeros(1, mx.uint32), caches)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise MTPError(
            f"this model's cache cannot be quantised so ({first_line(error)}); "
            "leave out kv_bits, or try a smaller kv_group_size"
        ) from None
