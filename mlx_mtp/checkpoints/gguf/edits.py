"""Undoes what llama.cpp's converter did to a tensor's values.

Each function here is given the config and a layer's index, and returns a table by the names of
`names.py`. An entry is an edit, or, for a fused tensor, the edit that cuts out each of its parts.
An edit is applied alike to a weight, its scales and its biases.
"""

from collections.abc import Callable

import mlx.core as mx

from ..config import FULL, LINEAR, Config
from . import names

Edit = Callable[[mx.array], mx.array]
Edits = dict[str, Edit | dict[str, Edit]]

_RECURRENT: Edits = {
    "ssm_a": lambda array: mx.log(-array.flatten()),
    "ssm_conv1d.weight": lambda array: array[..., None],
}


def _rows(start: int | None, stop: int | None, groups: int = 1) -> Edit:
    """Those rows of each of `groups` equal parts."""
    return lambda array: mx.unflatten(array, 0, (groups, -1))[:, start:stop].flatten(0, 1)


def _fused_attention(size: int) -> Edits:
    """`size` is the keys' rows, and the values'."""
    queries, keys, values = _rows(0, -2 * size), _rows(-2 * size, -size), _rows(-size, None)
    return {"attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": values}}


def fused(config: Config, layer: int) -> Edits:
    """What any architecture may have."""
    return _fused_attention(config["num_key_value_heads"] * config["head_dim"]) | {
        "ffn_gate_up_exps": {
            "ffn_gate_exps": lambda array: mx.split(array, 2, axis=1)[0],
            "ffn_up_exps": lambda array: mx.split(array, 2, axis=1)[1],
        }
    }


def llama(config: Config, layer: int) -> Edits:
    """llama.cpp's RoPE pairs neighbouring rows of a head, and mlx-lm's pairs its two halves."""

    def halves(array: mx.array) -> mx.array:
        pairs = mx.unflatten(array, 0, (-1, config["head_dim"] // 2, 2))
        return pairs.swapaxes(1, 2).reshape(array.shape)

    return {"attn_q": halves, "attn_k": halves}


def qwen3_next(config: Config, layer: int) -> Edits:
    """In a fused tensor, the rows that go with each key head lie together."""
    edits: Edits = {"ffn_gate_inp_shexp": lambda array: array.reshape(1, -1)}
    if config["layer_types"][layer : layer + 1] != [LINEAR]:
        return edits
    heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    share = config["linear_num_value_heads"] // heads
    gates = 2 * size + share * config["linear_value_head_dim"]
    qkv = _rows(0, size, heads), _rows(size, 2 * size, heads), _rows(2 * size, gates, heads)
    return {
        **edits,
        **_RECURRENT,
        "attn_qkv": lambda array: array,
        "ssm_ba": {"ssm_beta": _rows(0, share, heads), "ssm_alpha": _rows(share, None, heads)},
        "ssm_in": {
            "attn_qkv": lambda array: mx.concatenate([part(array) for part in qkv]),
            "attn_gate": _rows(gates, None, heads),
        },
    }


def qwen3_5(config: Config, layer: int) -> Edits:
    """llama.cpp deals the value heads to the key heads in turn. mlx-lm groups them by key head."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    start = 2 * keys * config["linear_key_head_dim"]
    gates = start + values * config["linear_value_head_dim"]

    def grouped(array: mx.array, axis: int = 0) -> mx.array:
        dealt = mx.unflatten(array, axis, (values // keys, keys, -1))
        return dealt.swapaxes(axis, axis + 1).reshape(array.shape)

    def values_grouped(array: mx.array) -> mx.array:
        return mx.concatenate([array[:start], grouped(array[start:])])

    if "attn_qkv" not in (edits := qwen3_next(config, layer)):
        return edits
    return edits | {
        **dict.fromkeys(("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt"), grouped),
        "attn_qkv": values_grouped,
        "ssm_conv1d.weight": lambda array: values_grouped(array)[..., None],
        "ssm_a": lambda array: mx.log(-grouped(array)),
        "ssm_out": lambda array: grouped(array, axis=1),  # a head's columns are whole groups
        "attn_qkv_gate": {"attn_qkv": _rows(0, gates), "attn_gate": _rows(gates, None)},
        "ssm_beta_alpha": {"ssm_beta": _rows(0, values), "ssm_alpha": _rows(values, None)},
    }


def deepseek(config: Config, layer: int) -> Edits:
    """Early conversions keep the publisher's one matrix for keys and values."""
    heads, keys = config["num_attention_heads"], config["qk_nope_head_dim"]
    return {
        "attn_kv_b": {
            "attn_k_b": lambda array: mx.unflatten(array, 0, (heads, -1))[:, :keys].swapaxes(1, 2),
            "attn_v_b": lambda array: mx.unflatten(array, 0, (heads, -1))[:, keys:],
        }
    }


def nemotron(config: Config, layer: int) -> Edits:
    return _RECURRENT | dict.fromkeys(("ssm_d", "ssm_norm"), mx.flatten)


def gemma3(config: Config, layer: int) -> Edits:
    """The file has each norm's whole gain, and mlx-lm's Gemma 3 adds 1 to what it is given."""
    return {name: lambda gain: gain - 1 for name in names.GEMMA3 | names.TOP if "norm" in name}


def gemma4(config: Config, layer: int) -> Edits:
    edits: Edits = {}
    if config["layer_types"][layer : layer + 1] == [FULL]:
        edits = _fused_attention(config["num_global_key_value_heads"] * config["global_head_dim"])
    if layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]:
        edits |= {name: {} for name in ("attn_k", "attn_v", "attn_k_norm")}  # an earlier layer's
    return edits


def drafter(config: Config, layer: int) -> Edits:
    """The file has the token of each output, and the publishers its distance from the index."""
    return {"d2t": lambda ids: ids - mx.arange(len(ids))}


def eagle(config: Config, layer: int) -> Edits:
    return llama(config, layer) | drafter(config, layer)
