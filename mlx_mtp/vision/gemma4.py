"""Gemma 4. Positions are those of text, but in the larger models an image sees all of itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from ..kernels import Mask, Placement
from ..models import Target
from .files import ImageFile
from .tower import Span, Tower, encoder_bytes


class GemmaTower(Tower):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self.opening, self.closing = [config["boi_token_id"]], [config["eoi_token_id"]]
        self.bidirectional = config["text_config"].get("use_bidirectional_attention") == "vision"
        self._processor = own = Gemma4ImageProcessorPil.from_dict(self.settings)
        self._side = own.patch_size * own.pooling_kernel_size  # of a token, in pixels

    def grid(self, image: ImageFile) -> tuple[int, int]:
        height, width = get_aspect_ratio_preserving_size(
            image.height, image.width, self._side, self._processor.max_soft_tokens, 1
        )
        return height // self._side, width // self._side

    def build(self) -> dict[str, nn.Module]:
        from mlx_vlm.models.gemma4 import VisionConfig, VisionModel

        config = VisionConfig.from_dict(self.config["vision_config"])
        return {"vision_tower": VisionModel(config), "embed_vision": self._projection(config)}

    def activation_bytes(self, tokens: int) -> int:
        from mlx_vlm.models.gemma4 import VisionConfig

        config = VisionConfig.from_dict(self.config["vision_config"])
        patches = tokens * config.pooling_kernel_size**2
        # Each patch has a row of the mask, and its two coordinates as one-hot rows.
        rows = 4 * patches * (patches + 4 * config.position_embedding_size)
        return rows + encoder_bytes(patches, config, config.num_attention_heads, patches)

    def encode(self, image: ImageFile, target: Target) -> mx.array:
        inputs = self._processor(image.pixels())
        patches, places = inputs["pixel_values"][0], inputs["image_position_ids"][0]
        real = places[:, 0] >= 0  # the others are padding
        states = self._states(mx.array(patches[real])[None], mx.array(places[real])[None])
        # The model scales all that it is given, and should scale only the embeddings of text.
        scale = target.model.language_model.model.embed_scale
        return self.network.embed_vision(states)[0] / scale

    def placement(self, spans: Sequence[Span], start: int, end: int) -> Placement | None:
        inside = [span for span in spans if start <= span.start < end]
        return _WholeImages(self, inside, start, end) if inside and self.bidirectional else None

    def looked_up(self, tokens: mx.array) -> mx.array:
        padding = self.config["text_config"].get("pad_token_id") or 0
        return mx.where(tokens == self.token, padding, tokens)

    def visible(self, causal: mx.array, same_image: mx.array, near: mx.array | None) -> mx.array:
        """What each token attends to. `near` is a sliding layer's window."""
        return causal if near is None else (causal | same_image) & near

    def _states(self, patches: mx.array, places: mx.array) -> mx.array:
        return self.network.vision_tower(patches, places)

    def _projection(self, config: Any) -> nn.Module:
        from mlx_vlm.models.gemma4.gemma4 import MultimodalEmbedder

        width = self.config["text_config"]["hidden_size"]
        return MultimodalEmbedder(config.hidden_size, width, config.rms_norm_eps)


class UnifiedTower(GemmaTower):
    """The 12B has no encoder: each token is a projection of its own square of pixels."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        # transformers' processor for it needs PyTorch. That joins small patches into these.
        self._processor.patch_size, self._processor.pooling_kernel_size = self._side, 1

    def build(self) -> dict[str, nn.Module]:
        from mlx_vlm.models.gemma4_unified.gemma4_unified import VisionConfig, VisionEmbedder

        stated = self.config["vision_config"] | {"model_patch_size": self._side}
        config = VisionConfig.from_dict(stated)
        return {"vision_embedder": VisionEmbedder(config), "embed_vision": self._projection(config)}

    def activation_bytes(self, tokens: int) -> int:
        return 4 * tokens * 6 * (3 * self._side**2 + self.config["text_config"]["hidden_size"])

    def visible(self, causal: mx.array, same_image: mx.array, near: mx.array | None) -> mx.array:
        return (causal if near is None else causal & near) | same_image

    def _states(self, patches: mx.array, places: mx.array) -> mx.array:
        embedder = self.network.vision_embedder
        return embedder(patches.astype(embedder.patch_dense.weight.dtype), places)


class _WholeImages(Placement):
    def __init__(self, tower: GemmaTower, spans: Sequence[Span], start: int, end: int) -> None:
        self._tower, self._spans, self._start, self._end = tower, spans, start, end

    def mask(self, own: Mask, window: int | None) -> Mask:
        first = max(0, self._start + 1 - window) if window else 0  # of the keys that it is given
        queries, keys = mx.arange(self._start, self._end)[:, None], mx.arange(first, self._end)
        low, high = mx.minimum(queries, keys), mx.maximum(queries, keys)
        same_image = mx.array(False)
        for span in self._spans:
            same_image |= (span.start <= low) & (high < span.end)
        near = queries - keys < window if window else None
        return self._tower.visible(keys <= queries, same_image, near)
