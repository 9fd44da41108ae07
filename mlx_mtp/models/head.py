"""The head of Qwen, GLM and DeepSeek: a decoder layer over the model's state and the next token."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import COPY_ROWS, StoredHead
from .family import Family
from .fitting import Tensors, cast, fill
from .layouts import arranged

# Eight bits cost no measurable acceptance, and make a draft step a small part of a pass.
BITS, GROUP_SIZE = 8, 64
ROUTERS = ("gate", "shared_expert_gate", "centroids")  # small, and their rounding changes a choice

# A head that copies has a row for rare tokens, then one for matches from each of these lengths.
COPY_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)

# GLM and DeepSeek store the same head under other names.
NEXT_TOKEN_PREFIXES = {
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "fc.": "eh_proj.",
    "layers.0.": "",
    "norm.": "shared_head.norm.",
}


class Head(nn.Module):
    """Its parameters are named as in Qwen's checkpoints, less the `mtp.` prefix."""

    def __init__(self, layer: nn.Module, width: int, eps: float) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [layer]
        self.norm = nn.RMSNorm(width, eps)

    def let_copy(self) -> None:
        """Give it `copy_rows`, which score the tokens that the drafter offers from the text."""
        self.setdefault(COPY_ROWS, mx.zeros((1 + len(COPY_LENGTHS), len(self.norm.weight))))

    def mixed(self, states: mx.array) -> mx.array:
        """The input of the output matrix. Only a head with several streams has more to do."""
        return states

    def __call__(
        self, embeddings: mx.array, states: mx.array, cache: Any = None, mask: Any = "causal"
    ) -> mx.array:
        """From the state at `t` and the token at `t + 1`, a state that predicts `t + 2`."""
        parts = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        x = self.fc(mx.concatenate(parts, axis=-1))
        return self.norm(self.layers[0](x, mask if x.shape[1] > 1 else None, cache))


def new_head(family: Family, text: nn.Module, args: Any = None) -> Head:
    """An untrained head for the family's text model. Its layer has the model's sizes, or `args`."""
    assert family.head_layer is not None
    layer = family.head_layer(args or text.args)
    if family.shares_rope:
        attending = [own for own in text.model.layers if "self_attn" in own]
        layer.self_attn.rope = attending[-1].self_attn.rope
    return Head(layer, text.args.hidden_size, text.args.rms_norm_eps)


def build_head(family: Family, text: nn.Module, stored: StoredHead, dtype: mx.Dtype) -> Head:
    """A head with every parameter taken from `stored`, or an error that says what does not fit."""
    if "pre_projection.weight" in stored.tensors:
        raise stored.misfit("it is a Gemma 4 assistant")
    head = new_head(family, text, _with_own_experts(text.args, stored))
    if COPY_ROWS in stored.tensors:
        head.let_copy()
    tensors = arranged(stored, text.args, dtype)
    fill(head, tensors, stored, family.stored_prefixes)
    for name in _raw_norms(family, stored):
        head.load_weights([(name, tensors[name].astype(mx.float32) + 1)], strict=False)
    cast(head, dtype)
    return head.eval()


def _with_own_experts(args: Any, stored: StoredHead) -> Any:
    """Pruning takes experts from a model's layers, and leaves its base's head with all of them."""
    routers = (t for name, t in stored.tensors.items() if name.endswith(".gate.weight") and t.ndim)
    count, args = max(map(len, routers), default=0), copy(args)
    for key in ("num_experts", "n_routed_experts"):
        pruned = 0 < (getattr(args, key, None) or 0) < count
        if pruned and count % (getattr(args, "n_group", None) or 1) == 0:
            setattr(args, key, count)
    return args


def other_readings(family: Family, stored: StoredHead, dtype: mx.Dtype) -> Tensors:
    """For each norm that `build_head` had to guess at, the gain that it did not choose."""
    raw = _raw_norms(family, stored)
    return {
        name: (stored.tensors[name].astype(mx.float32) + (name not in raw)).astype(dtype)
        for name in (family.unshifted_below if stored.shifted is None else ())
    }


def _raw_norms(family: Family, stored: StoredHead) -> set[str]:
    """The norms stored as the gain less 1. Where the files do not tell, their means suggest it."""
    limits = family.unshifted_below
    if stored.shifted is not None:
        return set() if stored.shifted else set(limits)
    raw = {n for n, limit in limits.items() if stored.tensors[n].astype(mx.float32).mean() < limit}
    # The last norm's raw and whole gains overlap between models, so unanimous others outvote it.
    others = raw - {"norm.weight"}
    return set(limits) if len(others) == len(limits) - 1 else raw if others else set()


def quantise_head(head: nn.Module) -> None:
    """Quantise the matrices that are not yet."""

    def fits(path: str, module: nn.Module) -> bool:
        plain = hasattr(module, "to_quantized") and path.rpartition(".")[2] not in ROUTERS
        return plain and module.weight.shape[-1] % GROUP_SIZE == 0

    nn.quantize(head, GROUP_SIZE, BITS, class_predicate=fits)
    head.eval()
