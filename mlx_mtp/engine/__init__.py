"""The decode step, its requests and their scheduler. It knows no family and no device."""

from .controller import PLAIN, Choice, Controller
from .memory import MemoryBudget, TooLong
from .options import Options
from .request import Request
from .scheduler import Scheduler
from .stats import Response, Stats

__all__ = [
    "PLAIN",
    "Choice",
    "Controller",
    "MemoryBudget",
    "Options",
    "Request",
    "Response",
    "Scheduler",
    "Stats",
    "TooLong",
]
