"""Restates a config.json so that mlx-lm builds the model that transformers would.

mlx-lm reads the keys that each family had when it was added, and ignores all others.
"""

from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any

from mlx_lm.models import qwen3_5
from mlx_lm.utils import _get_classes
from transformers import CONFIG_MAPPING

from ..errors import MTPError

Config = dict[str, Any]

FULL = "full_attention"
# mlx-lm's names for the models that transformers saves without their vision tower.
MODEL_TYPES = {
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "gemma4_unified_text": "gemma4_text",
}
# These change the arithmetic but no tensor's shape. A family that does not read one has
# transformers' default built in.
BUILT_IN = (
    "activation_function",
    "clip_qkv",
    "final_logit_softcapping",
    "hidden_act",
    "hidden_activation",
    "mamba_hidden_act",
    "mlp_hidden_act",
    "moe_apply_router_weight_on_input",
    "norm_topk_prob",
    "scale_attn_by_inverse_layer_idx",
    "scale_attn_weights",
    "swiglu_alpha",
    "swiglu_limit",
    "use_bidirectional_attention",
)


def classes_of(config: Config) -> tuple[Any, Any]:
    """mlx-lm's classes for the model and for its arguments."""
    kind = config["model_type"]
    return _get_classes(config | {"model_type": MODEL_TYPES.get(kind, kind)})


def overridden(config: Config, overrides: Config) -> Config:
    """A caller's `rope_theta` wins over the one that the file keeps in `rope_parameters`."""
    config = config | overrides
    if "rope_theta" in overrides and "rope_theta" in (config.get("rope_parameters") or ()):
        config["rope_parameters"] = config["rope_parameters"] | {"rope_theta": config["rope_theta"]}
    return config


