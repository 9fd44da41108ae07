"""A block drafter's config.json, read into one form from each publisher's.

z-lab and SpecForge nest some keys in `dflash_config`, DeepSpec keeps all at the top, and
speculators nests the layers' in `transformer_layer_config`.
"""

from dataclasses import dataclass
from typing import Any

from .config import Config
from .drafter_config import Keys, architecture

MAX_BLOCK, MAX_LAYERS = 256, 64

_DEEPSPEC = ("Qwen3DSparkModel", "Qwen35DSparkModel", "Gemma4DSparkModel")
_ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", *_DEEPSPEC)
# Keys of variants that are not implemented, each with the values that leave the pass as it is.
_VARIANTS: dict[str, tuple[Any, ...]] = {
    "speculators_model_type": ("dflash", "dflash2", "dspark"),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla",),
    "attention_value_scale": (1,),
    **dict.fromkeys(("attention_sink_bias", "log_snr_conditioning", "use_swa"), (False,)),
}


@dataclass(frozen=True)
class LayerMask:
    """What the block's tokens attend to in one layer."""

    causal: bool  # within the block
    window: int | None = None
    slides: bool = True  # if false, the window is of the context, and the same for the whole block


@dataclass(frozen=True)
class BlockConfig:
    name: str  # DFlash, DFlash 2 or DSpark
    block_size: int
    first_draft: int  # the first position of the block whose output is a draft
    mask_token: int
    taps: tuple[int, ...]  # the target's layers whose outputs it reads; -1 is the embedding
    masks: tuple[LayerMask, ...]
    # The layers
    style: str  # "qwen3"; "qwen3_5", with gated queries and norms stored less 1; or "gemma4"
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    attention_bias: bool
    values_from_keys: bool
    rope: dict[str, Any]  # the arguments of mlx-lm's `initialize_rope`
    # Input and output
    vocab_size: int
    output_size: int  # smaller, if it drafts only some tokens
    has_frozen_copies: bool  # its `embed_tokens` and `lm_head` are the target's
    embedding_scale: float
    scales_as_target: bool  # Gemma's embeddings are multiplied by the root of the width
    logit_scale: float
    logit_cap: float | None
    # What makes a draft depend on the one before it; 0 where it is absent
    conv_size: int
    conv_group: int
    selector_rank: int
    selector_top_k: int
    markov_rank: int

    @property
    def max_drafts(self) -> int:
        return self.block_size - self.first_draft

    @property
    def kv_width(self) -> int:
        return len(self.masks) * self.kv_heads * self.head_size


def read_block_config(config: Config, source: str) -> BlockConfig:
    keys = Keys(source, config, "transformer_layer_config", "dflash_config")
    keys.require(_VARIANTS | {key: () for key in keys if key.startswith("selected_prefix_")})
    name = architecture(config)
    renamed = "DSpark" in name and "dflash_config" in keys  # an exporter's own name for it
    if name not in _ARCHITECTURES and not renamed:
        raise keys.unsupported(name or "it names no architecture")
    with keys.reading():
        return _read(name, keys)


def _read(architecture: str, keys: Keys) -> BlockConfig:
    count = keys.count
    speculators = "speculators_model_type" in keys
    dspark = "DSpark" in architecture or keys.get("projector_type") == "dspark"
    second = architecture == "DFlash2DraftModel"
    style = {"Gemma4DSparkModel": "gemma4", "Qwen35DSparkModel": "qwen3_5"}.get(
        architecture, "qwen3"
    )
    gemma = style == "gemma4"
    if not gemma and keys.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act is {keys['hidden_act']!r}")
    width, heads, vocab = count("hidden_size"), count("num_attention_heads"), count("vocab_size")
    head_size = count("global_head_dim") if gemma else count("head_dim", width // heads)
    shared_kv = gemma and bool(keys.get("attention_k_eq_v", True))
    kv_heads = count("num_global_key_value_heads" if shared_kv else "num_key_value_heads", heads)
    conv_group = count("conv_group_size") if second else 0
    if heads % kv_heads or (second and width % conv_group):
        raise ValueError("its sizes do not divide each other")
    size = count("block_size", low=2, high=MAX_BLOCK)
    taps = "aux_hidden_state_layer_ids" if speculators else "target_layer_ids"
    output_size = count("draft_vocab_size", vocab, high=vocab)
    return BlockConfig(
        name="DSpark" if dspark else "DFlash 2" if second else "DFlash",
        block_size=size,
        first_draft=0 if _first_position_drafts(keys, dspark, size) else 1,
        mask_token=count("mask_token_id", low=0, high=vocab - 1),
        taps=keys.taps(taps, entering=speculators),
        masks=_masks(keys, count("num_hidden_layers", high=MAX_LAYERS), architecture),
        style=style,
        width=width,
        mlp_width=count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=float(keys.get("rms_norm_eps", 1e-6)),
        attention_bias=bool(keys.get("attention_bias")),
        values_from_keys=shared_kv,
        rope=keys.rope(head_size, partial=style == "qwen3_5"),
        vocab_size=vocab,
        output_size=output_size,
        has_frozen_copies=architecture in _DEEPSPEC and output_size == vocab,
        embedding_scale=float(keys.get("input_embedding_scale", 1)),
        scales_as_target=keys.get("scales_as_target", gemma or not (dspark or speculators)),
        logit_scale=float(keys.get("output_multiplier", 1)),
        logit_cap=float(keys.get("final_logit_softcapping", 0)) or None,
        conv_size=count("conv_kernel_size", high=size) if second else 0,
        conv_group=conv_group,
        selector_rank=count("selector_rank") if second else 0,
        selector_top_k=count("selector_top_k", high=output_size) if second else 0,
        markov_rank=count("markov_rank", 256, low=0) if dspark else 0,
    )


def _first_position_drafts(keys: Config, dspark: bool, block_size: int) -> bool:
    if "sample_from_anchor" in keys:
        return bool(keys["sample_from_anchor"])
    if "speculators_model_type" in keys:
        method = keys["speculators_config"]["proposal_methods"][0]
        return method["speculative_tokens"] == block_size
    return dspark


def _masks(keys: Config, layers: int, architecture: str) -> tuple[LayerMask, ...]:
    kinds = keys.get("layer_types", ["full_attention"] * layers)
    if architecture == "Gemma4DSparkModel":  # its config may keep the target's list
        kinds = ["full_attention"] * layers
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types is {kinds!r}")
    window = keys["sliding_window"] if "sliding_attention" in kinds else 1
    if type(window) is not int or window < 1:
        raise ValueError(f"sliding_window is {window!r}")
    causal = keys.get("is_causal", keys.get("causal", keys.get("dflash_query_causal")))
    if "speculators_model_type" in keys:
        sliding = LayerMask(not keys.get("sliding_window_non_causal"), window, slides=False)
    else:
        sliding = LayerMask(causal is None or bool(causal), window)
    return tuple(sliding if "sliding" in kind else LayerMask(bool(causal)) for kind in kinds)
