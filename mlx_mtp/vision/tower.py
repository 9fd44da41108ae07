"""A vision tower: mlx-vlm's network and transformers' preprocessing, beside mlx-lm's model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..cache import digest_of
from ..checkpoints import preprocessor_config, tower_tensors
from ..errors import ModelFault, MTPError, first_line
from ..kernels import Placement
from ..models import Target
from .files import ImageFile
from .slices import SlicedLinear


class Span(NamedTuple):
    """An image's tokens in a prompt: its grid, row by row."""

    image: ImageFile
    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class Tower:
    """A family fills in the methods that raise here.

    Making one and laying out a prompt read no weights. The first request that runs loads them.
    """

    # Whether an image's tokens see each other both ways, so that one pass must read them all.
    bidirectional = False
    opening: Sequence[int] = ()  # the tokens before and after an image, unless the template's
    closing: Sequence[int] = ()

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config
        self.token: int = config["image_token_id"]
        self.settings = preprocessor_config(folder)
        if not self.settings:
            raise MTPError(
                f"{folder} does not say how to prepare images; "
                "copy the original model's preprocessor_config.json or processor_config.json there"
            )

    def grid(self, image: ImageFile) -> tuple[int, int]:
        """The rows and columns of tokens that it becomes."""
        raise NotImplementedError

    def build(self) -> dict[str, nn.Module]:
        """The network's parts, by the names that their tensors begin with."""
        raise NotImplementedError

    def encode(self, image: ImageFile, target: Target) -> mx.array:
        """`[tokens, width]`, to take the place of the embeddings of its tokens."""
        raise NotImplementedError

    def activation_bytes(self, tokens: int) -> int:
        """The most memory that `encode` takes for an image of so many tokens."""
        raise NotImplementedError

    def placement(self, spans: Sequence[Span], start: int, end: int) -> Placement | None:
        """For the pass over these tokens. None if it is like a pass over text."""
        raise NotImplementedError

    def looked_up(self, tokens: mx.array) -> mx.array:
        """The ids that the model's own tables are given, in a pass that reads an image."""
        return tokens

    @cached_property
    def network(self) -> nn.Module:
        network = nn.Module()
        try:
            dict.update(network, self.build())
            stored, wanted = tower_tensors(self.folder), dict(tree_flatten(network.parameters()))
            if missing := wanted.keys() - stored.keys():
                raise ValueError(f"it lacks {min(missing)}")
            network.load_weights([(name, stored[name]) for name in wanted])
        except (ValueError, TypeError, LookupError) as error:
            raise ModelFault(
                f"the vision tower in {self.folder} does not match its config.json "
                f"({first_line(error)}); download or convert the model again"
            ) from None
        for module in network.modules():
            if type(module) is nn.Linear:
                module.__class__ = SlicedLinear
        mx.eval(network.eval().parameters())
        return network

    @cached_property
    def weight_bytes(self) -> int:
        """Known before they are read."""
        return sum(tensor.nbytes for tensor in tower_tensors(self.folder).values())

    @cached_property
    def digest(self) -> bytes:
        """The model's own digest, by which a cache on disk is found, leaves the tower out."""
        return f"{digest_of(self.network)} {sorted(self.settings.items())}".encode()


def encoder_bytes(patches: int, config: Any, heads: int, queries: int) -> int:
    """Of a layer of a vision transformer that attends with so many `queries` at a time.

    It assumes float32. Only Metal's attention is sure never to hold the scores.
    """
    scores = 0 if mx.metal.is_available() else 2 * heads * min(queries, patches) * patches
    width = max(config.hidden_size, 64 * heads)  # heads are padded to that
    return 4 * (patches * (12 * width + 3 * config.intermediate_size) + scores)
