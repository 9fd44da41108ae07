"""Numbers as kernel inputs. They are kept, or MLX would allocate a buffer at every launch."""

import functools

import mlx.core as mx


@functools.lru_cache(maxsize=256, typed=True)
def scalar(value: float) -> mx.array:
    return mx.array(value)


@functools.lru_cache(maxsize=256)
def table(*values: int, dtype: mx.Dtype = mx.uint32) -> mx.array:
    """Padded with zeros, since MLX compiles a kernel anew for an input of under 8 elements."""
    return mx.array([*values, *[0] * 8], dtype)
