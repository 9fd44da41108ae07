"""Writes tiny checkpoints whose heads are often right, and often wrong.

The weights are random, but the last layer's MLP does most of the work and the head is a copy of
that layer. So the head sees what the model sees, less what the earlier layers add from context.
With tied embeddings, greedy text soon repeats one token: sample, or leave them untied.
"""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCAB, WIDTH, HEAD_SIZE, MLP_WIDTH = 320, 64, 64, 128
START, END, OTHER_END = 256, 257, 258  # ids 0-255 are bytes
STREAM = 0.25  # the size of an embedding's entries, which spreads the logits by about 5
PROMPT = list(b"Sphinx of black quartz, judge my vow")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opening }}{% endif %}"
)
SHAPES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "head_dim": HEAD_SIZE,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
}


def write_llama(folder, *, tied=False, head=True, dtype=mx.float32, seed=0, **config):
    """A Llama, with its head in `mtp.safetensors`. `config` overrides entries of config.json."""
    config = {"model_type": "llama", **SHAPES, "tie_word_embeddings": tied, **config}
    draw = _Draw(seed, dtype, norm_offset=0)
    layers = [draw.attention(gated=False) for _ in range(config["num_hidden_layers"])]
    target, mtp = draw.model("model.", layers, config["vocab_size"], tied)
    _write(
        folder, config, {"model.safetensors": target} | ({"mtp.safetensors": mtp} if head else {})
    )
    return folder


def write_qwen(folder, *, tied=False, head=True, dtype=mx.float32, seed=0, **config):
    """A Qwen3.5 as published: norms less 1, and `mtp.*` among the rest, in two shards."""
    text = {
        "model_type": "qwen3_5_text",
        **SHAPES,
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": HEAD_SIZE,
        "linear_value_head_dim": HEAD_SIZE,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "mtp_num_hidden_layers": 1,
        "tie_word_embeddings": tied,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
        **config,
    }
    draw = _Draw(seed, dtype, norm_offset=1)
    layers = [draw.gated_delta(), draw.gated_delta(), draw.attention(gated=True)]
    target, mtp = draw.model("model.language_model.", layers, text["vocab_size"], tied)
    tensors = list((target | mtp if head else target).items())
    files = {f"model-0000{i + 1}-of-00002.safetensors": dict(tensors[i::2]) for i in range(2)}
    _write(folder, {"model_type": "qwen3_5", "text_config": text}, files)
    index = {"weight_map": {name: file for file, held in files.items() for name in held}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def convert(source, folder, *, bits=None, head=True):
    """`source` through mlx-lm, which strips the head. With `head` it returns in a side file."""
    mlx_lm.convert(str(source), str(folder), quantize=bool(bits), q_bits=bits, q_group_size=64)
    if head:
        mx.save_safetensors(str(folder / "mtp.safetensors"), head_tensors(source))
    return folder


def read_tensors(folder):
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in mx.load(str(file)).items()}
    mx.eval(tensors)
    return tensors


def head_tensors(folder):
    return {name: t for name, t in read_tensors(folder).items() if name.startswith("mtp.")}


def let_copy(folder, draft_vocab=range(33, 100), scale=0.02):
    """Give the head in `mtp.safetensors` random copy rows, and only some tokens to draft."""
    rows = mx.array(np.random.default_rng(0).standard_normal((9, WIDTH)) * scale, mx.float32)
    tensors = head_tensors(folder) | {"mtp.copy_rows": rows}
    vocab = {"mtp.draft_vocab": mx.array(list(draft_vocab))} if draft_vocab else {}
    mx.save_safetensors(str(folder / "mtp.safetensors"), tensors | vocab)
    return folder


def write_tokenizer(folder):
    vocab = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|other_end|>"])
    tokenizer.add_tokens([f"<|spare_{i}|>" for i in range(OTHER_END + 1, VOCAB)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write(folder, config, files):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [END, OTHER_END], **config}))
    for name, tensors in files.items():
        mx.save_safetensors(str(folder / name), tensors)
    write_tokenizer(folder)


