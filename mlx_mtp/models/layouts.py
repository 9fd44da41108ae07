"""Brings a stored head's tensors into the layout of mlx-lm's layers, without reading any."""

import re
from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import StoredHead
from ..errors import MTPError
from .fitting import Tensors, format_of, lacking

FP8_BLOCK = 128
COPIES = ("embed_tokens.", "shared_head.head.")  # of the model's own matrices, which are shared
_UNUSED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale")  # the scales are for an FP8 KV cache
_FOREIGN = {".qweight": "AWQ or GPTQ", ".weight_scale": "ModelOpt or compressed-tensors"}

_FUSED = re.compile(r"(.*mlp\.)experts\.(gate_up_proj|down_proj)(?:\.(weight|scales|biases))?")
_ONE_EXPERT = re.compile(r"(.*(?:mlp|mixer)\.)experts\.(\d+)\.(.+)")


def arranged(stored: StoredHead, args: Any, dtype: mx.Dtype) -> Tensors:
    tensors = _without_copies(stored, args.vocab_size)
    for ending, tool in _FOREIGN.items():
        if any(name.endswith(ending) for name in tensors):
            raise MTPError(
                f"the MTP head in {stored.source} is quantised as {tool}, which mlx_mtp cannot "
                "read; name the unquantised checkpoint with --head"
            )
    _decode_fp8(tensors, stored, dtype)
    try:
        stack_experts(tensors)
    except KeyError as error:
        raise lacking(stored, error.args[0]) from None
    except ValueError as error:
        raise stored.misfit(str(error)) from None
    if hasattr(args, "kv_lora_rank") and "self_attn.kv_b_proj.weight" in tensors:
        _split_kv_b_proj(tensors, stored, args)
    return tensors


def _without_copies(stored: StoredHead, vocab_size: int) -> Tensors:
    for copy in (stored.tensors.get(f"{prefix}weight") for prefix in COPIES):
        if copy is not None and copy.shape[:1] != (vocab_size,):
            raise stored.misfit(f"its vocabulary is not this model's {vocab_size:,} tokens")
    return {
        name: tensor
        for name, tensor in stored.tensors.items()
        if not name.startswith(COPIES) and not name.endswith(_UNUSED)
    }


def _decode_fp8(tensors: Tensors, stored: StoredHead, dtype: mx.Dtype) -> None:
    for name in [
        name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")
    ]:
        if name not in tensors:
            raise lacking(stored, name)
        codes, scales = tensors[name], tensors.pop(f"{name}_scale_inv")
        blocks = (*codes.shape[:-2], *(-(-size // FP8_BLOCK) for size in codes.shape[-2:]))
        if codes.dtype != mx.uint8 or codes.ndim < 2 or scales.shape != blocks:
            raise stored.misfit(f"{name} is not FP8 in blocks of {FP8_BLOCK}")
        scales = mx.repeat(mx.repeat(scales, FP8_BLOCK, axis=-1), FP8_BLOCK, axis=-2)
        scales = scales[..., : codes.shape[-2], : codes.shape[-1]]  # edge blocks may be short
        tensors[name] = (mx.from_fp8(codes, mx.float32) * scales).astype(dtype)


def stack_experts(tensors: Tensors) -> None:
    """Put routed experts in mlx-lm's layout. A KeyError names a missing tensor."""
    groups: dict[tuple[str, str], dict[int, mx.array]] = defaultdict(dict)
    for match in filter(None, map(_ONE_EXPERT.fullmatch, list(tensors))):
        groups[match[1], match[3]][int(match[2])] = tensors.pop(match[0])
    experts = range(max((max(group) + 1 for group in groups.values()), default=0))
    for (mlp, part), group in groups.items():
        if (gap := next((index for index in experts if index not in group), None)) is not None:
            raise KeyError(f"{mlp}experts.{gap}.{part}")
        if len({(tensor.shape, tensor.dtype) for tensor in group.values()}) > 1:
            raise ValueError(f"its experts' {part} differ in shape or type")
        if mlp.endswith("mixer."):  # Nemotron's experts have no gate, and other names in mlx-lm
            part = part.replace("up_proj", "fc1").replace("down_proj", "fc2")
        tensors[f"{mlp}switch_mlp.{part}"] = mx.stack([group[index] for index in experts])
    for match in filter(None, map(_FUSED.fullmatch, list(tensors))):
        fused = tensors.pop(match[0])
        names = ["gate_proj", "up_proj"] if match[2] == "gate_up_proj" else ["down_proj"]
        if fused.ndim != 3 or fused.shape[1] % len(names):
            raise ValueError(f"{match[0]} is {fused.shape}")
        for name, matrix in zip(names, mx.split(fused, len(names), axis=1), strict=True):
            tensors[f"{match[1]}switch_mlp.{name}.{match[3] or 'weight'}"] = mx.contiguous(matrix)


def _split_kv_b_proj(tensors: Tensors, stored: StoredHead, args: Any) -> None:
    """Its key half is transposed, so a quantised one cannot keep its groups."""
    path, heads, rank = "self_attn.kv_b_proj", args.num_attention_heads, args.kv_lora_rank
    if f"{path}.scales" in tensors:
        try:
            packing = format_of(path, nn.Linear(rank, 1), tensors)
            scaling = tensors.pop(f"{path}.scales"), tensors.pop(f"{path}.biases", None)
            tensors[f"{path}.weight"] = mx.dequantize(
                tensors[f"{path}.weight"], *scaling, **packing
            )
        except (ValueError, IndexError, ZeroDivisionError):
            raise stored.misfit(f"its quantised {path} has other widths") from None
    matrix = tensors.pop(f"{path}.weight")
    shape = (heads * (args.qk_nope_head_dim + args.v_head_dim), rank)
    if matrix.shape != shape:
        raise stored.misfit(f"{path}.weight is {matrix.shape}, not {shape}")
    keys, values = mx.split(matrix.reshape(heads, -1, rank), [args.qk_nope_head_dim], axis=1)
    tensors["self_attn.embed_q.weight"] = mx.contiguous(keys.swapaxes(1, 2))
    tensors["self_attn.unembed_out.weight"] = mx.contiguous(values)
