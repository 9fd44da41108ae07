"""Trains a head by self-distillation."""

from .recipe import Recipe
from .run import train

__all__ = ["Recipe", "train"]
