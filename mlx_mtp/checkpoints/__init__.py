"""Finds, fetches, reads and writes weights and heads. It deals in files, never in modules."""

# ruff: noqa: F401 (these are the names that the rest of the package uses)

from .block_config import BlockConfig, LayerMask, is_block_drafter
from .block_files import Published, published_drafter, read_block_drafter
from .config import context_size, is_head_only
from .folder import Folder, check_model_folder, literally, target_tensors, weight_files
from .gguf.file import Gguf, read_gguf
from .gguf.find import find_gguf, names_gguf, preview_gguf
from .gguf.model import GgufModel
from .head_file import COPY_ROWS
from .heads import StoredHead, check_made_for, local_files, read_layout, write_head
from .hub import downloaded, locate, model_files
from .layouts import Layout, Source
from .listing import list_models
from .names import local_path, repo_of
from .ngram_table import ngram_table
from .opening import (
    model_bytes,
    model_fingerprint,
    named_head,
    open_model,
    preview,
    read_head,
    role_of,
    sort_drafters,
    weight_bytes,
)
from .repo import Repo
from .search import Found, Search, head_of_repo
from .tower import copy_tower, has_tower, preprocessor_config, tower_tensors
