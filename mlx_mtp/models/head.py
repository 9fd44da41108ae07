"""The head of Qwen, GLM and DeepSeek: a decoder layer over the model's state and the next token."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import COPY_ROWS, StoredHead
from .family import Family
from .fitting import cast, fill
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

    def __call__(
        self, embeddings: mx.array, states: mx.array, cache: Any = None, mask: Any = "causal"
    ) -> mx.array:
        """From the state at `t` and the token at `t + 1`, a state that predicts `t + 2`."""
        parts = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        x = self.fc(mx.concatenate(parts, axis=-1))
        return self.norm(self.layers[0](x, mask if x.shape[1] > 1 else None, cache))


def new_head(family: Family, args: Any) -> Head:
    assert family.head_layer is not None
    return Head(family.head_layer(args), args.hidden_size, args.rms_norm_eps)


def build_head(family: Family, args: Any, stored: StoredHead, dtype: mx.Dtype) -> Head:
    """A head with every parameter taken from `stored`, or an error that says what does not fit."""
    if "pre_projection.weight" in stored.tensors:
        raise stored.misfit("it is a Gemma 4 assistant")
    head = new_head(family, args)
    if COPY_ROWS in stored.tensors:
        head.let_copy()
    tensors = arranged(stored, args, dtype)
    fill(head, tensors, stored, family.stored_prefixes)
    for name, limit in family.unshifted_below.items():
        gain = tensors[name].astype(mx.float32)
        shifted = float(gain.mean()) >= limit if stored.shifted is None else stored.shifted
        head.load_weights([(name, gain if shifted else gain + 1)], strict=False)
    cast(head, dtype)
    return head.eval()


def quantise_head(head: nn.Module) -> None:
    """Quantise the matrices that are not yet."""

    def fits(path: str, module: nn.Module) -> bool:
        plain = hasattr(module, "to_quantized") and path.rpartition(".")[2] not in ROUTERS
        return plain and module.weight.shape[-1] % GROUP_SIZE == 0

    nn.quantize(head, GROUP_SIZE, BITS, class_predicate=fits)
    head.eval()
