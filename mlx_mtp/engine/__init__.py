"""The decode step, its requests and their scheduler. It knows no family and no device."""

from .memory import MemoryBudget, TooLong
from .options import Options
from .request import Request
from .scheduler import Scheduler
from .speculator import Draft, Speculator
from .stats import Response, Stats

__all__ = [
    "Draft",
    "MemoryBudget",
    "Options",
    "Request",
    "Response",
    "Scheduler",
    "Speculator",
    "Stats",
    "TooLong",
]
