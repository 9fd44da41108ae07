"""Finds, fetches, reads and writes weights and heads. It deals in files, never in modules."""

from .block_config import BlockConfig, LayerMask, is_block_drafter
from .block_files import Published, published_drafter, read_block_drafter
from .config import context_size, is_head_only
from .drafter_kinds import sort_drafters
from .folder import Checkpoint, Folder, check_model_folder, target_tensors, weight_files
from .gguf.file import Gguf, read_gguf
from .gguf.find import find_gguf, names_gguf, preview_gguf
from .gguf.model import GgufModel
from .head_file import COPY_ROWS
from .heads import (
    StoredHead,
    check_made_for,
    local_files,
    placeholder_head,
    read_layout,
    write_head,
)
from .hub import downloaded, locate, model_files
from .layouts import Layout
from .listing import list_models
from .mtplx import model_in
from .named import named_head, read_head
from .names import folder_of, local_path, repo_of
from .opening import model_bytes, model_fingerprint, open_model
from .repo import Repo
from .search import Found, Search, head_of_repo
from .tower import copy_tower, has_tower, preprocessor_config, tower_tensors

__all__ = [
    "COPY_ROWS",
    "BlockConfig",
    "Checkpoint",
    "Folder",
    "Found",
    "Gguf",
    "GgufModel",
    "LayerMask",
    "Layout",
    "Published",
    "Repo",
    "Search",
    "StoredHead",
    "check_made_for",
    "check_model_folder",
    "context_size",
    "copy_tower",
    "downloaded",
    "find_gguf",
    "folder_of",
    "has_tower",
    "head_of_repo",
    "is_block_drafter",
    "is_head_only",
    "list_models",
    "local_files",
    "local_path",
    "locate",
    "model_bytes",
    "model_files",
    "model_fingerprint",
    "model_in",
    "named_head",
    "names_gguf",
    "open_model",
    "placeholder_head",
    "preprocessor_config",
    "preview_gguf",
    "published_drafter",
    "read_block_drafter",
    "read_gguf",
    "read_head",
    "read_layout",
    "repo_of",
    "sort_drafters",
    "target_tensors",
    "tower_tensors",
    "weight_files",
    "write_head",
]
