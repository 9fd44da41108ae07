"""Reads a matrix from YAML. Paths in it are relative to the file."""

from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml

from ...errors import MTPError, first_line
from ...files import read_small_text
from ...options import COMPARED, OPTIONS
from ...presets import Preset, read_presets
from ..prompts import PROMPTS
from .matrix import Matrix, chosen_prompts, default_model, listed

EXAMPLE = Path(__file__).parents[1] / "example" / "matrix.yml"
FORMAT_VERSION = "1"
# Code is trusted from the command line only, and a file that was passed around names no program.
_FLAGS_ONLY = {"trust_remote_code", "llama_server", "baseline", "restart", "quick"}
KEYS = {"version", "models_preset", *COMPARED, *(f.name for f in fields(Matrix))} - _FLAGS_ONLY
PATH_KEYS = ("model", "head", "draft_model", "adapter_path", "gguf", "gguf_draft", "models_preset")


def read_matrix(path: Path, fallback_model: str, overrides: dict[str, Any]) -> Matrix:
    """`overrides` are the command's flags, which beat the file."""
    values = _values(path)
    try:
        return _matrix(path.parent, values, overrides, fallback_model)
    except MTPError as error:
        raise MTPError(f"{path}: {error}") from None


def _values(path: Path) -> dict[str, Any]:
    text = read_small_text(path)
    try:
        # Every value as text: YAML's own typing would turn the names "no" and "1.10" into others.
        loaded = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or first_line(error)
        raise MTPError(f"{place} is not YAML ({problem}); see docs/comparing.md") from None
    if not isinstance(loaded, dict):
        raise MTPError(f"{path} is not a matrix; write lines such as 'depths: [0, 2, auto]'")
    mapping: Any = yaml.compose(text, yaml.BaseLoader)  # which, unlike a dict, keeps every key
    keys = Counter(_key(key.value) for key, _ in mapping.value)
    if twice := [key for key, times in keys.items() if times > 1]:
        raise MTPError(f"{path} has the key {twice[0]!r} twice; keep one of them")
    values = {_key(key): value for key, value in loaded.items()}
    if unknown := values.keys() - KEYS:
        known = ", ".join(sorted(key.replace("_", "-") for key in KEYS))
        raise MTPError(f"{path} has the unknown key {min(unknown)!r}; use {known}")
    return {key: value for key, value in values.items() if value not in ("", "~", "null")}


def _key(name: str) -> str:
    return name.lower().replace("-", "_")


def _matrix(
    folder: Path, values: dict[str, Any], overrides: dict[str, Any], fallback_model: str
) -> Matrix:
    for key, value in values.items():
        if key not in ("presets", "engines", "depths", "prompts") and not isinstance(value, str):
            raise MTPError(f"{key} has several values; give it one")
        if key in ("runs", "tokens", "threads", "clients", "prompt_tokens") and value.isdecimal():
            values[key] = int(value[:20])
        elif key in PATH_KEYS and (folder / value).exists():
            values[key] = str(folder / value)
    if values.pop("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise MTPError(f"its version is not {FORMAT_VERSION}; update mlx_mtp")
    if "models_preset" in overrides:
        values.pop("presets", None)  # they are another file's
    values |= overrides
    names = listed("presets", values.pop("presets")) if "presets" in values else []
    if not all(isinstance(name, str) for name in names):
        raise MTPError("presets is not a list of names; put their settings in an INI file")
    if file := values.pop("models_preset", None):
        values["presets"] = list(read_presets(file, names).values())
    elif names:
        raise MTPError("no file is given for its presets; add models-preset: FILE")
    values["prompts"] = chosen_prompts(values.get("prompts", [f"{task}-1" for task in PROMPTS]))
    options = {k: OPTIONS[k].kind.read(k, values.pop(k)) for k in COMPARED if k in values}
    presets = values.get("presets", [Preset()])
    values["presets"] = [replace(each, options=each.options | options) for each in presets]
    values.setdefault("model", default_model(values.get("gguf"), presets, fallback_model))
    return Matrix(**values)
