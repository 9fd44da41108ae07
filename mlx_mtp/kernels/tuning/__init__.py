"""Lets a kernel run only where it has been seen to be right and faster, on this very machine."""

from .profile import Profile, TuneResult
from .recording import Use, record
from .tuner import Tuner
from .whole_model import WholeModel

__all__ = ["Profile", "TuneResult", "Tuner", "Use", "WholeModel", "record"]