class _Draw:
    """NumPy draws the weights, so that they are the same on every device."""

    def __init__(self, seed, dtype, norm_offset):
        self.normal = np.random.default_rng(seed).standard_normal
        self.dtype, self.norm_offset = dtype, norm_offset

    def matrix(self, outputs, inputs, scale=1.0):
        return self.normal((outputs, inputs)) * scale / inputs**0.5

    def norm(self, mean, size=WIDTH):
        return mean * (1 + 0.1 * self.normal(size)) - self.norm_offset

    def attention(self, gated):
        tensors = {
            "self_attn.q_proj.weight": self.matrix(2 * HEAD_SIZE * (1 + gated), WIDTH),
            "self_attn.k_proj.weight": self.matrix(HEAD_SIZE, WIDTH),
            "self_attn.v_proj.weight": self.matrix(HEAD_SIZE, WIDTH),
            "self_attn.o_proj.weight": self.matrix(WIDTH, 2 * HEAD_SIZE, 0.4 * STREAM),
        }
        norms = ("self_attn.q_norm.weight", "self_attn.k_norm.weight") if gated else ()
        return tensors | {name: self.norm(1.6, HEAD_SIZE) for name in norms}

    def gated_delta(self):
        tensors = {
            "in_proj_qkv.weight": self.matrix(4 * HEAD_SIZE, WIDTH),
            "in_proj_z.weight": self.matrix(2 * HEAD_SIZE, WIDTH),
            "in_proj_a.weight": self.matrix(2, WIDTH),
            "in_proj_b.weight": self.matrix(2, WIDTH),
            "conv1d.weight": self.matrix(4 * HEAD_SIZE, 4)[:, None],
            "A_log": np.array([-3.0, -1.0]),
            "dt_bias": self.normal(2),
            "norm.weight": 1 + 0.1 * self.normal(HEAD_SIZE),
            "out_proj.weight": self.matrix(WIDTH, 2 * HEAD_SIZE, 0.2 * STREAM),
        }
        return {f"linear_attn.{name}": tensor for name, tensor in tensors.items()}

    def model(self, prefix, layers, vocab, tied):
        """The model's tensors and the head's, whose norms have the published ones' means."""
        for layer in layers:
            layer["input_layernorm.weight"] = self.norm(1.0)
            layer["post_attention_layernorm.weight"] = self.norm(1.5)
            layer["mlp.gate_proj.weight"] = self.matrix(MLP_WIDTH, WIDTH)
            layer["mlp.up_proj.weight"] = self.matrix(MLP_WIDTH, WIDTH)
            strength = 4 if layer is layers[-1] else 0.05
            layer["mlp.down_proj.weight"] = self.matrix(WIDTH, MLP_WIDTH, strength * STREAM)
        # Short output rows for all but printable ASCII: the text is readable and never ends.
        lengths = np.where((np.arange(vocab) > 32) & (np.arange(vocab) < 127), 1, 0.1)[:, None]
        norm = self.norm(2.5)
        target = {
            f"{prefix}embed_tokens.weight": self.normal((vocab, WIDTH)) * lengths * STREAM,
            f"{prefix}norm.weight": norm,
        }
        if not tied:
            target["lm_head.weight"] = self.normal((vocab, WIDTH)) * lengths * STREAM
        for index, layer in enumerate(layers):
            target |= {f"{prefix}layers.{index}.{name}": t for name, t in layer.items()}
        gain = self.norm(0.4)
        undo_gain = np.diag(STREAM / (gain + self.norm_offset))
        head = {
            "pre_fc_norm_embedding.weight": gain,
            "pre_fc_norm_hidden.weight": self.norm(0.4),
            "fc.weight": np.hstack([undo_gain, self.matrix(WIDTH, WIDTH, 0.2 * STREAM)]),
            "norm.weight": norm,
            **{f"layers.0.{name}": tensor for name, tensor in layers[-1].items()},
        }
        return self._arrays(target, ""), self._arrays(head, "mtp.")

    def _arrays(self, tensors, prefix):
        return {prefix + name: mx.array(t).astype(self.dtype) for name, t in tensors.items()}
