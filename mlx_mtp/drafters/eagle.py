"""Drafts with an EAGLE-3 head: its config, its network and its drafter.

It works as an MTP head does, but begins from three of the model's layers in place of the last
state, and has an output matrix of its own, for the common tokens. speculators and SpecForge each
publish it in their own layout. Parameters are named as in the former.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.rope_utils import initialize_rope

from ..checkpoints import Config, Keys, StoredHead, architecture, text_config
from ..kernels import Kernels, PackedCache, TailCache, WindowMask
from ..kernels.operands import next_position
from ..models import DraftNetwork, DraftOutput, Target, weight_of
from ..models.experts import finisher
from ..models.family import Family
from ..models.fitting import cast, fill
from ..models.frozen import Run
from ..models.layers import fuse_swiglu, norm_of, projections
from .base import Format
from .mtp import HeadDrafter

# The first is that of EAGLE's own authors, whose heads are told from a model by their vocabulary.
_ARCHITECTURES = "LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"
# Keys of variants that are not implemented, each with the values that leave the pass as it is.
_VARIANTS: dict[str, tuple[Any, ...]] = {
    "num_hidden_layers": (1,),
    "hidden_act": ("silu",),
    **dict.fromkeys(("parallel_drafting", "use_mtp_layernorm"), (False,)),
    **dict.fromkeys(("use_aux_hidden_state", "use_last_layernorm"), (True,)),
    "use_input_layernorm_in_first_layer": (True,),
}
_TAPS = "eagle_aux_hidden_state_layer_ids"
_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"


@dataclass(frozen=True)
class EagleConfig:
    taps: tuple[int, ...]
    width: int  # of the model's states
    vocab_size: int
    output_size: int
    kv_width: int
    layer: llama.ModelArgs
    rope: dict[str, Any]
    window: int | None
    norms_heads: bool  # the queries and the keys, as in Qwen3
    norm_before_fc: bool  # one norm for the joined taps
    fc_norm: bool  # one for each tap
    norm_before_residual: bool
    norm_output: bool  # the next step reads the state after the last norm, as in EAGLE 3.1


def read_config(config: Config, source: str, model: Config) -> EagleConfig | None:
    keys = Keys(source, config, "transformer_layer_config", "eagle_config")
    speculators = keys.get("speculators_model_type") == "eagle3"
    if not speculators and architecture(config) not in _ARCHITECTURES:
        return None
    keys.require(_VARIANTS | ({"model_type": ("llama", "qwen3")} if speculators else {}))
    with keys.reading():
        sizes = {key: keys.count(key) for key in _SIZES}
        width, _, heads, vocab = sizes.values()
        head_size = keys.count("head_dim", width // heads, low=2)
        kv_heads = keys.count("num_key_value_heads", heads)
        if heads % kv_heads or head_size % 2:
            raise ValueError("its sizes do not divide each other")
        if _TAPS in keys:  # only inside `eagle_config` do they number the layers' outputs
            taps = keys.taps(_TAPS, entering=config.get(_TAPS) is not None)
        else:
            depth = text_config(model)["num_hidden_layers"]
            taps = 1, depth // 2 - 1, max(-1, depth - 4)
        keys.setdefault("rope_theta", 10_000)
        slides = keys.get("layer_types") == ["sliding_attention"]  # a longer list is the model's
        return EagleConfig(
            taps=taps,
            width=keys.count("target_hidden_size", width),
            vocab_size=vocab,
            output_size=keys.count("draft_vocab_size", vocab, high=vocab),
            kv_width=kv_heads * head_size,
            layer=llama.ModelArgs(
                "llama",
                **sizes,
                num_hidden_layers=1,
                num_key_value_heads=kv_heads,
                head_dim=head_size,
                rms_norm_eps=float(keys.get("rms_norm_eps", 1e-6)),
                attention_bias=bool(keys.get("attention_bias")),
                mlp_bias=bool(keys.get("mlp_bias")),
            ),
            rope=keys.rope(head_size),
            window=keys.count("sliding_window") if slides else None,
            norms_heads=speculators and keys.get("model_type", "qwen3") == "qwen3",
            norm_before_fc=bool(keys.get("norm_before_fc")),
            fc_norm=bool(keys.get("fc_norm")),
            norm_before_residual=bool(keys.get("norm_before_residual")),
            norm_output=bool(keys.get("norm_output")),
        )


class _Layer(nn.Module):
    """A Llama layer whose attention reads the token's embedding beside the state."""

    def __init__(self, config: EagleConfig) -> None:
        super().__init__()
        self.config, args = config, config.layer
        width, eps = args.hidden_size, args.rms_norm_eps
        self.self_attn, self.mlp = (attn := llama.Attention(args)), llama.MLP(args)
        attn.rope = initialize_rope(**config.rope)
        for name in ("q_proj", "k_proj", "v_proj"):
            attn[name] = nn.Linear(2 * width, len(attn[name].weight), args.attention_bias)
        for name in ("q_norm", "k_norm") if config.norms_heads else ():
            attn[name] = nn.RMSNorm(attn.head_dim, eps)
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            self[name] = nn.RMSNorm(width, eps)


