"""Tiny checkpoints of the families that only mlx-vlm has, in their publishers' layouts.

transformers draws and saves each model. Its head is made of the tensors of the model's last layer.
The windows and the indexers' budgets are far shorter than the tests' texts.
"""

import json
import re
import shutil

import mlx.core as mx
import numpy as np
import tiny
import torch
import transformers
from tiny import VOCAB, WIDTH

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_attention_heads": 2,
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "eos_token_id": tiny.END,
    "pad_token_id": None,
    "dtype": "float32",
}
_QWEN = _COMMON | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "head_dim": 64,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "indexer_head_dim"), 32),
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_conv_kernel_dim": 4,
    "hc_count": 4,
    "hc_lowrank": 64,
    "indexer_n_heads": 24,  # with many heads, no scores tie at 0
    "indexer_kv_heads": 1,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0.25}
    | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_QWEN_MOE = _QWEN | {
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}
_SPARSE = {"index_n_heads": 24, "index_head_dim": 32, "n_routed_experts": 4, "q_lora_rank": 64}
_SPARSE |= {"hc_sinkhorn_iters": 2}
_DEEPSEEK = _COMMON | _SPARSE
_DEEPSEEK |= {
    "num_hidden_layers": 3,
    "compress_ratios": [4, 128, 0, 0],
    "num_hash_layers": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 16,
    "index_topk": 3,
    **{"index_block": 2, "index_keep": 2},  # mlx-vlm's shortcut, as it is from 4,096 tokens on
    "num_nextn_predict_layers": 1,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256}
    | {"beta_fast": 32, "beta_slow": 1},
}
_GLM = _COMMON | _SPARSE
_GLM |= {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "indexer_types": ["full", "full", "shared"],
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    **dict.fromkeys(("kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "linear_head_dim"), 64),
    "linear_num_heads": 2,
    "index_topk": 8,
    "index_kpool": 4,
    "num_nextn_predict_layers": 1,
}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
_TOWER |= {"out_hidden_size": WIDTH}
CONFIGS = {
    "qwen4_exp": {
        "text_config": _QWEN_MOE | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid"},
        "vision_config": _TOWER | {"num_position_embeddings": 4},
    },
    "deepseek_v4": _DEEPSEEK,
    "glm5_next": {
        "text_config": _GLM,
        "vision_config": _TOWER | {"projection_intermediate_size": 32},
    },
    "qwen4_text": _QWEN | {"intermediate_size": 64},
    "qwen4_moe_text": _QWEN_MOE,
}
MAIN = ["qwen4_exp", "deepseek_v4", "glm5_next"]
# Long output rows for a few letters only: the text never ends, and any guess is often right.
_SPOKEN = np.where(np.isin(np.arange(VOCAB), list(b"abcdef")), 3, 0.1)[:, None]
_PUBLISHED = {r"^model\.": "", "embed_tokens": "embed", "lm_head": "head"}
_PUBLISHED |= {r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}


def write(folder, name):
    """Returns transformers' model."""
    config = {"model_type": name} | CONFIGS[name]
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    sees = "vision_config" in config
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_config(settings, attn_implementation="eager").eval()
    rng = np.random.default_rng(0)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.tensor(rng.random((VOCAB, 4)).argsort()[:, :2]))
        elif tensor.is_floating_point():
            tensor.copy_(torch.tensor(_drawn(rng, key, tuple(tensor.shape))))
    model.save_pretrained(folder)
    tensors = tiny.read_tensors(folder)
    if name == "deepseek_v4":  # transformers does not restore all of the publisher's names
        for old, new in _PUBLISHED.items():
            tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    for key, tensor in model.state_dict().items() if name.startswith("qwen") else ():
        if ".experts." in key:  # Qwen publishes them fused
            tensors[key] = mx.array(tensor.numpy())
            tensors = {k: t for k, t in tensors.items() if not re.search(r"experts\.\d", k)}
    tensors |= _head(name, tensors, lambda key, *shape: mx.array(_drawn(rng, key, shape)))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return model


def with_dspark(source, folder):
    """DeepSeek-V4 with a block drafter of two stages in the place of its head."""
    shutil.copytree(source, folder)
    tensors, rng = tiny.read_tensors(source), np.random.default_rng(1)
    for key in [key for key in tensors if key.startswith("mtp.0.")]:
        tensor, part = tensors.pop(key), key.removeprefix("mtp.0.")
        if part.startswith(("attn", "ffn", "hc_attn", "hc_ffn")):
            tensors[key] = tensors[f"mtp.1.{part}"] = tensor
        elif part.startswith(("norm", "hc_head")):
            tensors[f"mtp.1.{part}"] = tensor
    shapes = {"0.main_proj": (WIDTH, 2 * WIDTH), "0.main_norm": (WIDTH,)}
    shapes |= {f"1.markov_head.markov_w{n}": (VOCAB, 32) for n in (1, 2)}
    for key, shape in (shapes | {"1.confidence_head.proj": (1, WIDTH + 32)}).items():
        tensors[f"mtp.{key}.weight"] = mx.array(_drawn(rng, f"{key}.weight", shape))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    keys = {"target_layer_ids": [0, 2], "block_size": 4, "noise_token_id": 300, "markov_rank": 32}
    return with_config(folder, **{f"dspark_{key}": value for key, value in keys.items()})


def with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _drawn(rng, key, shape):
    """Of a size at which every part moves the logits."""
    values = rng.standard_normal(shape)
    if len(shape) == 1:
        values = 0.2 * values + key.endswith(("norm.weight", "scale"))
    elif "embed" not in key or "proj" in key or "fc_" in key:
        values *= (_SPOKEN if key == "lm_head.weight" else 1) / shape[-1] ** 0.5
    return values.astype(np.float32)


def _head(name, tensors, draw):
    def part(pattern, prefix):
        found = ((re.search(pattern, key), tensor) for key, tensor in tensors.items())
        return {prefix + m.string[m.end() :]: t for m, t in found if m and "visual" not in m.string}

    def fresh(prefix, **shapes):
        return {f"{prefix}{key}.weight": draw(f"{key}.weight", *s) for key, s in shapes.items()}

    norm, square = (WIDTH,), (WIDTH, WIDTH)
    if name == "deepseek_v4":
        own = fresh("mtp.0.", enorm=norm, hnorm=norm, norm=norm, e_proj=square, h_proj=square)
        return own | part(r"layers\.2\.", "mtp.0.") | part("hc_head_", "mtp.0.hc_head_")
    if name == "glm5_next":
        prefix = "model.language_model.layers.3."
        own = fresh(prefix, enorm=norm, hnorm=norm, eh_proj=(WIDTH, 2 * WIDTH))
        own |= fresh(f"{prefix}shared_head.", norm=norm)
        return own | part(r"layers\.1\.(?!hc_)", prefix)
    own = fresh("mtp.", pre_fc_norm_embedding=norm, pre_fc_norm_hidden=(4 * WIDTH,))
    own |= fresh("mtp.", fc_embedding=square, fc_hidden=square)
    mixer = "hyper_connection_mixer."
    return own | part(r"layers\.1\.", "mtp.layers.0.") | part(mixer, f"mtp.{mixer}")
