"""Tiny checkpoints with a vision tower, in the publishers' layouts, and transformers' answers."""

import io
import json
import re

import mlx.core as mx
import numpy as np
import tiny
import tiny_families
import torch
import transformers
from PIL import Image

IMAGE, OPEN, CLOSE = 300, 301, 302
NAMES = "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_edge", "gemma4_unified"

_TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}",
)
_QWEN = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "num_position_embeddings": 16,
    "out_hidden_size": tiny.WIDTH,
    "patch_size": 4,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_QWEN_IMAGES = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 256, "longest_edge": 4096},
    "patch_size": 4,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_GEMMA_IMAGES = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_GEMMA = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 160,
    "patch_size": 2,
    "pooling_kernel_size": 2,
}
_UNIFIED = {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80}
_UNIFIED |= {"patch_size": 2, "pooling_kernel_size": 2}


def write(root, name):
    """Returns the model's folder, and the folder that holds its head."""
    qwen, text = name.startswith("qwen"), name.replace("_unified", "")
    if name == "qwen3_5":
        rope = {"rope_theta": 10, "partial_rotary_factor": 0.5, "mrope_section": [8, 5, 3]}
        folder = head = tiny.write_qwen(root, rope_parameters=rope | {"rope_type": "default"})
    else:
        folder, head = tiny_families.write(root, text)
    config = tiny_families.config_of(folder) | {"image_token_id": IMAGE}
    if qwen:
        config |= {"vision_config": _QWEN, "vision_start_token_id": OPEN}
        (folder / "preprocessor_config.json").write_text(json.dumps(_QWEN_IMAGES))
    else:
        edge = name == "gemma4_edge"
        vision = _GEMMA | {"use_clipped_linears": edge, "standardize": not edge}
        config |= {"vision_config": vision, "boi_token_id": OPEN, "eoi_token_id": CLOSE}
        config["text_config"]["use_bidirectional_attention"] = None if edge else "vision"
        processor = {"image_processor": _GEMMA_IMAGES}
        (folder / "processor_config.json").write_text(json.dumps(processor))
    if name == "gemma4_unified":
        config |= {"model_type": name, "vision_config": _UNIFIED}
        config["text_config"] |= {"model_type": f"{name}_text", "enable_moe_block": False}
        dense = r"(?!.*(experts|router|layernorm_[12]))"
        kept = {n: t for n, t in tiny.read_tensors(folder).items() if re.match(dense, n)}
        mx.save_safetensors(str(folder / "model.safetensors"), kept)
    (folder / "config.json").write_text(json.dumps(config))
    _add_tower(folder)
    place = (OPEN, IMAGE, CLOSE) if qwen else (IMAGE,)
    template = _TEMPLATE.replace("PLACE", "".join(f"<|spare_{token}|>" for token in place))
    (folder / "chat_template.jinja").write_text(template)
    return folder, head


def _add_tower(folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        shapes = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    normal, tensors = np.random.default_rng(0).standard_normal, {}
    for name, tensor in shapes.items():
        if not re.search("vis(ual|ion)", name):
            continue
        noise = normal(tuple(tensor.shape))
        if not tensor.ndim:
            noise = np.array(2.0 if name.endswith("max") else -2.0)
        elif tensor.ndim == 1:
            noise = 0.1 * noise + (not name.endswith("bias"))
        else:
            noise /= noise[0].size ** 0.5
        if config.model_type == "gemma4_unified":  # transformers renames these as it loads them
            name = re.sub(r"embed_vision\.(?=p)", "vision_embedder.", name)
        tensors[name.replace("multimodal_embedder.", "")] = mx.array(noise, mx.float32)
    file = sorted(folder.glob("model*.safetensors"))[0]
    held = mx.load(str(file))
    mx.eval(held)
    mx.save_safetensors(str(file), held | tensors)
    if (index := folder / "model.safetensors.index.json").exists():
        listed = json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, file.name)
        index.write_text(json.dumps({"metadata": {}, "weight_map": listed}))


def picture(seed=0, size=(56, 33)):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(noise).resize(size)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def transformers_logprobs(folder, prompt, images, reply):
    """The prompt with its images' tokens, and the log-probabilities at each token of `reply`."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if model.config.model_type.startswith("qwen"):
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        inputs = processor(images, return_tensors="pt")
        runs = [[IMAGE] * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
    else:
        # The unified model's own processor needs torchvision.
        whole = {"patch_size": 4, "pooling_kernel_size": 1} if "unified" in str(type(model)) else {}
        processor = transformers.Gemma4ImageProcessorPil.from_pretrained(folder, **whole)
        inputs = processor(images, return_tensors="pt")
        runs = [[OPEN, *[IMAGE] * int(n), CLOSE] for n in inputs.pop("num_soft_tokens_per_image")]
    ids = [own for token in prompt for own in (runs.pop(0) if token == IMAGE else [token])]
    text = torch.tensor([ids + reply[:-1]])
    with torch.no_grad():
        logits = model(input_ids=text, mm_token_type_ids=(text == IMAGE).int(), **inputs).logits
    return ids, logits[0, len(ids) - 1 :].log_softmax(-1).numpy()
