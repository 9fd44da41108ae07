"""Images in a prompt. The libraries of the extra `vision` are imported at the first image."""

from .families import sees_images, tower_of
from .files import ImageSource, read_images
from .prompt import PromptImages, place_images, usable_images

__all__ = [
    "ImageSource",
    "PromptImages",
    "place_images",
    "read_images",
    "sees_images",
    "tower_of",
    "usable_images",
]
