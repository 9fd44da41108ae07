"""Splits a lazily loaded model with mlx-lm's tensor parallelism, or says why it cannot be."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..checkpoints import COPY_ROWS
from ..errors import MTPError, first_line
from ..launch import launch_rank
from ..models import FAMILIES, put_on_kernels


def split(name: str | Path, model: nn.Module, group: mx.distributed.Group) -> None:
    """Leave this rank its share of each layer. No weight is read."""
    if any(isinstance(module, nn.QQLinear) for module in model.modules()):
        raise MTPError("layers with quantised activations cannot be split; leave that option out")
    ranks, counts = group.size(), _counts(model)
    try:
        model.shard(group)
        obstacle = _uneven(counts, _counts(model), ranks)
    except (ValueError, AssertionError) as error:
        obstacle = _uneven(counts, _counts(model), ranks) or first_line(error)
    if obstacle:
        raise MTPError(
            f"{name} cannot be split among {ranks} ranks ({obstacle}); "
            "use a number that divides its heads and the widths of its layers"
        )
    # Some shares are views, which would keep the whole tensor in memory.
    model.update(tree_map(mx.contiguous, model.parameters()))
    model.eval()  # the new layers are made in training mode, which keeps them off the kernels
    model.shard = lambda group=None: None  # a script that splits its model itself must not twice


def group_of(model: nn.Module) -> mx.distributed.Group | None:
    """The ranks that the model is split among, whoever split it. None if it is whole."""
    for module in model.modules() if launch_rank() is not None else ():
        for value in vars(module).values():
            if isinstance(value, mx.distributed.Group) and value.size() > 1:
                return value
    return None


def output_head(model: nn.Module) -> nn.Module | None:
    """The `lm_head` that an MTP head would score its drafts on, unless it is tied."""
    family = FAMILIES.get(type(model))
    return family.text_model(model).get("lm_head") if family else None


@contextmanager
def scoring_on(whole: nn.Module | None, model: nn.Module) -> Iterator[None]:
    """Around giving a head. Rank 0 drafts alone, so it keeps the whole of a split `lm_head`."""
    attachment = model.mtp
    if whole is not output_head(model):
        put_on_kernels(whole, attachment.kernels, ours=True)
        attachment.whole_output = whole
    yield
    head = attachment.head
    if head is None or (attachment.draft_output is not None and COPY_ROWS not in head):
        attachment.whole_output = None
    mx.eval(attachment.whole_output)


def _counts(model: nn.Module) -> dict[tuple[str, str], int]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is int
    }


def _uneven(
    before: dict[tuple[str, str], int], after: dict[tuple[str, str], int], ranks: int
) -> str | None:
    """mlx-lm rounds a count of heads down without a word, and would cut through a head."""
    for key, count in before.items():
        share = after.get(key, count)
        repeated = share == 1 and ranks % count == 0  # each head is on several ranks
        if share != count and share * ranks != count and not repeated:
            return f"its {key[1]} is {count}"
    return None
