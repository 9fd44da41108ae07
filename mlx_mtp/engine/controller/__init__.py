"""Chooses each step's drafters and depths. Timings may steer it, as no draft changes the text."""

from .acceptance import Acceptance
from .policy import PLAIN, Candidates, Choice, Controller, History

__all__ = ["PLAIN", "Acceptance", "Candidates", "Choice", "Controller", "History"]
