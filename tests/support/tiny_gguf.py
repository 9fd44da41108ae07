"""Writes the tiny checkpoints as llama.cpp's converter would, and asks llama-server about them."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import tiny
import tiny_families
from transformers.convert_slow_tokenizer import bytes_to_unicode

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server")

ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
NEXTN = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
COMMON = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "block_count": "num_hidden_layers",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
}


def converted(folder, head=True):
    """The architecture, its metadata and its tensors."""
    config = tiny_families.config_of(folder)
    text = config.get("text_config", config)
    tensors = {
        name.replace("language_model.", ""): np.array(tensor)
        for name, tensor in tiny.read_tensors(folder).items()
    }
    count, kind = text["num_hidden_layers"], config["model_type"]
    if not head:
        tensors = {n: t for n, t in tensors.items() if not re.match(rf"mtp|.*layers.{count}", n)}
    values = {k: text[ours] for k, own in COMMON.items() for ours in own.split() if text.get(ours)}
    family = next(family for start, family in _FAMILIES.items() if kind.startswith(start))
    architecture, own, tensors = family(config, text, _stacked(tensors))
    if any(name.startswith(f"blk.{count}.") for name in tensors):
        own |= {"block_count": count + 1, "nextn_predict_layers": 1}
    return architecture, values | _rope(text) | own, tensors


def vocabulary(*extra):
    """`extra` are the tokens after the two end tokens."""
    symbols = bytes_to_unicode()
    tokens = [symbols[byte] for byte in range(256)] + [
        "<|start|>",
        "<|end|>",
        "<|other_end|>",
        *extra,
    ]
    return tokens + [f"<|spare_{index}|>" for index in range(len(tokens), tiny.VOCAB - 1)] + ["~~"]


def write(path, architecture, values, tensors, general=None, kind="F32", **splitting):
    """Matrices are of that `kind`."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    tokens = vocabulary()
    metadata = {f"{architecture}.{key}": value for key, value in values.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["~ ~"],
        "tokenizer.ggml.token_type": [3 if token.startswith("<|") else 1 for token in tokens],
        "tokenizer.ggml.eos_token_id": tiny.END,
        "tokenizer.ggml.eot_token_id": tiny.OTHER_END,
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }
    for key, value in (metadata | (general or {})).items():
        types = gguf.GGUFValueType
        writer.add_key_value(
            key, value, types.UINT32 if type(value) is int else types.get_type(value)
        )
    for name, tensor in tensors.items():
        stored = np.ascontiguousarray(tensor, np.int64 if name == "d2t" else np.float32)
        own = None
        if name.endswith(".weight") and stored.ndim > 1 and not re.search("conv1d|norm", name):
            own = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(stored, own) if own else stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise(source, path, kind, *flags):
    subprocess.run(
        ["llama-quantize", *flags, source, path, kind, "1"], check=True, capture_output=True
    )
    return path


def _named(architecture, tensors):
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], 8)
    tensors = {name.replace("correction_bias", "correction.bias"): t for name, t in tensors.items()}
    return {names.get_name(n, (".weight", ".bias")) or n: t for n, t in tensors.items()}


def _stacked(tensors):
    """Experts that are stored one by one."""
    found = {name: t for name, t in tensors.items() if not re.search(r"experts\.\d", name)}
    for name in [name for name in tensors if "experts.0." in name]:
        names = (name.replace("experts.0", f"experts.{n}") for n in range(4))
        found[name.replace("experts.0", "experts")] = np.stack([tensors[n] for n in names])
    return found


def _rope(text):
    values = {"rope.freq_base": float(text["rope_theta"])} if "rope_theta" in text else {}
    scaling = text.get("rope_scaling") or {}
    if (kind := scaling.get("type", scaling.get("rope_type"))) in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(scaling["factor"])}
    if kind == "yarn":
        values["rope.scaling.original_context_length"] = scaling["original_max_position_embeddings"]
    return values


def _plain(config, text, tensors):
    """Qwen2, Qwen3 and its MoE, and Gemma 3."""
    architecture = config["model_type"].removesuffix("_text").replace("_", "")
    if architecture == "gemma3":
        tensors = {name: tensor + ("norm" in name) for name, tensor in tensors.items()}
    return architecture, {}, _named(architecture, tensors)


