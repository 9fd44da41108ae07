"""The MTP head of Qwen's design: one decoder layer over the model's state and the next token."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from ..checkpoints import StoredHead
from ..errors import MTPError
from .family import Family

# Eight bits cost no measurable acceptance, and make a draft step a small part of a pass.
BITS, GROUP_SIZE = 8, 64


class Head(nn.Module):
    """Its parameters are named as in the checkpoints, less the `mtp.` prefix."""

    def __init__(self, layer: nn.Module, width: int, eps: float) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [layer]
        self.norm = nn.RMSNorm(width, eps)

    def __call__(self, embeddings: mx.array, states: mx.array, cache: Any = None) -> mx.array:
        """From the state at `t` and the token at `t + 1`, a state that predicts `t + 2`."""
        parts = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        x = self.fc(mx.concatenate(parts, axis=-1))
        return self.norm(self.layers[0](x, "causal" if x.shape[1] > 1 else None, cache))


def build_head(family: Family, args: Any, stored: StoredHead, dtype: mx.Dtype) -> Head:
    """A head with every parameter taken from `stored`, or an error that says what does not fit."""
    head = Head(family.head_layer(args), args.hidden_size, args.rms_norm_eps)
    tensors = dict(stored.tensors)

    def stored_format(path: str, module: nn.Module) -> dict[str, Any] | bool:
        if f"{path}.scales" not in tensors or f"{path}.weight" not in tensors:
            return False
        found = infer_quant_config(path, module, tensors)
        if not (found["bits"] and found["group_size"]):  # MLX would divide by them, and crash
            raise ValueError(path)
        return found

    try:
        nn.quantize(head, class_predicate=stored_format)
    except (ValueError, ZeroDivisionError):
        raise stored.misfit("its quantised matrices have other widths") from None
    _check_fit(dict(tree_flatten(head.parameters())), stored)

    for name, limit in family.unshifted_below.items():
        gain = tensors[name].astype(mx.float32)
        shifted = float(gain.mean()) >= limit if stored.shifted is None else stored.shifted
        tensors[name] = gain if shifted else gain + 1
    head.load_weights(list(tensors.items()))
    head.set_dtype(dtype)
    return head.eval()


def quantise_head(head: nn.Module) -> None:
    """Quantise the matrices that are not yet."""

    def fits(_: str, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear) and module.weight.shape[1] % GROUP_SIZE == 0

    nn.quantize(head, GROUP_SIZE, BITS, class_predicate=fits)
    head.eval()


def _check_fit(expected: dict[str, Any], stored: StoredHead) -> None:
    for name, tensor in stored.tensors.items():
        if name not in expected:
            raise stored.misfit(f"it has a tensor {name}, which this family's head lacks")
        if tensor.shape != expected[name].shape:
            raise stored.misfit(f"{name} is {tensor.shape}, not {expected[name].shape}")
    if missing := sorted(expected.keys() - stored.tensors.keys()):
        raise MTPError(
            f"the MTP head in {stored.source} lacks {missing[0]}; "
            "download it again, or name a whole one with --head"
        )
