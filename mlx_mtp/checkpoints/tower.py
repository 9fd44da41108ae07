"""Reads and writes a checkpoint's vision tower, in the names and layouts of MLX conversions."""

import json
import re
import shutil
from pathlib import Path

import mlx.core as mx

from .config import Config, section
from .folder import Folder, target_tensors, weight_files
from .names import INDEX

TOWER_FILE = "model-vision.safetensors"
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"

# Some fine-tuning libraries save Qwen's tower inside its language model.
_NAME = re.compile(
    r"(?:model\.)?(?:language_model\.)?(visual|vision_tower|vision_embedder|embed_vision)\.(.+)"
)
_QWEN_PATCHES = "vision_tower.patch_embed.proj.weight"


def has_tower(folder: Folder) -> bool:
    """From the files' headers alone. mlx-lm's conversions drop the tower."""
    if not folder.json("config.json").get("vision_config"):
        return False
    names = (name for file in weight_files(folder) for name in folder.header(file).entries)
    return any(map(_NAME.fullmatch, names))


def tower_tensors(path: Path) -> dict[str, mx.array]:
    """They are read only when used. Quantised ones are unpacked, since a tower is small."""
    quantisation = section(Folder(path).json("config.json"), "quantization")
    stored, tensors = target_tensors(path), {}
    for name, tensor in stored.items():
        layer, _, kind = name.rpartition(".")
        if not (match := _NAME.fullmatch(name)) or kind in ("scales", "biases"):
            continue
        if kind == "weight" and (scales := stored.get(f"{layer}.scales")) is not None:
            own = section(quantisation, layer) or quantisation
            packing = own.get("group_size"), own.get("bits"), own.get("mode", "affine")
            tensor = mx.dequantize(tensor, scales, stored.get(f"{layer}.biases"), *packing)
        tensors[f"{match[1].replace('visual', 'vision_tower')}.{match[2]}"] = tensor
    # PyTorch has a convolution's three colours before its other axes, and MLX after them.
    if (patches := tensors.get(_QWEN_PATCHES)) is not None and patches.shape[-1] != 3:
        tensors[_QWEN_PATCHES] = mx.moveaxis(patches, 1, -1)
    return tensors


def preprocessor_config(path: Path) -> Config:
    """How the tower's images are resized and scaled, from where transformers looks for it."""
    folder = Folder(path)
    return section(folder.json(_PROCESSOR), "image_processor") or folder.json(_PREPROCESSOR)


def copy_tower(source: Path, destination: Path) -> None:
    """Add the tower of `source`, if it has one, to the conversion that mlx-lm made of it."""
    if not has_tower(Folder(source)):
        return
    tensors = tower_tensors(source)
    mx.save_safetensors(str(destination / TOWER_FILE), tensors, {"format": "mlx"})
    config, index = map(Folder(destination).json, ("config.json", INDEX))
    config["vision_config"] = Folder(source).json("config.json")["vision_config"]
    index["weight_map"] |= dict.fromkeys(tensors, TOWER_FILE)
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
    for name, content in (("config.json", config), (INDEX, index)):
        (destination / name).write_text(json.dumps(content, indent=4))
    for file in source.glob("*processor_config.json"):
        shutil.copyfile(file, destination / file.name)
