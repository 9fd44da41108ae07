"""Gemma 4's assistant: a narrow model whose layers attend over the target's keys and values."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..cache import Caches
from ..checkpoints import StoredHead
from ..errors import first_line
from .config import TextConfig
from .fitting import Tensors, cast, fill

SharedKv = dict[str, tuple[mx.array, mx.array]]  # keys and values, by layer type


class _Decoder(nn.Module):
    def __init__(self, args: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)  # for output only
        self.layers = [gemma4_text.DecoderLayer(args, i) for i in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)


class _Centroids(nn.Module):
    """Tokens are dealt out among centroids, and only those of the best few are scored."""

    def __init__(self, args: Any, count: int, kept: int) -> None:
        super().__init__()
        if not 0 < kept <= count or args.vocab_size % count:
            raise ValueError(f"it keeps {kept} of {count} centroids")
        self.centroids = nn.Linear(args.hidden_size, count, bias=False)
        self.token_ordering = mx.zeros(args.vocab_size, mx.uint32)
        self.kept = kept

    def __call__(self, x: mx.array) -> mx.array:
        scores = self.centroids(x)[0]
        best = mx.argpartition(scores, -self.kept)[-self.kept :]
        return self.token_ordering.reshape(len(scores), -1)[best].flatten()


class Assistant(nn.Module):
    """Its parameters are named as in its own checkpoint."""

    def __init__(self, config: dict[str, Any], target: nn.Module) -> None:
        super().__init__()
        text = TextConfig(config).for_mlx_lm()["text_config"]
        sharing = {"num_kv_shared_layers": text["num_hidden_layers"]}
        args = gemma4_text.ModelArgs.from_dict(text | sharing | {"hidden_size_per_layer_input": 0})
        width = config["backbone_hidden_size"]
        self.pre_projection = nn.Linear(2 * width, args.hidden_size, bias=False)
        self.model = _Decoder(args)
        self.post_projection = nn.Linear(args.hidden_size, width, bias=False)
        if config.get("use_ordered_embeddings"):
            counts = config["num_centroids"], config["centroid_intermediate_top_k"]
            self.masked_embedding = _Centroids(args, *counts)
        self.embed_scale, self.window = target.model.embed_scale, target.args.sliding_window
        # Of each type, the target's last layer that has a cache of its own.
        owners = (layer for layer in target.layers if layer.self_attn.has_kv)
        self.sources = tuple({layer.layer_type: layer.layer_idx for layer in owners}.items())

    @property
    def output_layer(self) -> nn.Module:
        return self.model.embed_tokens

    def shared_kv(self, caches: Caches, length: int) -> SharedKv:
        """What the target's layers saw from the last of their first `length` positions."""
        return {
            kind: caches.keys_and_values(
                layer, 0 if kind == "full_attention" else length - self.window, length
            )
            for kind, layer in self.sources
        }

    def __call__(
        self, embedding: mx.array, state: mx.array, shared: SharedKv, position: int
    ) -> tuple[mx.array, mx.array]:
        """One token. Returns the state to score, without its batch axis, and the one to pass on."""
        x = self.pre_projection(mx.concatenate([embedding * self.embed_scale, state], axis=-1))
        for layer in self.model.layers:
            x, _, _ = layer(x, shared_kv=shared[layer.layer_type], offset=position)
        x = self.model.norm(x)
        return x[0], self.post_projection(x)

    def candidates(self, scored: mx.array) -> mx.array | None:
        """The tokens to score, or None for all."""
        return self.masked_embedding(scored) if "masked_embedding" in self else None


def build_assistant(target: nn.Module, stored: StoredHead, dtype: mx.Dtype) -> Assistant:
    """An assistant with every parameter from `stored`, or an error that says what does not fit."""
    if stored.config is None:
        raise stored.misfit("Gemma 4 drafts with an assistant's folder or repo, config included")
    try:
        assistant = Assistant(stored.config, target)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise stored.misfit(
            f"its config is not a Gemma 4 assistant's: {first_line(error)}"
        ) from None
    _check_pair(assistant, target, stored)
    fill(assistant, _with_one_output(stored), stored, {})
    if centroids := assistant.get("masked_embedding"):
        ids = centroids.token_ordering
        if not mx.array_equal(mx.sort(ids), mx.arange(len(ids))):
            raise stored.misfit("its token_ordering is not an order of this model's vocabulary")
        centroids.token_ordering = ids.astype(mx.uint32)
    cast(assistant, dtype)
    return assistant.eval()


def _check_pair(assistant: Assistant, target: nn.Module, stored: StoredHead) -> None:
    for what, layer, wanted in (
        ("width", assistant.post_projection, target.args.hidden_size),
        ("vocabulary", assistant.output_layer, target.args.vocab_size),
    ):
        if len(layer.weight) != wanted:
            raise stored.misfit(f"it is for a {what} of {len(layer.weight):,}, not {wanted:,}")
    owners = {kind: target.layers[index].self_attn for kind, index in assistant.sources}
    for layer in assistant.model.layers:
        ours, theirs = layer.self_attn, owners.get(layer.layer_type)
        if not theirs or ours.head_dim != theirs.head_dim or ours.n_heads % theirs.n_kv_heads:
            raise stored.misfit(f"its {layer.layer_type} layers cannot read this model's keys")


def _with_one_output(stored: StoredHead) -> Tensors:
    """An assistant never embeds a token, so an `lm_head` takes its embedding's place."""
    table, tensors = "model.embed_tokens.", stored.tensors
    if "lm_head.weight" not in tensors:
        return tensors
    return {n.replace("lm_head.", table): t for n, t in tensors.items() if not n.startswith(table)}
