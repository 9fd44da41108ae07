"""Plain decoding in llama.cpp, through its Python binding, on the same weights and token ids."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import mlx.core as mx
import numpy as np


def write_gguf(folder: Path, path: Path) -> None:
    """A Llama in float16. It has no tokenizer, since it is only ever given ids."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in mx.load(str(folder / "model.safetensors")).items():
        array = np.array(tensor.astype(mx.float16 if tensor.ndim == 2 else mx.float32))
        if turned := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp's rope pairs neighbours, and the checkpoint's pairs a head's two halves.
            array = array.reshape(turned, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoder(path: Path, threads: int, count: int) -> Callable[[list[int]], tuple[float, list[int]]]:
    """Gives greedy tokens per second, and the tokens. Only llama.cpp's own passes are timed."""
    llama_cpp.llama_backend_init()
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 1024, threads, threads
    context = llama_cpp.llama_init_from_model(model, settings)
    size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def step(ids: list[int]) -> tuple[float, int]:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        began = time.perf_counter()
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return time.perf_counter() - began, int(np.ctypeslib.as_array(logits, (size,)).argmax())

    def decode(prompt: list[int], _alive: object = quiet) -> tuple[float, list[int]]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        tokens, seconds = [step(prompt)[1]], 0.0
        while len(tokens) < count:
            took, token = step(tokens[-1:])
            tokens.append(token)
            seconds += took
        return (count - 1) / seconds, tokens

    return decode


def describe() -> str:
    features = llama_cpp.llama_print_system_info().decode()
    return f"llama.cpp from llama-cpp-python {llama_cpp.__version__}: {features}"
