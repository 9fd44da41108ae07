"""Qwen3.5 and 3.6. An image's tokens have a row and a column, so it takes up few positions."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.models.qwen3_5 import VisionConfig, VisionModel
from mlx_vlm.models.qwen3_vl import vision as stock
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
    Qwen2VLImageProcessorPil,
    smart_resize,
)

from ..kernels import Placement, Rope, ShiftedRope
from ..models import Target
from .files import ImageFile
from .slices import in_slices, slice_rows
from .tower import Span, Tower, encoder_bytes

# The published settings allow 16,384 tokens, and the tower's attention grows with their square.
MAX_IMAGE_TOKENS = 4096


class QwenTower(Tower):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self._processor = processor = Qwen2VLImageProcessorPil.from_dict(self.settings)
        self._side = processor.patch_size * processor.merge_size  # of a token, in pixels
        most = min(processor.size.longest_edge, MAX_IMAGE_TOKENS * self._side**2)
        self._size = {"shortest_edge": processor.size.shortest_edge, "longest_edge": most}
        text = config["text_config"]
        rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
        self._sections = rope.get("mrope_section", (11, 11, 10))
        # The network checks the name, which differs among savers and picks nothing.
        self._vision = VisionConfig.from_dict(config["vision_config"] | {"model_type": "qwen3_5"})

    def grid(self, image: ImageFile) -> tuple[int, int]:
        height, width = smart_resize(image.height, image.width, self._side, *self._size.values())
        return height // self._side, width // self._side

    def build(self) -> dict[str, nn.Module]:
        tower = VisionModel(self._vision)
        for block in tower.blocks:
            block.attn.__class__ = _SlicedAttention
        return {"vision_tower": tower}

    def activation_bytes(self, tokens: int) -> int:
        vision, patches = self._vision, tokens * self._processor.merge_size**2
        pixels = 4 * 3 * vision.temporal_patch_size * tokens * self._side**2
        queries = slice_rows(_query_cost(patches, vision.num_heads))
        return pixels + encoder_bytes(patches, vision, vision.num_heads, queries)

    def encode(self, image: ImageFile, target: Target) -> mx.array:
        tower, inputs = self.network.vision_tower, self._processor(image.pixels(), size=self._size)
        patches = mx.array(inputs["pixel_values"]).astype(tower.patch_embed.proj.weight.dtype)
        return tower(patches, mx.array(inputs["image_grid_thw"]))[0]

    def placement(self, spans: Sequence[Span], start: int, end: int) -> Placement | None:
        if end <= spans[0].start:
            return None
        if not any(span.start < end and start < span.end for span in spans):
            return _AfterImage(sum(_shift(span) for span in spans if span.end <= start))
        return _InImage(mx.array(positions(spans, start, end)), self._sections)


def _query_cost(patches: int, heads: int) -> int:
    return 2 * patches * heads * 80  # the published heads are padded to that width


class _SlicedAttention(stock.Attention):
    """For one image. All its scores at once could take 17 GB."""

    def __call__(self, x: mx.array, cu_seqlens: mx.array, rotary_pos_emb: mx.array) -> mx.array:
        q, k, v = self.qkv(x).reshape(len(x), 3, 1, self.num_heads, -1).transpose(1, 2, 0, 3, 4)
        q, k = (stock.apply_rotary_pos_emb_vision(each, rotary_pos_emb) for each in (q, k))
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))  # [1, heads, patches, width]
        attend = partial(stock.ensure_fused_sdpa, k=k, v=v, scale=self.scale)
        out = in_slices(attend, q, _query_cost(len(x), self.num_heads))
        return self.proj(out.swapaxes(1, 2).reshape(len(x), -1))


def positions(spans: Sequence[Span], start: int, end: int) -> np.ndarray:
    """`[3, tokens]`: the time, row and column of these tokens. In text the three are equal."""
    index, shift = np.arange(start, end, dtype=np.int32), 0
    places = np.tile(index, (3, 1))
    for span in spans:
        inside = (span.start <= index) & (index < span.end)
        rows, columns = divmod(index[inside] - span.start, span.columns)
        places[:, inside] = span.start + shift + np.stack([0 * rows, rows, columns])
        places[:, span.end <= index] += _shift(span)
        shift += _shift(span)
    return places


def _shift(span: Span) -> int:
    """The positions that an image takes up, less its tokens."""
    return max(span.rows, span.columns) - span.rows * span.columns


class _AfterImage(Placement):
    def __init__(self, shift: int) -> None:
        self._shift = shift

    def rope(self, own: Rope) -> Rope:
        return ShiftedRope(own, self._shift)


class _InImage(Placement):
    """Interleaved M-RoPE: the frequencies take turns at following the time, row and column."""

    def __init__(self, places: mx.array, sections: Sequence[int]) -> None:
        self._places, self._sections = places, sections

    def rope(self, own: Any) -> Rope:
        def turn(x: mx.array, offset: int) -> mx.array:
            pair = mx.arange(x.shape[-1]) % (own.dims // 2)
            # As a batch of single tokens, each can have its own offset in the model's own RoPE.
            out, *others = (own(x.swapaxes(0, 2), offset=at) for at in self._places)
            for axis, other in enumerate(others, 1):
                out = mx.where((pair % 3 == axis) & (pair < 3 * self._sections[axis]), other, out)
            return out.swapaxes(0, 2)

        return turn
