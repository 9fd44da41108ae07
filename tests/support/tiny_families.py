"""Writes tiny MoE and Gemma 4 checkpoints, in their publishers' layouts and in float32.

Their layers add little to a token's embedding, and their heads pass the embedding on. So a head
is often right, and often wrong.
"""

import copy
import json
import re

import mlx.core as mx
import mlx_lm
import numpy as np
import tiny
from mlx.utils import tree_flatten
from mlx_lm.models import gemma4_text
from mlx_lm.utils import _get_classes
from tiny import VOCAB, WIDTH

SLIDING, FULL, WINDOW = "sliding_attention", "full_attention", 16
SPOKEN = np.arange(65, 113)  # the tokens with long output rows: the text never ends

_MOE = tiny.SHAPES | {
    "moe_intermediate_size": 192,  # more than one FP8 block, and less than two
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
    "rope_theta": 10_000,
}
_QWEN = _MOE | {
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", FULL],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "partial_rotary_factor": 0.25,
}
_NEXT_TOKEN = _MOE | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "rope_scaling": None,
}
_LATENT = {key: value for key, value in _NEXT_TOKEN.items() if key != "head_dim"} | {
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
_MROPE = {"rope_type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0.25}
MOE_CONFIGS = {
    "qwen3_5_moe": {
        "text_config": _QWEN
        | {"model_type": "qwen3_5_moe_text", "mtp_num_hidden_layers": 1}
        | {"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
    },
    "qwen3_next": _QWEN | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    "glm4_moe": _NEXT_TOKEN
    | {"use_qk_norm": True, "attention_bias": True, "partial_rotary_factor": 0.5},
    "glm4_moe_lite": _LATENT,
    "deepseek_v3": _LATENT | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    # The indexer keeps fewer tokens than most prompts have. With many heads, no scores tie at 0.
    "glm_moe_dsa": {key: value for key, value in _LATENT.items() if not key.startswith("rope")}
    | {"index_head_dim": 32, "index_n_heads": 24, "index_topk": 8, "attention_bias": False}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "n_group": 1}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000}},
}

_GEMMA = tiny.SHAPES | {
    "model_type": "gemma4_text",
    "hidden_size": 2 * WIDTH,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "final_logit_softcapping": 30.0,
}
GEMMA_CONFIGS = {
    "gemma4": _GEMMA
    | {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gemma4_edge": _GEMMA
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCAB},
}
NEMOTRON = {k: v for k, v in _NEXT_TOKEN.items() if not k.startswith(("first_k", "rope"))} | {
    "model_type": "nemotron_h",
    "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"],
    "mtp_layers_block_type": ["attention", "moe"],
    "num_hidden_layers": 5,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 64,
    "use_conv_bias": True,
    **dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False),
}
# Further models, which are made only to be written as GGUFs.
_NO_HEAD = tiny.SHAPES | {"rope_theta": 500, "tie_word_embeddings": False}
_SHORT_YARN = _YARN | {"original_max_position_embeddings": 64}
HEADLESS = {
    "qwen2": _NO_HEAD | {"head_dim": 32, "rope_scaling": _SHORT_YARN},
    "qwen3": _NO_HEAD | {"tie_word_embeddings": True},
    "qwen3_moe": _MOE | {"num_experts": 4, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "gemma3_text": _NO_HEAD
    | {"num_hidden_layers": 6, "sliding_window": WINDOW, "query_pre_attn_scalar": 64}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": True},
    "gpt_oss": _NO_HEAD
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW}
    | {"rope_scaling": _SHORT_YARN},
    "nemotron_h_dense": {
        k: v for k, v in NEMOTRON.items() if not re.search("moe|exp|next|mtp|_group$", k)
    }
    | {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "mlp"]},
}
NAMES = [*MOE_CONFIGS, *GEMMA_CONFIGS, "nemotron_h"]

# The Qwen head's gains have the published means, by which a head's layout is told.
_GAINS = {"pre_fc_norm": 0.4, "mtp.norm": 2.5, "q_norm": 1.6, "k_norm": 1.6, "post_attention": 1.5}
_GEMMA_GAINS = {"k_norm": 0.3, "post_": 0.2}
_NEXT_TOKEN_NAMES = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.norm.": "shared_head.norm.",
    "mtp.layers.0.": "",
}
NEXT_TOKEN_LAYER = "model.layers.2."