def _gpt_oss(config, text, tensors):
    tensors = {name + ".weight" * name.endswith("sinks"): t for name, t in tensors.items()}
    own = {"expert_feed_forward_length": text["intermediate_size"]}
    return "gpt-oss", own, _named("gpt-oss", tensors)


def _glm(config, text, tensors):
    turned = int(text["head_dim"] * text["partial_rotary_factor"])
    return "glm4moe", {"rope.dimension_count": turned}, _named("glm4moe", tensors)


def _deepseek(config, text, tensors):
    plain, turned, rank = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["kv_lora_rank"]
    for name in [name for name in tensors if "kv_b_proj" in name]:
        both = tensors.pop(name).reshape(text["num_attention_heads"], -1, rank)
        tensors[name.replace("kv_b", "k_b")] = both[:, :plain].swapaxes(1, 2)
        tensors[name.replace("kv_b", "v_b")] = both[:, plain:]
    values = {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": text["v_head_dim"],
        "rope.dimension_count": turned,
        "expert_gating_func": 2,
    }
    if text["rope_scaling"]:
        values["rope.scaling.yarn_log_multiplier"] = 0.1 * text["rope_scaling"]["mscale_all_dim"]
    # The gguf package has the names of a next-token layer only under other architectures.
    return "deepseek2", values, _named("glm4moe", _named("deepseek2", tensors))


def _nemotron(config, text, tensors):
    count, kinds, found = text["num_hidden_layers"], text["layers_block_type"], {}
    edits = {
        "conv1d.weight": lambda t: t[:, 0],
        "A_log": lambda t: -np.exp(t)[:, None],
        "D": lambda t: t[:, None],
        "norm.weight": lambda t: t.reshape(text["n_groups"], -1),
    }
    for name, tensor in tensors.items():
        tensor = edits.get(name.partition("mixer.")[2], np.array)(tensor)
        for theirs, ours in {
            r"mtp.layers.0.(enorm|hnorm|eh_proj)": rf"blk.{count}.nextn.\1",
            "mtp.layers.1.final_layernorm": f"blk.{count}.nextn.shared_head_norm",
            "mtp.layers.1.norm": f"blk.{count}.post_attention_norm",
            r"mtp.layers.\d": f"backbone.layers.{count}",
            r"backbone(.*)mixer.experts": r"model\1mlp.experts",
            "dt_bias": "dt.bias",
        }.items():
            name = re.sub(theirs, ours, name)
        found[name] = tensor
    head = "mtp.layers.0.enorm.weight" in tensors
    values = {
        "attention.head_count_kv": [int(kind == "attention") for kind in kinds] + [1] * head,
        "feed_forward_length": [{"mlp": 128, "moe": 64}.get(k, 0) for k in kinds] + [64] * head,
        "ssm.conv_kernel": text["conv_kernel"],
        "ssm.state_size": text["ssm_state_size"],
        "ssm.group_count": text["n_groups"],
        "ssm.time_step_rank": text["mamba_num_heads"],
        "ssm.inner_size": text["mamba_num_heads"] * text["mamba_head_dim"],
        "attention.layer_norm_rms_epsilon": text["layer_norm_epsilon"],
    }
    if experts := "moe" in kinds:
        values["expert_shared_feed_forward_length"] = text["moe_shared_expert_intermediate_size"]
        values["moe_latent_size"] = text["moe_latent_size"]
    architecture = "nemotron_h" + "_moe" * experts
    return architecture, values, _named(architecture, found)


def _llama(config, text, tensors):
    half, base = text["head_dim"] // 2, float(text.get("rope_theta", 10_000))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    for name in filter(re.compile(r"\.[qk]_proj").search, list(tensors)):
        halves = tensors[name].reshape(-1, 2, half, text["hidden_size"])
        tensors[name] = halves.swapaxes(1, 2).reshape(tensors[name].shape)
    if scaling := text.get("rope_scaling"):
        context, factor = scaling["original_max_position_embeddings"], scaling["factor"]
        turns = context / (2 * np.pi * base ** (np.arange(half) / half))
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = 1 / ((1 - kept) / factor + kept)
    return "llama", {"rope.freq_base": base}, _named("llama", tensors)