class TextConfig:
    """The language model's part of a config, as it is stored and as transformers reads it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.stored: Config = config.get("text_config") or config
        kind = self.stored.get("model_type") or config["model_type"]
        self.arguments = _arguments(config, kind)
        self.read, self.defaults = _read(kind, self.stored)
        # A repo with a config class of its own may mean other things by the same keys.
        self.native = bool(self.read) and "AutoConfig" not in config.get("auto_map", ())

    @property
    def rope(self) -> Config:
        """transformers' `rope_parameters`: one set, or a set for each type of layer."""
        return (self.read if self.native else self.stored).get("rope_parameters") or {}

    @property
    def rotary_dims(self) -> int | None:
        """How much of a head RoPE turns, in the families that turn only a part."""
        partial = "partial_rotary_factor" in (self.defaults.get("rope_parameters") or ())
        if not (self.native and partial and self.read.get("head_dim")):
            return None
        return int(self.read["head_dim"] * self.rope.get("partial_rotary_factor", 1))

    @property
    def ignored_window(self) -> int | None:
        """The size of a sliding window that mlx-lm would not apply."""
        window, size = self.read.get("sliding_window"), self.read.get("max_position_embeddings")
        if not window or "sliding_window" not in self.defaults or (size and window >= size):
            return None
        if "layer_types" in self.arguments:  # without which mlx-lm slides in no layer
            return None if self.read.get("layer_types") else window
        applied = not self.arguments or any("sliding_window" in key for key in self.arguments)
        return None if applied else window

    def for_mlx_lm(self, tied: bool | None = None) -> Config:
        """The whole config, with the keys that mlx-lm reads set to what the file means."""
        self._refuse_unsupported()
        values = self._implied() | self._rope_keys() | self._layer_keys()
        if tied is not None:
            values["tie_word_embeddings"] = tied
        text = deepcopy(self.stored) | {
            key: deepcopy(value)
            for key, value in values.items()
            if not self.arguments or (key in self.arguments and self._differs(key, value))
        }
        config: Config = text if self.stored is self.config else self.config | {"text_config": text}
        kind = config["model_type"]
        if kind.startswith("gemma") and (size := text.get("vocab_size")):
            config["vocab_size"] = size  # mlx-lm would put its own default in the text's place
        return config | {"model_type": MODEL_TYPES.get(kind, kind)}

    def _differs(self, key: str, value: Any) -> bool:
        return self.stored.get(key, self.arguments[key]) != value

    def _implied(self) -> Config:
        """Values that the file omits or renames. A default of None means that mlx-lm derives it."""
        return {
            key: self.read[key]
            for key, default in self.arguments.items()
            if self.native and key in self.read and key not in self.stored
            if default is not None and not isinstance(self.read[key], dict)
            if key not in ("model_type", "tie_word_embeddings")
        }

    def _rope_keys(self) -> Config:
        """transformers 5 moved all of these into `rope_parameters`."""
        rope = self.rope.get(FULL) or self.rope
        if "rope_theta" not in rope:
            return {}
        keys = {"rope_theta": rope["rope_theta"], "rotary_emb_base": rope["rope_theta"]}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if rope is self.rope and (part := rope.get("partial_rotary_factor")):
            keys |= {"partial_rotary_factor": part, "rotary_pct": part}
        if "rope_parameters" in self.arguments:
            if rope is not self.rope:
                return {"rope_parameters": self.rope}
            keys["rope_parameters"] = rope
        if not self.stored.get("rope_scaling"):
            keys["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
        if local := self.rope.get("sliding_attention"):
            keys["rope_local_base_freq"] = local.get("rope_theta")
        return keys

    def _layer_keys(self) -> Config:
        """transformers describes each layer, where mlx-lm takes a rule."""
        keys: Config = {}
        types = self.read.get("layer_types") if self.native else None
        if types and "layer_types" in self.arguments:
            if self.read["model_type"].startswith("gemma4"):  # whose defaults differ
                keys |= {"layer_types": types} | self._global_attention(types)
        elif types:
            for key in ("full_attention_interval", "sliding_window_pattern"):
                if isinstance(self.arguments.get(key), int):
                    keys[key] = self._period(types)
        if self.arguments and (kinds := self.stored.get("mlp_layer_types")):
            keys["first_k_dense_replace"] = kinds.count("dense")
        return keys

    def _period(self, types: list[str]) -> int:
        period = [*types, FULL].index(FULL) + 1
        if any((kind == FULL) != (number % period == 0) for number, kind in enumerate(types, 1)):
            raise self._unsupported("layer_types", "an irregular pattern")
        return period

    def _global_attention(self, types: list[str]) -> Config:
        """Gemma 4's full-attention layers have sizes of their own."""
        own = {int(index): sizes for index, sizes in self.read.get("per_layer_config", {}).items()}
        sizes = own.get(len(types) - 1, {})
        regular = all(own.get(i, {}) == (sizes if t == FULL else {}) for i, t in enumerate(types))
        if not regular or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise self._unsupported("per_layer_config", "other values than Gemma 4's own")
        keys = {"global_head_dim": sizes.get("head_dim", self.read["head_dim"])}
        heads = sizes.get("num_key_value_heads")
        return keys | ({"num_global_key_value_heads": heads} if heads else {})

    def _refuse_unsupported(self) -> None:
        for key in BUILT_IN if self.arguments else ():
            unread = key in self.defaults and key in self.stored and key not in self.arguments
            if unread and _meaning(self.stored[key]) != _meaning(self.defaults[key]):
                raise self._unsupported(key, repr(self.stored[key]))
        shares = "shared" in (self.read.get("indexer_types") or ())
        if shares and self.config["model_type"] == "glm_moe_dsa":
            raise self._unsupported("indexer_types", "'shared' in some layers")
        # mlx-lm's DeepSeek-V3 router, which GLM shares, always takes a sigmoid, and does not
        # normalise the weight of a single expert.
        if self.arguments.get("scoring_func") == "sigmoid" and "n_group" in self.arguments:
            if (scoring := self.stored.get("scoring_func", "sigmoid")) != "sigmoid":
                raise self._unsupported("scoring_func", repr(scoring))
            if self.stored.get("num_experts_per_tok") == 1 and self.read.get("norm_topk_prob"):
                raise self._unsupported("num_experts_per_tok", "1 with norm_topk_prob")

    def _unsupported(self, key: str, value: str) -> MTPError:
        return MTPError(
            f"this model's config.json sets {key} to {value}, which mlx-lm's "
            f"{self.config['model_type']} model cannot run; name another model"
        )


def _arguments(config: Config, kind: str) -> Config:
    """The keys that mlx-lm reads for the text, with their defaults. Empty if that is not known."""
    try:
        text_only = kind.startswith("qwen3_5")
        known = qwen3_5.TextModelArgs if text_only else classes_of(config | {"model_type": kind})[1]
    except ValueError:
        return {}
    names = {field.name: field.default for field in fields(known)} if is_dataclass(known) else {}
    return {} if "text_config" in names else names


def _read(kind: str, stored: Config) -> tuple[Config, Config]:
    """transformers' values and its defaults. Both are empty for a config that it does not take."""
    kind = f"{kind}_text" if f"{kind}_text" in CONFIG_MAPPING else kind
    given = {k: deepcopy(v) for k, v in stored.items() if not k.startswith(("quant", "model_type"))}
    # transformers would drop the base when a model card's `rope_scaling` is pasted beside it.
    if given.get("rope_scaling") and "rope_theta" in (rope := given.get("rope_parameters") or {}):
        kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        given["rope_scaling"] = kept | given["rope_scaling"]
    try:
        known = CONFIG_MAPPING[kind]
        read, defaults = known(**given).to_diff_dict(), known().to_diff_dict()
    except Exception:  # its validation raises kinds of its own
        return {}, {}
    aliases = {alias: read[key] for alias, key in known.attribute_map.items() if key in read}
    return aliases | read, defaults


def _meaning(value: Any) -> Any:
    """GELU's forms differ only by rounding, and attention among image tokens never meets text."""
    if isinstance(value, str) and value.startswith("gelu"):
        return "gelu"
    return "silu" if value == "swish" else None if not value or value == "vision" else value