def write(root, name):
    """Returns the model's folder, and the folder that holds its head."""
    if name in GEMMA_CONFIGS:
        return _write_gemma(root / "model", root / "assistant", name)
    if name in HEADLESS:
        config = {"model_type": name} | HEADLESS[name]
        shapes = _model_shapes(config)
        if config["tie_word_embeddings"]:
            shapes.pop("lm_head.weight", None)
        return (save(root / "model", config, one_by_one(_draw(shapes, {}))),) * 2
    if name.startswith("nemotron_h"):  # a GGUF's has either experts or plain MLPs
        last = ["moe"] if name == "nemotron_h_moe" else ["mlp"]
        kinds = {"layers_block_type": NEMOTRON["layers_block_type"][:-1] + last}
        return (_write_nemotron(root / "model", NEMOTRON | kinds),) * 2
    return (_write_moe(root / "model", name),) * 2


def save(folder, config, tensors, file="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": tiny.END, **config}))
    mx.save_safetensors(str(folder / file), {name: mx.array(t) for name, t in tensors.items()})
    tiny.write_tokenizer(folder)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def one_by_one(tensors):
    """Stacked experts, as a tensor each."""
    found = {name: t for name, t in tensors.items() if "switch_mlp" not in name}
    for name in tensors.keys() - found.keys():
        found |= {
            name.replace("switch_mlp", f"experts.{e}"): t for e, t in enumerate(tensors[name])
        }
    return found


