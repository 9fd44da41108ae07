"""Tiny checkpoints of families that have no published head, with mlx-lm's initial weights."""

import json

import mlx.core as mx
import tiny
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

OTHER_FAMILIES = {
    "qwen3": {"rope_theta": 10_000, "tie_word_embeddings": False},
    "gemma3_text": {"sliding_window": 16, "sliding_window_pattern": 2},
    "gemma2": {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 2.0},
    "olmo_hybrid": {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    | {f"linear_{kind}_head_dim": 32 for kind in ("key", "value")}
    | {"linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": False, "num_hidden_layers": 4}
    | {"tie_word_embeddings": False, "attention_bias": False},
    "mamba": {"state_size": 8, "conv_kernel": 4, "time_step_rank": 4, "use_bias": False}
    | {"use_conv_bias": True, "tie_word_embeddings": False},
}


def write_other(folder, family):
    config = {"model_type": family, **tiny.SHAPES, **OTHER_FAMILIES[family]}
    model, args = _get_classes(config)
    mx.random.seed(0)
    tensors = dict(tree_flatten(model(args.from_dict(config)).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder
