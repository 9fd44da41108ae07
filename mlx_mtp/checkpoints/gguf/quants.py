"""Turns a GGUF tensor into MLX's arrays.

MLX's affine weight is `scale * code + bias`, with a scale and a bias for each group of 32 or more.
Types of that form keep their codes. The others have finer groups or codebooks, and are quantised
again with enough bits that the error against the original grows by less than 5%.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gguf
import mlx.core as mx
import numpy as np

from .file import Tensor

FLOATS = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
CHUNK_WEIGHTS = 1 << 18  # so that a chunk's temporary arrays stay in the processor's cache
MAX_THREADS = 8


class Format(NamedTuple):
    bits: int
    group_size: int
    mode: str = "affine"


# For `[blocks, bytes]`: codes of a byte each, and for each group its scale and any bias.
Parts = tuple[np.ndarray, ...]


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _nibbles(data: np.ndarray, run: int) -> np.ndarray:
    """Each run of bytes holds one run of codes in its low halves, and the next in its high ones."""
    runs = np.ascontiguousarray(data).reshape(-1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=1).reshape(len(data), -1)


def _legacy(bits: int, has_minimum: bool) -> Callable[[np.ndarray], Parts]:
    """Q4_0, Q4_1, Q5_0 and Q5_1: a scale, any minimum, any fifth bits, and 16 bytes of nibbles."""

    def unpack(blocks: np.ndarray) -> Parts:
        scales, codes = _half(blocks, 0), _nibbles(blocks[:, -16:], 16)
        if bits == 5:
            codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
        return codes, scales, _half(blocks, 2) if has_minimum else scales * -(1 << bits - 1)

    return unpack


def _q8_0(blocks: np.ndarray) -> Parts:
    scales = _half(blocks, 0)
    return blocks[:, 2:] ^ 128, scales, scales * -128


def _k_quant(blocks: np.ndarray) -> Parts:
    """Q4_K and Q5_K: two factors, eight 6-bit scales and minimums, any fifth bits, and nibbles."""
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    codes = _nibbles(blocks[:, -128:], 32)
    if (fifth := np.ascontiguousarray(blocks[:, 16:-128])).size:
        codes |= np.concatenate([(fifth >> group & 1) << 4 for group in range(8)], axis=1)
    return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _mxfp4(blocks: np.ndarray) -> Parts:
    return _nibbles(blocks[:, 1:], 16), blocks[:, :1]


REPACKED: dict[str, tuple[Format, Callable[[np.ndarray], Parts]]] = {
    "Q4_0": (Format(4, 32), _legacy(4, False)),
    "Q4_1": (Format(4, 32), _legacy(4, True)),
    "Q5_0": (Format(5, 32), _legacy(5, False)),
    "Q5_1": (Format(5, 32), _legacy(5, True)),
    "Q8_0": (Format(8, 32), _q8_0),
    "Q4_K": (Format(4, 32), _k_quant),
    "Q5_K": (Format(5, 32), _k_quant),
    "MXFP4": (Format(4, 32, "mxfp4"), _mxfp4),
}
WIDENED = {
    "Q6_K": Format(8, 64),
    **dict.fromkeys(("IQ4_XS", "IQ4_NL"), Format(6, 32)),
    **dict.fromkeys(("Q3_K", "IQ3_S", "IQ3_XXS"), Format(5, 64)),
    **dict.fromkeys(("Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS"), Format(4, 32)),
    **dict.fromkeys(("IQ1_S", "IQ1_M"), Format(4, 64)),
}
_PLAIN = FLOATS | {"I32": mx.int32, "I64": mx.int64}
KINDS = {*_PLAIN, *REPACKED, *WIDENED}


def format_of(tensor: Tensor) -> Format | None:
    """None for a tensor that is read as plain numbers."""
    if tensor.unpacked:
        return None
    return REPACKED[tensor.kind][0] if tensor.kind in REPACKED else WIDENED.get(tensor.kind)


def blank_arrays(tensor: Tensor, dtype: mx.Dtype) -> list[mx.array]:
    """Lazy zeros for the weight, and if it is quantised for its scales and any biases."""
    *leading, width = tensor.shape
    if (form := format_of(tensor)) is None:
        parts = [(width, _PLAIN.get(tensor.kind, mx.float32))]
    else:
        groups = width // form.group_size
        scaling = [(groups, dtype)] * 2 if form.mode == "affine" else [(groups, mx.uint8)]
        parts = [(width * form.bits // 32, mx.uint32), *scaling]
    return [mx.zeros((*leading, size), kind, stream=mx.cpu) for size, kind in parts]


def read_arrays(tensor: Tensor, dtype: mx.Dtype) -> list[mx.array]:
    """Those arrays, filled in place a few rows at a time, so that none is ever held twice."""
    arrays, form = blank_arrays(tensor, dtype), format_of(tensor)
    count, step = math.prod(tensor.shape[:-1]), max(1, CHUNK_WEIGHTS // tensor.shape[-1])
    outputs = [_bytes_of(array).reshape(count, -1) for array in arrays]
    if tensor.kind in _PLAIN:
        with tensor.file.open("rb") as file:
            file.seek(tensor.start)
            file.readinto(outputs[0].data)
        return arrays
    kind = gguf.GGMLQuantizationType[tensor.kind]

    def converted(rows: np.ndarray) -> Parts:
        if form is None:
            return (gguf.dequantize(rows, kind),)
        if tensor.kind in REPACKED:
            blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            codes, *factors = REPACKED[tensor.kind][1](blocks)
        else:
            codes, *factors = _quantise(gguf.dequantize(rows, kind), form, dtype)
        if form.mode == "affine":
            factors = [gguf.quantize(part.ravel(), _kind_of(dtype)) for part in factors]
        return _pack(codes, form.bits), *factors

    def fill(first: int) -> None:
        rows = tensor.rows(first, min(step, count - first))
        for output, part in zip(outputs, converted(rows), strict=True):
            output[first : first + step] = part.ravel().view(np.uint8).reshape(len(rows), -1)

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(fill, range(0, count, step)))
    return arrays


def _bytes_of(array: Any) -> np.ndarray:
    """A view, through which the array is written."""
    return np.frombuffer(memoryview(array), np.uint8)


def _quantise(values: np.ndarray, form: Format, dtype: mx.Dtype) -> Parts:
    """Unlike `mx.quantize`, it picks the codes for the scales as they will be after rounding.

    It overwrites `values`.
    """
    values, top = values.reshape(-1), (1 << form.bits) - 1
    starts = np.arange(0, len(values), form.group_size)  # far faster than `min` along a short axis
    low = _rounded(np.minimum.reduceat(values, starts), dtype)
    scales = _rounded((np.maximum.reduceat(values, starts) - low) / top, dtype)
    groups = values.reshape(-1, form.group_size)
    groups -= low[:, None]
    groups /= np.where(scales == 0, 1, scales)[:, None]
    return np.rint(groups, out=groups).clip(0, top, out=groups).astype(np.uint8), scales, low


def _kind_of(dtype: mx.Dtype) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[next(name for name in FLOATS if FLOATS[name] == dtype)]


def _rounded(values: np.ndarray, dtype: mx.Dtype) -> np.ndarray:
    return gguf.dequantize(gguf.quantize(values, _kind_of(dtype)), _kind_of(dtype))


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """MLX stores codes back to back, starting from each byte's lowest bit."""
    codes = np.ascontiguousarray(codes).reshape(-1)
    if bits == 8:
        return codes
    if bits == 4:
        pairs = codes.view(np.uint16)
        return (pairs | pairs >> 4).astype(np.uint8)
    # Close the gap between neighbouring codes, then between pairs, then between fours.
    words = codes.view(np.uint64)
    for count, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        low = words & np.uint64(mask)
        words = low | (words ^ low) >> np.uint64(count * (8 - bits))
    return words.view(np.uint8).reshape(-1, 8)[:, :bits]
