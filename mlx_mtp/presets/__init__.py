"""llama.cpp's INI presets, read as options of a generation."""

from .preset import Preset, choose_preset, read_presets

__all__ = ["Preset", "choose_preset", "read_presets"]
