"""Numbers as kernel inputs."""

import functools

import mlx.core as mx


@functools.lru_cache(maxsize=256, typed=True)
def scalar(value: float) -> mx.array:
    """Given the number itself, MLX would allocate a buffer for it at every launch."""
    return mx.array(value)
