"""llama.cpp's INI presets, read as options of a generation."""

from .flags import is_known_flag
from .preset import Preset, choose_preset, preset_of_flags, read_presets

__all__ = ["Preset", "choose_preset", "is_known_flag", "preset_of_flags", "read_presets"]
