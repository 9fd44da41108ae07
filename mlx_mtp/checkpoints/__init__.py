"""Finds, fetches, reads and writes weights and heads. It deals in files, never in modules."""

# ruff: noqa: F401 (these are the names that the rest of the package uses)

from .block_config import BlockConfig, LayerMask, read_block_config
from .config import Config, context_size, is_head_only, target_sizes, text_config
from .drafter_config import Keys, architecture, is_drafter
from .drafter_files import Published, StoredDrafter, published_drafter, read_drafter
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
