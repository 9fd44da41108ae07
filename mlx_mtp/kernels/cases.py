"""Groups the calls of a kernel into cases, each of which is checked and decided once."""

from typing import Any, NamedTuple

import mlx.core as mx

# Passes are grouped by their tokens. The last bucket holds all larger counts, as of a prompt.
TOKEN_BUCKETS = (1, 2, 3, 4, 8, 16, 32, 40)
_BUCKET_OF = [min(size for size in TOKEN_BUCKETS if size >= n) for n in range(TOKEN_BUCKETS[-1])]
LONG_CONTEXT = 1024  # tokens, beyond which attention is a large part of a pass


class Case(NamedTuple):
    """Calls that run the same code at about the same cost."""

    op: str
    shape: tuple[Any, ...]  # types, formats and sizes: everything but the tokens
    tokens: int  # their bucket
    context: str = ""  # a kind of cache on which attention has a plan of its own, such as "long"


def token_bucket(tokens: int) -> int:
    """The smallest bucket that holds `tokens`."""
    return _BUCKET_OF[tokens] if tokens < len(_BUCKET_OF) else TOKEN_BUCKETS[-1]


def tokens_of(x: mx.array) -> int:
    """The bucket of an array of shape `(..., width)`."""
    return token_bucket(x.size // (x.shape[-1] or 1))