def _qwen(config, text, tensors):
    count, rope = text["num_hidden_layers"], text.get("rope_parameters", text)
    keys, heads = text["linear_num_key_heads"], text["linear_num_value_heads"]
    is_next = config["model_type"] == "qwen3_next"
    order = np.arange(heads) if is_next else np.arange(heads).reshape(keys, -1).T.flatten()
    rows = (order[:, None] * (size := text["linear_value_head_dim"]) + np.arange(size)).flatten()
    start = 2 * keys * text["linear_key_head_dim"]
    mixed = np.concatenate([np.arange(start), start + rows])
    edits = {
        "in_proj_qkv.weight": lambda t: t[mixed],
        "conv1d.weight": lambda t: t[mixed, 0],
        "in_proj_z.weight": lambda t: t[rows],
        "in_proj_a.weight": lambda t: t[order],
        "in_proj_b.weight": lambda t: t[order],
        "dt_bias": lambda t: t[order],
        "A_log": lambda t: -np.exp(t[order]),
        "out_proj.weight": lambda t: t[:, rows],
    }
    for name in [name for name in tensors if "qkvz" in name]:
        by_head = tensors.pop(name).reshape(keys, -1, text["hidden_size"])
        cuts = np.cumsum([text["linear_key_head_dim"]] * 2 + [heads // keys * size])
        *qkv, gates = (part.reshape(-1, text["hidden_size"]) for part in np.split(by_head, cuts, 1))
        layer = name.split(".")[2]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(qkv)
        tensors[f"blk.{layer}.attn_gate.weight"] = gates
    found = {}
    for name, tensor in tensors.items():
        if edit := edits.get(name.partition("linear_attn.")[2]):
            tensor = edit(tensor)
        elif "norm" in name and "linear_attn" not in name:
            tensor = tensor + 1
        if name.startswith("mtp.") and (own := NEXTN.get(name.split(".")[1])):
            name = f"blk.{count}.nextn.{own}.weight"
        name = name.replace("mtp.layers.0", f"model.layers.{count}").replace(
            "dt_bias", "dt_proj.bias"
        )
        found[name + ".weight" * name.endswith("_proj")] = (
            tensor[0] if "expert_gate" in name else tensor
        )
    values = {
        "full_attention_interval": text["full_attention_interval"],
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(text["head_dim"] * rope["partial_rotary_factor"]),
        "ssm.conv_kernel": text["linear_conv_kernel_dim"],
        "ssm.state_size": text["linear_key_head_dim"],
        "ssm.group_count": keys,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    values |= {} if is_next else {"rope.dimension_sections": [*rope["mrope_section"], 0]}
    architecture = "qwen3next" if is_next else "qwen35" + "moe" * ("num_experts" in text)
    return architecture, values, _named(architecture, found)


def _gemma(config, text, tensors):
    slides, size = (
        [kind == tiny_families.SLIDING for kind in text["layer_types"]],
        text["global_head_dim"],
    )
    heads = text["num_key_value_heads"]
    first_shared = len(slides) - text["num_kv_shared_layers"]
    widths = [1 + (text["use_double_wide_mlp"] and n >= first_shared) for n in range(len(slides))]
    values = {
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": text["num_kv_shared_layers"],
        "attention.head_count_kv": [
            heads if s else text.get("num_global_key_value_heads", heads) for s in slides
        ],
        "feed_forward_length": [text["intermediate_size"] * width for width in widths],
        "embedding_length_per_layer_input": text["hidden_size_per_layer_input"],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        values |= {key: size, f"{key}_swa": text["head_dim"]}
    found = {"rope_freqs.weight": np.where(np.arange(size // 2) < size // 8, 1, 1e30)}
    for name, tensor in tensors.items():
        name = re.sub(r"model\.layers(.*)router\.scale", r"blk\1ffn_gate_inp.scale", name)
        name = re.sub(r"model\.layers(.*)router\.per_.*", r"blk\1ffn_down_exps.scale", name)
        name = re.sub(r"^(pre|post)_projection", r"nextn.\g<0>", name)
        found[name + ".weight" * name.endswith(("_proj", "layer_scalar"))] = tensor
    found = _named("gemma4", {n: t for n, t in found.items() if not n.startswith("masked")})
    if "backbone_hidden_size" not in config:
        return "gemma4", values, found
    own = {
        "embedding_length_out": config["backbone_hidden_size"],
        "nextn_predict_layers": len(slides),
    }
    return "gemma4-assistant", values | own, found


_FAMILIES = {
    "llama": _llama,
    **dict.fromkeys(("qwen3_5", "qwen3_next"), _qwen),
    **dict.fromkeys(("qwen", "gemma3"), _plain),
    **dict.fromkeys(("deepseek", "glm4_moe_lite"), _deepseek),
    **{"gemma4": _gemma, "gpt_oss": _gpt_oss, "glm4_moe": _glm, "nemotron": _nemotron},
}
_DRAFTER = {
    r"^hidden_norm": "enc.output_norm",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"^markov_head.": "",
    r"^candidate_selector.([a-z]+)_.*": r"selector_\1.weight",
    r"^layers(.*)attention_conv": r"blk\1attn_conv",
    r"^layers(.*)mlp_conv": r"blk\1ffn_conv",
    r"conv.base_kernel": "conv_base",
    r"conv.kernel_projection": "conv_proj",
    r"layer_scalar": "layer_scalar.weight",
    r"^layers": "model.layers",
}


def block_drafter(reference):
    """The arguments of `write` for a `block_drafters.Reference`."""
    kind, tensors = reference.kind, {}
    keys = kind.config | kind.config.get("dflash_config", {})
    keys |= keys.get("transformer_layer_config", {})
    for name, tensor in reference.weights.items():
        for theirs, ours in _DRAFTER.items():
            name = re.sub(theirs, ours, name)
        tensors[name] = np.array(tensor)
    own = {key: key for key in keys if key.startswith(("block_size", "conv_", "selector_"))}
    own |= {"attention.causal": "is_causal", "embedding_scale": "input_embedding_scale"}
    own |= {"logit_scale": "output_multiplier", "attention.key_length": "global_head_dim"}
    values = {key: keys[ours] for key, ours in [*COMMON.items(), *own.items()] if ours in keys}
    values |= {"context_length": 4096, "attention.layer_norm_rms_epsilon": 1e-6}
    values |= {"target_layers": [tap + 1 for tap in kind.taps], "rope.freq_base": 500.0}
    values |= {"attention.sliding_window_pattern": [bool(window) for window in kind.window]}
    values |= {"sample_from_anchor": kind.first == 0} if "markov" in kind.traits else {}
    tensors |= {"d2t": np.array(reference.ids)} if "few tokens" in kind.traits else {}
    tensors = _named("gemma4" if "gemma" in kind.traits else "qwen3", tensors)
    return "dflash", values, tensors, {"tokenizer.ggml.mask_token_id": keys["mask_token_id"]}


def eagle_head(eagle):
    """The arguments of `write` for an `eagle.Eagle`."""
    keys = eagle.keys
    values = {key: keys[ours] for key, ours in COMMON.items() if keys.get(ours)}
    values |= {"context_length": 4096, "block_count": 1, "rope.freq_base": keys["rope_theta"]}
    values |= {"target_layers": [tap + 1 for tap in eagle.taps], "target_hidden_size": tiny.WIDTH}
    values["norm_before_residual"] = keys["norm_before_residual"]
    tensors = {"d2t": eagle.ids}
    for name, tensor in eagle.weights.items():
        if re.search("[qk]_proj", name):  # each row is followed by the one that RoPE pairs it with
            halves = tensor.reshape(-1, 2, keys["head_dim"] // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        name = name.replace("layers.0.hidden_norm", "blk.0.attn_norm_2")
        tensors[re.sub("^(layers|embed|norm)", r"model.\1", name)] = tensor
    return "eagle3", values, _named("llama", tensors)


@contextmanager
def llama_server(path, template="chatml"):
    """Yields a function that posts JSON to one of its routes."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = (
        f"--port {port} -t 1 -c 512 -b 128 -np 1 -ctk f32 -ctv f32 -fa off --no-warmup --no-jinja"
    )
    command = ["llama-server", "-m", path, *flags.split(), "--chat-template", template]
    direct, log = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        path.with_suffix(".log"),
    )

    def post(route, **body):
        with direct.open(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode(), 60) as reply:
            return json.load(reply)

    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            while not _is_up(post):
                assert server.poll() is None, log.read_text(errors="replace")[-1500:]
                time.sleep(0.05)
            yield post
        finally:
            server.kill()


def _is_up(post):
    try:
        return post("/tokenize", content="a")
    except OSError:
        return False