def _fuse_layer(kernels: Kernels, layer: _Layer) -> Run:
    attn, config, window = layer.self_attn, layer.config, layer.config.window
    qkv = projections(kernels, None, attn.q_proj, attn.k_proj, attn.v_proj)
    norms = (norm_of(attn.q_norm), norm_of(attn.k_norm)) if config.norms_heads else None
    rest, settings = finisher(kernels, layer, attn.o_proj), (attn.head_dim, attn.rope, attn.scale)

    def attend(q: mx.array, k: mx.array, v: mx.array, cache: Any, mask: Any) -> mx.array:
        if window and type(cache) is PackedCache:
            parts = zip(cache.split(q, k, v), mask, strict=True)
            return mx.concatenate([attend(q, k, v, own, m) for (q, k, v, own), m in parts], axis=1)
        if not window or next_position(cache) + q.shape[1] <= window:
            return kernels.attention(q, k, v, cache, *settings, mask, norms)
        q, k, v = (mx.unflatten(x, -1, (-1, attn.head_dim)) for x in (q, k, v))
        q, k = kernels.norm_rope(q, k, norms, attn.rope, next_position(cache))
        k, v, mask = _in_window(cache, k, v.swapaxes(1, 2), window)
        return kernels.attend(q, k, v, None, attn.scale, mask).swapaxes(1, 2).flatten(2)

    def run(embeddings: mx.array, x: mx.array, mask: Any, cache: Any) -> mx.array:
        normed = layer.hidden_norm(x)
        q, k, v = qkv(mx.concatenate([layer.input_layernorm(embeddings), normed], axis=-1))
        return rest(normed if config.norm_before_residual else x, attend(q, k, v, cache, mask))

    return run


def _in_window(cache: Any, keys: mx.array, values: mx.array, window: int) -> tuple[Any, ...]:
    """Append to the cache. Returns the keys and values that these tokens see, and their mask."""
    tokens, held = keys.shape[2], cache.update_and_fetch(keys, values)
    if type(cache) is TailCache:  # as in training, drafts do not move the window on
        pairs = zip(cache.prefix.keys_and_values(), held, strict=True)
        return *(mx.concatenate([text[:, :, -window:], tail], 2) for text, tail in pairs), None
    keys, values = (part[:, :, 1 - window - tokens :] for part in held)
    mask = WindowMask(create_causal_mask(tokens, keys.shape[2] - tokens, window), window)
    return keys, values, mask if tokens > 1 else None


class EagleHead(DraftNetwork):
    def __init__(self, config: EagleConfig, own_embedding: bool, own_output: bool) -> None:
        width, eps = config.layer.hidden_size, config.layer.rms_norm_eps
        super().__init__(config, width, own_embedding, own_output)
        if config.norm_before_fc:
            self.input_norm = nn.RMSNorm(len(config.taps) * config.width, eps)
        if config.fc_norm:
            self.fc_norm = [nn.RMSNorm(config.width, eps) for _ in config.taps]
        self.fc = nn.Linear(len(config.taps) * config.width, width, bias=False)
        self.layers = [_Layer(config)]
        self.norm = nn.RMSNorm(width, eps)

    def project(self, taps: mx.array) -> mx.array:
        """From the model's joined states, one like its own."""
        if self.config.norm_before_fc:
            taps = self.input_norm(taps)
        if self.config.fc_norm:
            parts = zip(self.fc_norm, mx.split(taps, len(self.fc_norm), axis=-1), strict=True)
            taps = mx.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(taps)

    def __call__(
        self, embeddings: mx.array, states: mx.array, cache: Any, mask: Any = "causal"
    ) -> mx.array:
        """From the state at `t` and the token at `t + 1`, a state that predicts `t + 2`."""
        states = self.layers[0](embeddings, states, mask if states.shape[1] > 1 else None, cache)
        return self.norm(states) if self.config.norm_output else states

    def mixed(self, states: mx.array) -> mx.array:
        """The input of the output matrix."""
        return states if self.config.norm_output else self.norm(states)


def build(config: EagleConfig, stored: StoredHead, target: Target, _: Config) -> EagleHead:
    tensors = {name.replace("midlayer.", "layers.0."): t for name, t in stored.tensors.items()}
    other_width = config.layer.hidden_size != config.width  # so the model's matrices do not fit
    own = (other_width or f"{name}.weight" in tensors for name in ("embed_tokens", "lm_head"))
    fill(head := EagleHead(config, *own), tensors, stored, {})
    cast(head, target.dtype)
    return head


class EagleDrafter(HeadDrafter):
    name = "eagle3"

    def __init__(self, head: EagleHead) -> None:
        super().__init__(head)
        self.layers = head.config.taps

    def _embed(self, target: Target, tokens: mx.array) -> mx.array:
        return self._head.embed(tokens, target.embed)

    def _project(self, states: mx.array) -> mx.array:
        return self._head.project(states)

    def _output(self, target: Target, owns: Sequence[Any]) -> DraftOutput | None:
        weight = weight_of(self._head.get("lm_head") or target.output_layer)
        return weight and DraftOutput(weight, self._head.token_ids)


_FAMILY = Family(lambda head: head, None, {_Layer: _fuse_layer, llama.MLP: fuse_swiglu})
FORMAT = Format(read_config, build, _FAMILY, EagleDrafter)
