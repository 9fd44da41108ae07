"""Chooses each cycle's drafter and depth. Timings may steer it, since no draft changes the text."""

from .choice import PLAIN, Choice
from .policy import Controller, Memory

__all__ = ["PLAIN", "Choice", "Controller", "Memory"]