def _fused(tensors):
    found = {name: t for name, t in tensors.items() if "switch_mlp" not in name}
    for mlp in {name.partition("switch_mlp")[0] for name in tensors.keys() - found.keys()}:
        gate, up, down = (
            tensors[f"{mlp}switch_mlp.{p}_proj.weight"] for p in ("gate", "up", "down")
        )
        found[f"{mlp}experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        found[f"{mlp}experts.down_proj"] = down
    return found


def _shapes(module, prefix=""):
    return {prefix + name: tensor.shape for name, tensor in tree_flatten(module.parameters())}


def _model_shapes(config):
    model, args = _get_classes(config)
    shapes = _shapes(model(args.from_dict(copy.deepcopy(config))))
    published = {"language_model.model.": "model.language_model.", "language_model.lm": "lm"}
    return _renamed(shapes, published)


def _renamed(tensors, prefixes):
    def renamed(name):
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _draw(shapes, gains, seed=0):
    normal = np.random.default_rng(seed).standard_normal
    tensors = {}
    for name, shape in shapes.items():
        noise = normal(shape, np.float32)
        if name.endswith(("bias", "A_log")):
            tensors[name] = 0.1 * noise
        elif len(shape) == 1:
            mean = next((gain for part, gain in gains.items() if part in name), 1.0)
            tensors[name] = mean * (1 + 0.1 * noise)
        elif "conv1d" in name:
            tensors[name] = 0.5 * noise.swapaxes(1, 2).copy()
        else:
            adds = re.search(r"\.(o|out|down)_proj", name)
            tensors[name] = noise * (0.22 if adds else 1) / shape[-1] ** 0.5
    return tensors


def _lengths():
    return np.where(np.isin(np.arange(VOCAB), SPOKEN), 1, 0.1).astype(np.float32)[:, None]


def _write_moe(folder, name):
    config = {"model_type": name, **MOE_CONFIGS[name]}
    decoder = "model.language_model." if "text_config" in config else "model."
    shapes = _model_shapes(config)
    for path in [path for path in shapes if "embed_q" in path]:
        (heads, rank, keys), values = (
            shapes.pop(path),
            shapes.pop(path.replace("embed_q", "unembed_out"))[1],
        )
        shapes[path.replace("embed_q", "kv_b_proj")] = (heads * (keys + values), rank)
    shapes |= _renamed(shapes, {f"{decoder}layers.1.": "mtp.layers.0."})
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes |= {f"mtp.{norm}.weight": (WIDTH,) for norm in norms}
    tensors = _draw(shapes | {"mtp.fc.weight": (WIDTH, 2 * WIDTH)}, _GAINS)
    # A leaning towards the next letter keeps greedy text out of short loops.
    embeddings = tensors[f"{decoder}embed_tokens.weight"]
    tensors["lm_head.weight"][np.roll(SPOKEN, -1)] += 0.4 * embeddings[SPOKEN]
    embeddings *= WIDTH**0.5
    tensors["lm_head.weight"] *= 3 * _lengths()
    tensors["mtp.fc.weight"] *= 0.3
    tensors["mtp.fc.weight"][:, :WIDTH] = np.diag(1 / tensors["mtp.pre_fc_norm_embedding.weight"])
    if name.startswith("qwen"):
        raw = [path for path in tensors if "norm" in path and "linear_attn" not in path]
        tensors |= {path: tensors[path] - 1 for path in raw}
        return save(folder, config, (_fused if name == "qwen3_5_moe" else one_by_one)(tensors))

    tensors = one_by_one(tensors)
    head = {path: tensors.pop(path) for path in list(tensors) if path.startswith("mtp.")}
    head = _renamed(head, {old: NEXT_TOKEN_LAYER + new for old, new in _NEXT_TOKEN_NAMES.items()})
    head[f"{NEXT_TOKEN_LAYER}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    head[f"{NEXT_TOKEN_LAYER}shared_head.head.weight"] = tensors["lm_head.weight"]
    if name == "deepseek_v3":  # mlx-lm skips a next-token layer only if it is layer 61
        return save(save(folder, config, tensors), config, head, "mtp.safetensors")
    return save(folder, config, tensors | head)


def _write_nemotron(folder, config):
    shapes = _model_shapes(config)
    shapes |= _renamed(
        shapes, {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."}
    )
    shapes |= {
        f"mtp.layers.{n}.weight": (WIDTH,) for n in ("0.enorm", "0.hnorm", "1.final_layernorm")
    }
    shapes["mtp.layers.0.eh_proj.weight"] = (WIDTH, 2 * WIDTH)
    published = {"fc1.": "up_proj.", "fc2.": "down_proj."}
    shapes = {re.sub(r"fc\d\.", lambda m: published[m[0]], n): s for n, s in shapes.items()}
    tensors = _draw(shapes, {})
    embeddings = tensors["backbone.embeddings.weight"]
    tensors["lm_head.weight"][np.roll(SPOKEN, -1)] += 0.4 * embeddings[SPOKEN]
    embeddings *= WIDTH**0.5
    tensors["lm_head.weight"] *= 3 * _lengths()
    tensors["mtp.layers.0.eh_proj.weight"] *= 0.3
    tensors["mtp.layers.0.eh_proj.weight"][:, :WIDTH] = np.eye(WIDTH)
    return save(folder, config, one_by_one(tensors))


def _write_gemma(folder, assistant, name):
    text, decoder = GEMMA_CONFIGS[name], "model.language_model."
    config = {"model_type": "gemma4", "vocab_size": VOCAB, "text_config": text}
    shapes = {
        n.replace("experts.switch_glu", "switch_mlp"): s for n, s in _model_shapes(config).items()
    }
    tensors = _fused(_draw(shapes, _GEMMA_GAINS, seed=4))  # its greedy text has no short loops
    # Tied embeddings would favour the token just read, but for a final gain of either sign.
    tensors[f"{decoder}norm.weight"] *= np.resize(np.float32([4, -4]), 2 * WIDTH)
    tensors[f"{decoder}layers.0.post_feedforward_layernorm.weight"] *= 10
    embeddings = tensors[f"{decoder}embed_tokens.weight"]
    embeddings *= _lengths()
    model, _ = mlx_lm.load(str(save(folder, config, tensors)))

    edge = name == "gemma4_edge"
    own = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    own |= {
        "layer_types": [SLIDING, FULL],
        "final_logit_softcapping": None,
        "enable_moe_block": False,
    }
    text = (_GEMMA if edge else text) | own
    args = gemma4_text.ModelArgs.from_dict(text)
    shapes = {
        "pre_projection.weight": (WIDTH, 4 * WIDTH),
        "post_projection.weight": (2 * WIDTH, WIDTH),
        "model.embed_tokens.weight": (VOCAB, WIDTH),
        "model.norm.weight": (WIDTH,),
    }
    for index in range(2):
        shapes |= _shapes(gemma4_text.DecoderLayer(args, index), f"model.layers.{index}.")
    tensors = _draw(
        shapes | ({"masked_embedding.centroids.weight": (32, WIDTH)} if edge else {}), _GEMMA_GAINS
    )
    # Each spoken token gets an axis of its own, where the output holds what the model says next.
    axes = np.eye(WIDTH, len(SPOKEN)) * WIDTH**0.5
    spoken = embeddings[SPOKEN] * (2 * WIDTH) ** 0.5
    tensors["pre_projection.weight"] *= 0.1
    tensors["pre_projection.weight"][:, : 2 * WIDTH] = axes @ np.linalg.pinv(spoken.T)
    following = np.array(model(mx.array(SPOKEN)[None])[0])
    tensors["model.embed_tokens.weight"][:, : len(SPOKEN)] = following.T / WIDTH**0.5
    if edge:
        tensors["masked_embedding.token_ordering"] = np.random.default_rng(0).permutation(VOCAB)
    config = {
        "model_type": "gemma4_assistant",
        "text_config": text,
        "backbone_hidden_size": 2 * WIDTH,
        "use_ordered_embeddings": edge,
        "num_centroids": 32,
        "centroid_intermediate_top_k": 24,
    }
    return folder, save(assistant, config, tensors)
