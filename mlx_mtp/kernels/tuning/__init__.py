"""Lets a kernel run only where it has been seen to be right and faster, on this very machine."""

from .profile import Profile, Verdict
from .recording import Use, record
from .tuner import Tuner

__all__ = ["Profile", "Tuner", "Use", "Verdict", "record"]
