"""Finds Qwen4's n-gram table, which stays on disk and so is no part of the weights in memory."""

import re
from collections import defaultdict

from ..errors import MTPError
from .folder import Checkpoint, Folder, weight_map
from .header import Entry

_PART = re.compile(r"layers\.(\d+)\..*\.ngram_embedding\.(?:(?:shards?[._])?(\d+)\.)?(\w+)$")


def ngram_table(checkpoint: Checkpoint) -> dict[tuple[int, int], dict[str, tuple[str, Entry]]]:
    """By layer and shard, the file and the place of its weight, and of any scales and biases."""
    shards: dict[tuple[int, int], dict[str, tuple[str, Entry]]] = defaultdict(dict)
    listed = weight_map(checkpoint)
    files = {file for name, file in listed.items() if _PART.search(name)}
    if not listed and isinstance(checkpoint, Folder):  # on the Hub, so large a model has an index
        files = set(checkpoint.shards())
    for file in filter(checkpoint.has, files):
        for name, entry in checkpoint.header(file).entries.items():
            if not (part := _PART.search(name)):
                continue
            if entry.dtype == "F8_E4M3" and part[3] == "weight":
                raise MTPError(
                    f"the n-gram table of {checkpoint} is in FP8, and cannot be read from disk; "
                    "name an MLX conversion"
                )
            shards[int(part[1]), int(part[2] or 0)][part[3]] = file, entry
    return shards


def ngram_table_bytes(checkpoint: Checkpoint) -> int:
    shards = ngram_table(checkpoint).values()
    return sum(entry.size for parts in shards for _, entry in parts.values())
