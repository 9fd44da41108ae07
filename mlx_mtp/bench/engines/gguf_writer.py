"""Writes a Llama checkpoint as a GGUF of like size, for users who have none."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import load_model

from ...errors import MTPError
from ...files import atomic_path, cache_folder
from .child import output_of

log = logging.getLogger("mlx_mtp")

FORMAT_VERSION = 1
# Q4_0 has the 4.5 bits a weight of MLX's default. The others are the nearest there are.
QUANTS = {2: "Q2_K", 3: "Q3_K_S", 4: "Q4_0", 5: "Q5_0", 6: "Q6_K", 8: "Q8_0"}


def can_write(config: dict[str, Any]) -> bool:
    unusual = ("rope_scaling", "rope_traditional", "sliding_window", "model_file")
    return config["model_type"] == "llama" and not any(map(config.get, unusual))


def gguf_for(folder: Path, config: dict[str, Any], server: Path) -> Path:
    """The checkpoint's GGUF in our cache, written if it is not there."""
    files = sorted([folder / "config.json", *folder.glob("*.safetensors")])
    state = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    name = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    path = cache_folder() / "gguf" / f"v{FORMAT_VERSION}" / f"{name}.gguf"
    if not path.exists():
        log.info("Writing a GGUF of the model to %s (once)...", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial, TemporaryDirectory(dir=path.parent) as work:
            bits = config.get("quantization", {}).get("bits")
            _write(folder, Path(work, "whole") if bits else partial)
            if bits:
                _quantize(server, Path(work, "whole"), partial, QUANTS[bits])
    return path


def _quantize(server: Path, source: Path, path: Path, kind: str) -> None:
    tool = shutil.which("llama-quantize", path=server.parent) or shutil.which("llama-quantize")
    if tool is None:
        raise MTPError("llama-quantize is not beside llama-server; install it, or pass --gguf")
    # Without --pure it keeps the output layer wider, as MLX does not.
    said = output_of([tool, "--pure", source, path, kind], seconds=None)
    if "total time" not in said:
        last = said.strip().rpartition("\n")[2]
        raise MTPError(f"llama-quantize failed ({last}); name a GGUF with --gguf")


def _write(folder: Path, path: Path) -> None:
    model = load_model(folder, lazy=True)[0]
    args, head_size = model.args, model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(args.max_position_embeddings or 2048)
    writer.add_embedding_length(args.hidden_size)
    writer.add_block_count(args.num_hidden_layers)
    writer.add_feed_forward_length(args.intermediate_size)
    writer.add_head_count(args.num_attention_heads)
    writer.add_head_count_kv(args.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)
    writer.add_rope_freq_base(args.rope_theta)
    # It is only given ids, but the server needs a vocabulary. This kind needs no merges and has
    # no end token, so llama.cpp writes on past one exactly as the MLX engines do.
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([f"<{token}>" for token in range(args.vocab_size)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, args.num_hidden_layers)
    for name, array in _tensors(model):
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp's rope pairs neighbours, and the checkpoint's pairs a head's two halves.
            halves = array.reshape(-1, 2, head_size // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: nn.Module) -> Iterator[tuple[str, np.ndarray]]:
    for prefix, module in model.named_modules():
        for name in filter(module.__contains__, ("weight", "bias")):
            tensor = module[name]
            if name == "weight" and "scales" in module:
                packing = module.group_size, module.bits, module.mode
                tensor = mx.dequantize(tensor, module.scales, module.get("biases"), *packing)
            # Float16 rather than bfloat16, for which llama.cpp has fewer fast paths.
            narrow = tensor.ndim == 2 and tensor.dtype != mx.float32
            yield f"{prefix}.{name}", np.array(tensor.astype(mx.float16 if narrow else mx.float32))
