"""The target: one view of any mlx-lm model, for the loop and the drafters."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.base import gather_last_axis
from mlx_lm.models.cache import ArraysCache, RotatingKVCache, make_prompt_cache

from ..checkpoints import StoredHead
from ..kernels import Kernels
from .assistant import Assistant, build_assistant
from .caches import Caches
from .delta_cache import DeltaCache
from .experts import EXPERTS
from .families import FAMILIES
from .family import Family
from .head import Head, build_head, quantise_head
from .layers import install
from .output import DraftOutput, trimmed_output
from .plain import PLAIN, is_plain, with_head_layer
from .window_cache import WindowCache


@dataclass
class Attachment:
    """What `load` keeps on a model, outside its parameters. Shared by all its generations."""

    kernels: Kernels
    context_size: int | None = None
    family: Family | None = None
    head: Head | Assistant | None = None
    draft_output: DraftOutput | None = None  # set if the head names the tokens that it drafts
    whole_output: nn.Module | None = None  # for the head to score, if `lm_head` is split
    why_no_head: str = ""
    vocab_size: int = 0  # found on first use
    learnt: dict[str, Any] = field(default_factory=dict)  # what one generation leaves to the next


def attach(model: nn.Module, kernels: Kernels, context_size: int | None) -> Attachment:
    """Put the model on the kernels."""
    family = FAMILIES.get(type(model))
    put_on_kernels(model, kernels, family)
    model.mtp = Attachment(kernels, context_size, family)
    return model.mtp


def put_on_kernels(module: nn.Module, kernels: Kernels, family: Family | None) -> None:
    """Route the layers of a model, or of its head, through the kernels."""
    install(module, kernels, {**EXPERTS, **(family.subclasses if family else {})})


def can_take_head(model: nn.Module) -> bool:
    """Whether an attached model has a family. One that suits the plain family joins it now."""
    if model.mtp.family is None and is_plain(model):
        model.mtp.family = PLAIN
    return model.mtp.family is not None


def attach_head(model: nn.Module, stored: StoredHead) -> None:
    """Give its head to a model that `can_take_head`. This empties `stored`."""
    family, target = model.mtp.family, Target(model)
    text = family.text_model(model)
    head: Head | Assistant
    if family.head_layer is None and "fc.weight" not in stored.tensors:
        head = build_assistant(text, stored, target.dtype)
    else:
        family = with_head_layer(family)
        head = build_head(family, text.args, stored, target.dtype)
    if any(hasattr(module, "bits") for module in text.model.layers[-1].modules()):
        quantise_head(head)
    output = None
    if stored.draft_vocab is not None and isinstance(head, Head):
        ids = stored.draft_vocab
        if ids.ndim != 1 or not ids.size or ids.min() < 0 or ids.max() >= text.args.vocab_size:
            raise stored.misfit("it drafts tokens outside this model's vocabulary")
        output = trimmed_output(target.output_layer, ids, quantise=hasattr(head.fc, "bits"))
    put_on_kernels(head, target.kernels, family)
    # One at a time and held by nothing else, each stored tensor is freed once it is converted.
    stored.tensors.clear()
    for parameter in dict(tree_flatten(head.parameters())).values():
        mx.eval(parameter)
    mx.eval(head.state, output)
    model.mtp.head, model.mtp.draft_output = head, output


class Target:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(getattr(model, "mtp", None), Attachment):
            why = "the model came from another loader; load it with mlx_mtp.load"
            model.mtp = Attachment(Kernels(), why_no_head=why)
        self.model = model
        self.attachment: Attachment = model.mtp
        self.kernels = self.attachment.kernels
        self._family = self.attachment.family
        self._text = self._family.text_model(model) if self._family else model
        self._output_group = getattr(self._text, "sharding_group", None)

    @property
    def vocab_size(self) -> int:
        if not self.attachment.vocab_size:  # from a graph that is never run: configs vary too much
            logits, _ = self(mx.zeros(1, mx.uint32), self.fresh_caches())
            self.attachment.vocab_size = logits.shape[-1]
        return self.attachment.vocab_size

    def caches(self, stock: list[Any]) -> Caches:
        """Wrap a list of mlx-lm's caches for one generation."""
        return Caches(stock, [self._wrapped(cache) for cache in stock])

    def fresh_caches(self, max_kv_size: int | None = None) -> Caches:
        return self.caches(make_prompt_cache(self.model, max_kv_size))

    def _wrapped(self, cache: Any) -> Any:
        family = self._family
        if family and family.gated_delta and type(cache) is ArraysCache:
            return DeltaCache(cache, self.kernels)
        if family and family.windows and type(cache) is RotatingKVCache and not cache.keep:
            return WindowCache(cache)
        return cache

    def __call__(self, tokens: mx.array, caches: Caches) -> tuple[mx.array, mx.array | None]:
        """Logits of shape `(rows, vocabulary)`, and in a known family the states behind them.

        Both are lazy, so the logits of a prefill chunk cost nothing.
        """
        if self._family is None:
            return self.model(tokens[None], cache=caches.layers).squeeze(0), None
        hidden = self.states(tokens[None], caches.layers)
        return self.final_logits(hidden.squeeze(0)), hidden

    def states(self, tokens: mx.array, caches: list[Any]) -> mx.array:
        """What the output layer is given, for a batch of rows of tokens."""
        return self._text.model(tokens, cache=caches)

    def final_logits(self, hidden: mx.array) -> mx.array:
        assert self._family is not None
        if self._output_group is None:
            logits = self.logits(hidden)
        else:
            logits = gather_last_axis(self._text.lm_head(hidden), self._output_group)
        return self._family.final_logits(self._text, logits)

    def embed(self, tokens: mx.array) -> mx.array:
        return self._text.model.embed_tokens(tokens[None])

    @property
    def dtype(self) -> mx.Dtype:
        return self._text.model.norm.weight.dtype

    @property
    def output_layer(self) -> nn.Module:
        whole = self.attachment.whole_output
        return whole or self._text.get("lm_head") or self._text.model.embed_tokens

    def logits(self, hidden: mx.array) -> mx.array:
        layer = self.output_layer
        return getattr(layer, "as_linear", layer)(hidden)
