"""Finds a model's vision tower, or says why it has none."""

import logging
import os
import subprocess
import sys
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from threading import Lock

from ..checkpoints import Folder, has_tower
from ..errors import MTPError, first_line, require_extra
from ..models import Target
from .tower import Tower

log = logging.getLogger("mlx_mtp")

# By the config's model_type: the module, which is imported only if it is needed, and the class.
TOWERS = {
    "qwen3_5": ("qwen3_5", "QwenTower"),
    "qwen3_5_moe": ("qwen3_5", "QwenTower"),
    "gemma4": ("gemma4", "GemmaTower"),
    "gemma4_unified": ("gemma4", "UnifiedTower"),
}

_finding = Lock()  # a server prepares several requests at once


def sees_images(target: Target) -> bool:
    """Whether its checkpoint has a tower that `tower_of` knows. This loads nothing."""
    folder = target.attachment.folder and Folder(target.attachment.folder)
    return bool(
        folder and folder.json("config.json").get("model_type") in TOWERS and has_tower(folder)
    )


def tower_of(target: Target) -> Tower:
    with _finding:
        found = target.attachment
        found.tower = found.tower or _new_tower(target)
        return found.tower


def _new_tower(target: Target) -> Tower:
    if (folder := target.attachment.folder) is None:
        raise MTPError("images need a model from mlx_mtp.load; load it with that")
    if not sees_images(target):
        raise MTPError(
            "this model has no vision tower that can be used; leave out the images, or name a "
            "safetensors checkpoint of Qwen3.5, Qwen3.6 or Gemma 4 that has kept its tower"
        )
    install_for_script()
    require_extra("vision", "mlx_vlm", "PIL")
    config = Folder(folder).json("config.json")
    module, name = TOWERS[config["model_type"]]
    kind: type[Tower] = getattr(import_module(f".{module}", __package__), name)
    try:
        return kind(folder, config)
    except MTPError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise MTPError(
            f"a setting for images in {folder} is missing or wrong ({first_line(error)}); "
            "download the model's JSON files again"
        ) from None


def install_for_script() -> None:
    """scripts/run owns its environment, but cannot know whether a server will be sent an image."""
    if (checkout := os.environ.get("MLX_MTP_CHECKOUT")) and find_spec("mlx_vlm") is None:
        log.warning("Installing mlx-mtp[vision] into %s (once)...", sys.prefix)
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
        subprocess.run([*pip, "--editable", f"{checkout}[vision]"], stdout=2, check=False)
        invalidate_caches()
