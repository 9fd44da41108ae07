"""Finds, fetches and reads weights and heads. It deals in files, never in modules."""

from .folder import check_model_folder, context_size
from .heads import StoredHead, find_head, model_files, read_head
from .hub import locate

__all__ = [
    "StoredHead",
    "check_model_folder",
    "context_size",
    "find_head",
    "locate",
    "model_files",
    "read_head",
]
