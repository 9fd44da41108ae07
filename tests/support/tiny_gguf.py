"""Writes the tiny checkpoints as llama.cpp's converter would, and asks llama-server about them."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import gguf
import numpy as np
import tiny
import tiny_families
from transformers.convert_slow_tokenizer import bytes_to_unicode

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
    "block_count": "num_hidden_layers",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def converted(folder):
    """The architecture, its metadata and its tensors."""
    config = tiny_families.config_of(folder)
    text = config.get("text_config", config)
    tensors = {
        name.replace("language_model.", ""): np.array(tensor)
        for name, tensor in tiny.read_tensors(folder).items()
    }
    values = {key: text[ours] for key, ours in COMMON.items() if ours in text}
    family = {"l": _llama, "q": _qwen, "g": _gemma}[config["model_type"][0]]
    architecture, own, tensors = family(config, text, tensors)
    return architecture, values | own, tensors


def write(path, architecture, values, tensors, general=None, **splitting):
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    symbols = bytes_to_unicode()
    tokens = [symbols[byte] for byte in range(256)] + ["<|start|>", "<|end|>", "<|other_end|>"]
    tokens += [f"<|spare_{index}|>" for index in range(len(tokens), tiny.VOCAB - 1)] + ["~~"]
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
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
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
    known = lambda name: names.get_name(name, try_suffixes=(".weight", ".bias"))  # noqa: E731
    return {known(name) or name: tensor for name, tensor in tensors.items()}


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
    count, rope = text["num_hidden_layers"], text["rope_parameters"]
    keys, heads = text["linear_num_key_heads"], text["linear_num_value_heads"]
    order = np.arange(heads).reshape(keys, -1).T.flatten()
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
        "block_count": count + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": text["full_attention_interval"],
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(text["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.conv_kernel": text["linear_conv_kernel_dim"],
        "ssm.state_size": text["linear_key_head_dim"],
        "ssm.group_count": keys,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    if experts := "num_experts" in text:
        values["expert_used_count"] = text["num_experts_per_tok"]
        values["expert_shared_feed_forward_length"] = text["shared_expert_intermediate_size"]
    architecture = "qwen35" + "moe" * experts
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
        "attention.sliding_window": text["sliding_window"],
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
    for key, ours in (("expert_used_count", "top_k_experts"), ("final_logit_softcapping",) * 2):
        values |= {key: text[ours]} if text.get(ours) else {}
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
