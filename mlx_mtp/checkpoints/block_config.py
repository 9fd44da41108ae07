"""A block drafter's config.json, read into one form from each publisher's.

z-lab and SpecForge nest some keys in `dflash_config`, DeepSpec keeps all at the top, and
speculators nests the layers' in `transformer_layer_config`. A key that is misread changes no
text and raises no error. It only lowers the acceptance.
"""

from dataclasses import dataclass
from typing import Any

from ..errors import MTPError, first_line
from .config import Config, is_head_only, section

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


def is_block_drafter(config: Config) -> bool:
    """Whether it is a drafter that reads a target's layers, of a known variant or not."""
    marks = ("dflash_config", "speculators_model_type", "target_layer_ids")
    named = any(word in _architecture(config) for word in ("DFlash", "DSpark", "Eagle"))
    return not is_head_only(config) and (named or any(key in config for key in marks))


def read_block_config(config: Config, source: str) -> BlockConfig:
    keys = config | section(config, "transformer_layer_config") | section(config, "dflash_config")
    keys = {key: value for key, value in keys.items() if value is not None}
    if variant := _unknown_variant(_architecture(config), keys):
        raise MTPError(
            f"{source} is a kind of drafter that is not supported ({variant}); "
            "name a DFlash, DFlash 2 or DSpark drafter"
        )
    try:
        return _read(_architecture(config), keys)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise MTPError(
            f"the config.json of {source} does not describe a block drafter ({cause}); "
            "fix or fetch it again"
        ) from None


def _architecture(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _unknown_variant(architecture: str, keys: Config) -> str | None:
    for key, value in keys.items():
        if key.startswith("selected_prefix_") or value not in _VARIANTS.get(key, (value,)):
            return f"{key} is {value!r}"
    if "DSpark" in architecture and "dflash_config" in keys:  # an exporter's own name for it
        return None
    return None if architecture in _ARCHITECTURES else architecture or "it names no architecture"


def _read(architecture: str, keys: Config) -> BlockConfig:
    def count(key: str, default: int | None = None, low: int = 1, high: int = 2**24) -> int:
        value = keys[key] if default is None else keys.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"{key} is {value!r}")
        return value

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
    # speculators numbers the states that enter the layers, and the others those that leave them.
    taps = keys["aux_hidden_state_layer_ids" if speculators else "target_layer_ids"]
    if not taps or not all(type(tap) is int and tap - speculators >= -1 for tap in taps):
        raise ValueError(f"its tapped layers are {taps!r}")
    output_size = count("draft_vocab_size", vocab, high=vocab)
    return BlockConfig(
        name="DSpark" if dspark else "DFlash 2" if second else "DFlash",
        block_size=size,
        first_draft=0 if _first_position_drafts(keys, dspark, size) else 1,
        mask_token=count("mask_token_id", low=0, high=vocab - 1),
        taps=tuple(tap - speculators for tap in taps),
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
        rope=_rope(keys, style, head_size),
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


def _rope(keys: Config, style: str, head_size: int) -> dict[str, Any]:
    scaling = section(keys, "rope_scaling") | section(keys, "rope_parameters")
    scaling = section(scaling, "full_attention") or scaling
    # Elsewhere this factor is only inherited from the target's config, and the whole head turns.
    share = (keys | scaling).get("partial_rotary_factor", 1)
    return {
        "dims": int(head_size * share) if style == "qwen3_5" else head_size,
        "base": float(scaling.get("rope_theta") or keys["rope_theta"]),
        "traditional": not keys.get("rope_is_neox_style", True),
        "scaling_config": scaling or None,
        "max_position_embeddings": keys.get("max_position_embeddings"),
    }
