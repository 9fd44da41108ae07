"""Finds, fetches, reads and writes weights and heads. It deals in files, never in modules."""

from .config import context_size, is_head_only
from .folder import Folder, check_model_folder, target_tensors
from .head_file import COPY_ROWS
from .heads import StoredHead, check_made_for, local_files, read_layout, write_head
from .hub import downloaded, local_path, locate, model_files, repo_of
from .layouts import Checkpoint, Layout
from .named import named_head, read_head
from .names import weight_files
from .repo import Repo
from .search import Found, Search, head_of_repo

__all__ = [
    "COPY_ROWS",
    "Checkpoint",
    "Folder",
    "Found",
    "Layout",
    "Repo",
    "Search",
    "StoredHead",
    "check_made_for",
    "check_model_folder",
    "context_size",
    "downloaded",
    "head_of_repo",
    "is_head_only",
    "local_files",
    "local_path",
    "locate",
    "model_files",
    "named_head",
    "read_head",
    "read_layout",
    "repo_of",
    "target_tensors",
    "weight_files",
    "write_head",
]
