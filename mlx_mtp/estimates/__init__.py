"""What the controller has learnt: how often drafts are accepted, and what a cycle costs."""

from .acceptance import Acceptance, Record
from .costs import FREE, MAX_DEPTH, Costs, DraftCost, Kind
from .history import History

__all__ = ["FREE", "MAX_DEPTH", "Acceptance", "Costs", "DraftCost", "History", "Kind", "Record"]
