"""Writes a Llama checkpoint as a GGUF of like size, for users who have none."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from ...checkpoints import Folder
from ...errors import MTPError
from ...files import atomic_path, cache_folder, weights_fingerprint
from ...loading.target import load_target
from .child import output_of

log = logging.getLogger("mlx_mtp")

FORMAT_VERSION = 2
# Q4_0 has the 4.5 bits a weight of MLX's default. The others are the nearest there are.
QUANTS = {2: "Q2_K", 3: "Q3_K_S", 4: "Q4_0", 5: "Q5_0", 6: "Q6_K", 8: "Q8_0"}


def can_write(config: dict[str, Any]) -> bool:
    unusual = ("rope_scaling", "rope_traditional", "sliding_window", "model_file")
    scaled = (config.get("rope_parameters") or {}).get("rope_type", "default") != "default"
    return config["model_type"] == "llama" and not scaled and not any(map(config.get, unusual))


def gguf_for(
    folder: Path,
    ends: Sequence[int],
    server: Path,
    adapters: Path | None = None,
    drafts: bool = False,
) -> Path:
    """The checkpoint's GGUF in our cache, with as many bits a weight. It is written if need be."""
    bits = Folder(folder).json("config.json").get("quantization", {}).get("bits")
    quant = quant_for(bits, drafts)
    facts = *map(weights_fingerprint, filter(None, (folder, adapters))), *ends, quant or "whole"
    path = cache_folder() / "gguf" / f"v{FORMAT_VERSION}" / f"{'-'.join(map(str, facts))}.gguf"
    if not path.exists():
        log.info("Writing a GGUF of the model to %s (once)...", path)
        write_gguf(folder, ends, path, quant, server, adapters)
    return path


def quant_for(bits: int | None, drafts: bool) -> str | None:
    """We load a 16-bit draft model in 8 bits, so llama.cpp gets it in 8 too."""
    return QUANTS[bits] if bits in QUANTS else QUANTS[8] if drafts else None


def write_gguf(
    folder: Path,
    ends: Sequence[int],
    path: Path,
    quant: str | None,
    server: Path,
    adapters: Path | None = None,
) -> None:
    """`ends` are the model's end tokens. Without `quant`, the weights keep their width."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        unquantised = partial.with_suffix(".whole") if quant else partial
        _write(_merged(folder, adapters), ends, unquantised)
        if quant:
            _quantize(server, unquantised, partial, quant)


def _quantize(server: Path, source: Path, path: Path, kind: str) -> None:
    tool = shutil.which("llama-quantize", path=server.parent) or shutil.which("llama-quantize")
    if tool is None:
        raise MTPError("llama-quantize is not beside llama-server; install it, or pass --gguf")
    # Without --pure it keeps the output layer wider, as MLX does not.
    said = output_of([tool, "--pure", source, path, kind], seconds=None)
    if "total time" not in said:
        last = said.strip().rpartition("\n")[2]
        raise MTPError(f"llama-quantize failed ({last}); name a GGUF with --gguf")


def _merged(folder: Path, adapters: Path | None) -> nn.Module:
    model = load_target(folder, adapter_path=adapters)[0]
    adapted = ((name, layer) for name, layer in model.named_modules() if hasattr(layer, "fuse"))
    if fused := [(name, layer.fuse(dequantize=True)) for name, layer in adapted]:
        model.update_modules(tree_unflatten(fused))
    return model


def _write(model: nn.Module, ends: Sequence[int], path: Path) -> None:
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
    # It is only given ids, but the server needs a vocabulary. This kind needs no merges.
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([f"<{token}>" for token in range(args.vocab_size)])
    stops_at = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(stops_at, ends, strict=False):
        add(token)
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
