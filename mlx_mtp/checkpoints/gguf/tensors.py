"""Undoes what llama.cpp's converter did to each tensor: its name, its order and its fusion."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mlx.core as mx
from huggingface_hub.utils import tqdm

from ...errors import MTPError
from ...progress import progress_file
from ..config import Config, text_config
from .config import LINEAR, SLIDING, dtype_of
from .file import ASSISTANT, Gguf, Tensor
from .quants import loaded_bytes, read_arrays

Edit = Callable[[mx.array], mx.array]

_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_NEXTN = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_PROJECTIONS = ("gate", "up", "down")
_LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PROJECTIONS},
}
_QWEN = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_exps": f"mlp.switch_mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PROJECTIONS},
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.switch_glu.{part}_proj" for part in _PROJECTIONS},
}
# What the config has taken in, a head's copies of the model's matrices, and unused centroids.
_SKIPPED = re.compile(r"rope_freqs|nextn\.(embed_tokens|shared_head_head)|masked_embd")


class Parameter(NamedTuple):
    name: str  # in mlx-lm's model, or in the head
    rows: slice  # of a fused tensor
    edit: Edit  # applied alike to a weight, its scales and its biases


Plan = dict[Tensor, list[Parameter]]


def plan(file: Gguf, config: Config, head: bool = False) -> Plan:
    """What becomes of each tensor of the model, or of its head."""
    text = text_config(config)
    count, assistant = text["num_hidden_layers"], file.architecture == ASSISTANT
    prefix = "language_model." * ("text_config" in config and not assistant)
    found: Plan = {}
    for name, tensor in file.tensors.items():
        match = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        index = int(match[1]) if match else -1
        wanted = assistant or (index == count if head else index < count)
        if not wanted or _SKIPPED.search(name):
            continue
        try:
            if match and match[2].rpartition(".")[0] not in _NEXTN:
                path = "layers.0." if index == count else f"{prefix}model.layers.{index}."
                found[tensor] = list(_in_layer(file, text, index, match[2], tensor, path))
            else:
                own = _renamed(match[2], _NEXTN) if match else prefix + _renamed(name, _TOP)
                found[tensor] = [Parameter(own, slice(None), _unchanged)]
        except KeyError:
            raise MTPError(
                f"{file} has a tensor {name}, which is no part of a {file.architecture} model "
                "that can be read; choose another GGUF, or the model's MLX conversion"
            ) from None
    return found


def planned_bytes(tensors: Plan, config: Config) -> int:
    return sum(loaded_bytes(tensor, dtype_of(config)) for tensor, used in tensors.items() if used)


def read_planned(tensors: Plan, config: Config, label: str) -> dict[str, mx.array]:
    """Read one tensor at a time. The largest go first, while there is room for their copies."""
    found: dict[str, mx.array] = {}
    total = sum(tensor.nbytes for tensor in tensors)
    with tqdm(
        desc=label,
        total=total,
        unit="B",
        unit_scale=True,
        delay=1,
        leave=False,
        file=progress_file(),
    ) as bar:
        for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes):
            found |= _read(tensor, tensors[tensor], dtype_of(config))
            mx.clear_cache()
            bar.update(tensor.nbytes)
    return found


def _read(tensor: Tensor, parameters: list[Parameter], dtype: mx.Dtype) -> dict[str, mx.array]:
    exact = any(parameter.name.endswith("A_log") for parameter in parameters)
    arrays = read_arrays(tensor, mx.float32 if exact else dtype) if parameters else []
    found = {}
    for name, rows, edit in parameters:
        names = name, *(name.removesuffix("weight") + part for part in ("scales", "biases"))
        for own, array in zip(names, arrays, strict=False):
            found[own] = mx.contiguous(edit(array[:, rows] if array.ndim == 3 else array[rows]))
    mx.eval(found)
    return found


def _renamed(name: str, table: dict[str, str]) -> str:
    """The table names a whole parameter, or else the module whose weight or bias this is."""
    if name in table:
        return table[name]
    stem, _, suffix = name.rpartition(".")
    return table[stem] + {"weight": ".weight", "bias": ".bias"}[suffix]


def _in_layer(
    file: Gguf, text: Config, index: int, name: str, tensor: Tensor, path: str
) -> Iterator[Parameter]:
    qwen, llama = file.architecture.startswith("qwen"), file.architecture == "llama"
    table = _QWEN if qwen else _LLAMA if llama else _GEMMA
    shares_kv = index >= text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)
    stem, dot, suffix = name.partition(".")
    for part, rows in _unfused(text, index, stem, tensor).items():
        if not qwen and not llama and shares_kv and part in ("attn_k", "attn_v", "attn_k_norm"):
            continue  # Gemma's last layers read earlier layers' keys and values
        edit = _qwen_edit(text, part) if qwen else _llama_edit(text, part) if llama else _unchanged
        yield Parameter(path + _renamed(part + dot + suffix, table), rows, edit)


def _unfused(text: Config, index: int, stem: str, tensor: Tensor) -> dict[str, slice]:
    """The tensors that one was joined from, with their rows in it."""
    kinds = text.get("layer_types", [])
    kind, total = kinds[index] if index < len(kinds) else None, tensor.shape[-2:][0]
    if stem == "attn_qkv" and kind != LINEAR:
        own = "global_head_dim" in text and kind != SLIDING
        heads = text["num_global_key_value_heads" if own else "num_key_value_heads"]
        size = heads * text["global_head_dim" if own else "head_dim"]
        return {
            "attn_q": slice(-2 * size),
            "attn_k": slice(-2 * size, -size),
            "attn_v": slice(-size, None),
        }
    if stem == "attn_qkv_gate":
        cut = total - text["linear_num_value_heads"] * text["linear_value_head_dim"]
        return {"attn_qkv": slice(cut), "attn_gate": slice(cut, None)}
    halves = {
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    if stem in halves:
        return {halves[stem][0]: slice(total // 2), halves[stem][1]: slice(total // 2, None)}
    return {stem: slice(None)}


def _unchanged(array: mx.array) -> mx.array:
    return array


def _llama_edit(text: Config, stem: str) -> Edit:
    """llama.cpp's RoPE pairs neighbouring rows of a head, and mlx-lm's pairs its two halves."""
    half = text["head_dim"] // 2

    def halves(array: mx.array) -> mx.array:
        return mx.unflatten(array, 0, (-1, half, 2)).swapaxes(1, 2).reshape(array.shape)

    return halves if stem in ("attn_q", "attn_k") else _unchanged


def _qwen_edit(text: Config, stem: str) -> Edit:
    """llama.cpp deals the value heads to the key heads in turn. mlx-lm groups them by key head."""
    keys = text["linear_num_key_heads"]
    share, start = text["linear_num_value_heads"] // keys, 2 * keys * text["linear_key_head_dim"]

    def grouped(array: mx.array, axis: int = 0) -> mx.array:
        dealt = mx.unflatten(array, axis, (share, keys, -1))
        return dealt.swapaxes(axis, axis + 1).reshape(array.shape)

    def values_grouped(array: mx.array) -> mx.array:
        return mx.concatenate([array[:start], grouped(array[start:])])

    edits: dict[str, Edit] = {
        **dict.fromkeys(("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt"), grouped),
        "attn_qkv": values_grouped,
        "ssm_conv1d": lambda array: values_grouped(array)[..., None],
        "ssm_a": lambda array: mx.log(-grouped(array)),
        "ssm_out": lambda array: grouped(array, axis=1),  # a head's columns are whole groups
        "ffn_gate_inp_shexp": lambda array: array.reshape(1, -1),
    }
    return edits.get(stem, _unchanged)
