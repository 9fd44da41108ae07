"""Where drafts come from."""

from .base import Drafter, DraftRequest, TreeBudget
from .draft import Draft
from .model import require_same_vocabulary
from .select import FORMATS, select_drafters
from .trees import best_tree

__all__ = [
    "FORMATS",
    "Draft",
    "DraftRequest",
    "Drafter",
    "TreeBudget",
    "best_tree",
    "require_same_vocabulary",
    "select_drafters",
]
