"""The target: one view of any mlx-lm model, for the engine and the drafters."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import ArraysCache, RotatingKVCache, make_prompt_cache
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..cache import CacheNote, Caches, DeltaCache, Weights, WindowCache
from ..cache.rollback import leaves
from ..checkpoints import StoredHead
from ..errors import MTPError
from ..estimates import History
from ..kernels import Kernels
from .assistant import Assistant, build_assistant
from .batch import Batch, Forward, Hidden, Segment
from .families import FAMILIES
from .family import Family
from .frozen import FastPath, Frozen, install, is_fused, stock_type
from .head import Head, build_head, quantise_head
from .layers import LAYERS, weight_of
from .mamba import REPLAYABLE
from .merging import merge_projections
from .output import DraftOutput, trimmed_output
from .plain import PLAIN, is_plain, with_head_layer
from .positions import DYNAMIC_ROPES
from .taps import FINAL, output_stage, tapped
from .vlm import DSpark

log = logging.getLogger("mlx_mtp")

WATCH_SHARE = 0.002  # of a generation's time, for seeing whether its model has changed


@dataclass
class Attachment:
    """What `load` keeps on a model, outside its parameters. Shared by all its generations."""

    kernels: Kernels
    fast_path: FastPath
    context_size: int | None = None
    family: Family | None = None
    head: Head | Assistant | None = None
    draft_output: DraftOutput | None = None  # set if the head names the tokens that it drafts
    # The networks of drafters that have a checkpoint of their own, by the drafter's name.
    drafters: dict[str, nn.Module] = field(default_factory=dict)
    whole_output: nn.Module | None = None  # for the head to score, if `lm_head` is split
    why_no_head: str = ""
    draft_model: nn.Module | None = None
    vocabulary: Sequence[str] = ()  # evenly spaced tokens, to tell whether two models share theirs
    check_tokens: Sequence[int] = ()  # the text that the first-use check runs
    folder: Path | None = None  # of the checkpoint, from which its vision tower is read
    vocab_size: int = 0  # found on first use
    tower: Any = None  # for images, once one has come
    origin: Any = None  # how it was loaded, so that another process can load it too

    # What one request leaves to the next.
    history: History = field(default_factory=History)
    warnings: set[str] = field(default_factory=set)  # those given already
    # By the last layer's cache in a caller's `prompt_cache`.
    cache_notes: WeakKeyDictionary[Any, CacheNote] = field(default_factory=WeakKeyDictionary)


def attach(model: nn.Module, kernels: Kernels, context_size: int | None) -> Attachment:
    """Put the model on the kernels."""
    family = FAMILIES.get(type(model))
    model.mtp = Attachment(kernels, put_on_kernels(model, kernels, family), context_size, family)
    return model.mtp


def resident_bytes(model: nn.Module) -> int:
    """Of an attached model's arrays, and its drafters'."""
    own = model.mtp
    leaves: Any = tree_flatten([model, own.head, own.drafters, own.whole_output, own.draft_output])
    arrays = {id(leaf): leaf for _, leaf in leaves if isinstance(leaf, mx.array)}
    drafts = resident_bytes(own.draft_model) if own.draft_model else 0
    return drafts + sum(array.nbytes for array in arrays.values())


def put_on_kernels(
    module: nn.Module, kernels: Kernels, family: Family | None = None, ours: bool = False
) -> FastPath:
    """Route the layers of a model through the kernels, or of a drafter, which is `ours`."""
    for layer in module.modules():
        if isinstance(layer, SwitchLinear | QuantizedSwitchLinear):
            # Gate and up may be slices of one tensor, which every launch would have to copy.
            layer.update(tree_map(mx.contiguous, layer.parameters()))
    if family and kernels.merges:
        merge_projections(module)
    fusers = {**LAYERS, **REPLAYABLE, **DYNAMIC_ROPES, **(family.fusers if family else {})}
    install(module, kernels, fusers, ours)
    return FastPath(kernels, fusers)


def can_take_head(model: nn.Module) -> bool:
    """Whether an attached model has a family. One that suits the plain family joins it now."""
    if model.mtp.family is None and is_plain(model):
        model.mtp.family = PLAIN
    return model.mtp.family is not None


def fitted_head(model: nn.Module, stored: StoredHead) -> tuple[Head | Assistant, Family]:
    """The head with its tensors still lazy, and the family whose layers it has."""
    family, dtype = model.mtp.family, Target(model).dtype
    text = family.text_model(model)
    if family.own_head:
        return family.own_head(text, stored, dtype).eval(), family
    if family.head_layer is None and "fc.weight" not in stored.tensors:
        return build_assistant(text, stored, dtype), family
    family = with_head_layer(family)
    return build_head(family, text, stored, dtype), family


def attach_head(model: nn.Module, stored: StoredHead) -> None:
    """Give its head to a model that `can_take_head`. This empties `stored`."""
    head, family = fitted_head(model, stored)
    target, text = Target(model), family.text_model(model)
    if any(hasattr(module, "bits") for module in text.model.layers[-1].modules()):
        quantise_head(head)
    output = None
    if stored.draft_vocab is not None and isinstance(head, Head):
        ids = stored.draft_vocab
        if ids.ndim != 1 or not ids.size or ids.min() < 0 or ids.max() >= text.args.vocab_size:
            raise stored.misfit("it drafts tokens outside this model's vocabulary")
        output = trimmed_output(target.output_layer, ids, quantise=hasattr(head.fc, "bits"))
    put_on_kernels(head, target.kernels, family, ours=True)
    # One at a time and held by nothing else, each stored tensor is freed once it is converted.
    stored.tensors.clear()
    for parameter in dict(tree_flatten(head.parameters())).values():
        mx.eval(parameter)
    mx.eval(head.state, output)
    if isinstance(head, DSpark):
        model.mtp.drafters.setdefault("block", head)
        model.mtp.why_no_head = "the checkpoint has a block drafter in its place"
    else:
        model.mtp.head, model.mtp.draft_output = head, output


class _View:
    """A state of the model, as the target runs it."""

    def __init__(self, model: nn.Module, frozen: Frozen, family: Family | None) -> None:
        self.frozen, self.model = frozen, model if frozen.root is None else frozen.root
        # If the user's code lies around the layers, the model shows only its logits.
        self.family = family if any("layers" in own for own in frozen.copies) else None
        self.text = self.family.text_model(self.model) if self.family else self.model
        self.output: Any = output_stage(self.text) if self.family else None
        self.fused = [*map(is_fused, self.text.model.layers)] if self.family else [False]


class Target:
    """It runs the model as that was when first used, until `refresh` is called."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(getattr(model, "mtp", None), Attachment):
            why = "the model came from another loader; load it with mlx_mtp.load"
            model.mtp = Attachment(Kernels(), FastPath(Kernels(), DYNAMIC_ROPES), why_no_head=why)
        self.model = model
        self.attachment: Attachment = model.mtp
        self.kernels = self.attachment.kernels
        self._next_refresh = 0.0

    @cached_property
    def _view(self) -> _View:
        frozen = self.attachment.fast_path.frozen(self.model)
        return _View(self.model, frozen, self.attachment.family)

    def refresh(self, only_if_due: bool = False) -> Frozen:
        """Take up any change to the model. Returns the same object for as long as there is none."""
        if not only_if_due or time.perf_counter() >= self._next_refresh:
            began, attachment = time.thread_time(), self.attachment
            frozen = attachment.fast_path.frozen(self.model, evaluated=True)
            self._view = _View(self.model, frozen, attachment.family)
            seconds = (time.thread_time() - began) / WATCH_SHARE
            self._next_refresh = time.perf_counter() + min(seconds, 1)
        return self._view.frozen

    @property
    def has_user_code(self) -> bool:
        return self._view.frozen.has_user_code

    @property
    def shows_states(self) -> bool:
        """Whether a pass gives hidden states, as it does for a known family's own decoder."""
        return self._view.family is not None

    @property
    def weights_version(self) -> Weights | None:
        """The same object for as long as the model is the same. None if that cannot be known."""
        return self._view.frozen.version

    @property
    def vocab_size(self) -> int:
        whole = self.shows_states and getattr(self._view.text, "sharding_group", None) is None
        if whole and (weight := weight_of(self.output_layer)):
            self.attachment.vocab_size = len(weight.matrix)
        if not self.attachment.vocab_size:  # from a graph that is never run: configs vary too much
            logits, _ = self(mx.zeros(1, mx.uint32), self.fresh_caches())
            self.attachment.vocab_size = logits.shape[-1]
        return self.attachment.vocab_size

    def caches(self, stock: list[Any]) -> Caches:
        """Wrap a list of mlx-lm's caches for one generation. Only fused layers take stand-ins."""
        view, family, layers = self._view, self._view.family, list(stock)
        for index, cache in enumerate(stock):
            if family and family.gated_delta and type(cache) is ArraysCache and view.fused[index]:
                layers[index] = DeltaCache(cache, self.kernels)
            # One window's mask serves all sliding layers.
            if family and family.windows and type(cache) is RotatingKVCache and all(view.fused):
                layers[index] = cache if cache.keep else WindowCache(cache)
        recurrent = [own for own in view.frozen.copies if stock_type(own) in REPLAYABLE]
        states = sum(type(cache) is ArraysCache for cache in leaves(stock))
        return Caches(stock, layers, replays=sum(map(is_fused, recurrent)) >= states)

    def warn_once(self, text: str) -> None:
        """Once for this model, however many requests give cause."""
        if text not in self.attachment.warnings:
            self.attachment.warnings.add(text)
            log.warning("%s", text)

    def fresh_caches(self, max_kv_size: int | None = None) -> Caches:
        return self.caches(make_prompt_cache(self.model, max_kv_size))

    def __call__(self, tokens: mx.array, caches: Caches) -> tuple[mx.array, mx.array | None]:
        """One request's `[tokens, vocabulary]` logits, and a known family's final states.

        Both are lazy, so the logits of a prefill chunk cost nothing.
        """
        if not self.shows_states:
            return self._view.model(tokens[None], cache=caches.layers).squeeze(0), None
        hidden = self.states(tokens[None], caches.layers)
        return self.final_logits(hidden).squeeze(0), hidden

    @property
    def packs(self) -> bool:
        """Whether one pass can serve several requests, each with its `Placement`."""
        return all(self._view.fused) and not self.has_user_code

    @property
    def takes_tails(self) -> bool:
        """Whether its attention runs on a `TailCache`, as it does in the layers that heads use."""
        family = self._view.family
        return self.packs and family is not None and family.head_layer is not None

    @cached_property
    def _has_dynamic_rope(self) -> bool:
        return any(stock_type(module) in DYNAMIC_ROPES for module in self._view.frozen.copies)

    def takes_trees(self, caches: Caches) -> bool:
        return self.packs and caches.takes_trees and not self._has_dynamic_rope

    def forward(
        self, segments: Sequence[Segment], layers: Collection[int] = (), logits: bool = True
    ) -> list[Forward]:
        """One pass over the weights for all `segments`, or one for each if the model cannot pack.

        The results are lazy, and have the hidden states of `layers`. Where that has been timed as
        faster, the device starts on the first layers while the later ones are still being built.
        """
        if len(segments) > 1 and not self.packs:
            return [self.forward([segment], layers, logits)[0] for segment in segments]
        if any(segment.placement for segment in segments) and not all(self._view.fused):
            raise MTPError("images need the model's own layers; undo your changes to their code")
        batch = Batch(segments)
        inputs = batch.inputs(self.embed)
        if not self.shows_states:
            scores = self._view.model(batch.tokens[None], cache=batch.caches, **inputs)
            return batch.split(scores, {})
        final, hidden = self._decode(batch.tokens, batch.caches, layers, **inputs)
        return batch.split(self.final_logits(final) if logits else None, hidden)

    def _decode(
        self, tokens: mx.array, caches: list[Any], layers: Collection[int], **inputs: Any
    ) -> tuple[mx.array, Hidden]:
        decoder, hidden = self._view.text.model, Hidden()
        every = self.kernels.submit_every(len(tokens))
        submits = range(every - 1, len(decoder.layers) - 1, every) if every else ()

        def listener(layer: int, states: mx.array) -> None:
            if layer in layers:
                hidden[layer] = states
            if layer in submits:
                mx.async_eval(states)

        if taps := {*layers, *submits} - {FINAL}:
            decoder = tapped(decoder, taps, listener)
        listener(FINAL, final := decoder(tokens[None], cache=caches, **inputs))
        return final, hidden

    def states(self, tokens: mx.array, caches: list[Any]) -> mx.array:
        """What the output layer is given, for `[batch, tokens]` token ids."""
        return self._view.text.model(tokens, cache=caches)

    def final_logits(self, hidden: mx.array) -> mx.array:
        return self._view.output(hidden)

    def embed(self, tokens: mx.array) -> mx.array:
        return self._view.text.model.embed_tokens(tokens[None])

    @property
    def dtype(self) -> mx.Dtype:
        decoder = self._view.text.model
        arrays = dict(tree_flatten([decoder.get("norm", {})])) or dict(tree_flatten(decoder))
        return next(a.dtype for a in arrays.values() if mx.issubdtype(a.dtype, mx.floating))

    @property
    def output_layer(self) -> nn.Module:
        whole = self.attachment.whole_output
        return whole or self._view.text.get("lm_head") or self._view.text.model.embed_tokens

    def logits(self, hidden: mx.array) -> mx.array:
        layer = self.output_layer
        return getattr(layer, "as_linear", layer)(hidden)
