"""Tiny EAGLE-3 heads in each publisher's layout, and their formulas in NumPy.

speculators and SpecForge need other versions of PyTorch and transformers than the tests have. So
this reference stands in for them. For each kind below, its logits were compared with those of
speculators 0.9.0 or SpecForge 0.2.0, with the same files, over three chained steps.
"""

import json

import mlx.core as mx
import numpy as np
from tiny import VOCAB, WIDTH

DEPTH = 8  # of the model
HEADS, KV_HEADS, HEAD_SIZE, BASE, WINDOW = 4, 2, 32, 500.0, 8
IDS = np.arange(40, 136)  # the tokens that a head drafts, unless it drafts all
TAPS = "eagle_aux_hidden_state_layer_ids"

# By kind: its keys, and the layers whose outputs it reads.
KINDS = {
    "speculators": ({"norm_before_residual": True}, (1, 3, 4)),
    "speculators, Qwen3": (
        {"model_type": "qwen3", "norm_before_fc": True, TAPS: [0, 3, 8], "attention_bias": True},
        (-1, 2, 7),
    ),
    "speculators, 3.1": (
        {
            "fc_norm": True,
            "norm_output": True,
            "draft_vocab_size": VOCAB,
            "layer_types": ["sliding_attention"],
            "sliding_window": WINDOW,
            TAPS: [2, 5],
        },
        (1, 4),
    ),
    "SpecForge": ({"architectures": ["LlamaForCausalLMEagle3"]}, (1, 3, 4)),
    "SpecForge, narrow": (
        {
            "architectures": ["Eagle3LlamaForCausalLM"],
            "hidden_size": 32,
            "target_hidden_size": WIDTH,
            "eagle_config": {TAPS: [0, 2, 6], "use_aux_hidden_state": True},
        },
        (0, 2, 6),
    ),
}
_LAYER = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-6,
    "rope_theta": BASE,
    "attention_bias": False,
    "layer_types": None,
    "sliding_window": None,
}


class Eagle:
    def __init__(self, kind, taps=None):
        keys, self.taps = KINDS[kind]
        self.kind, self.keys = kind, _LAYER | {"draft_vocab_size": len(IDS)} | keys
        if taps:
            self.taps, self.keys[TAPS] = taps, [tap + 1 for tap in taps]
        self.ids = np.arange(VOCAB) if self.keys["draft_vocab_size"] == VOCAB else IDS
        self.weights = self._draw()

    def _draw(self):
        keys, normal = self.keys, np.random.default_rng(0).standard_normal
        width, count = keys["hidden_size"], len(self.taps)
        sizes = {"q": HEADS * HEAD_SIZE, "k": KV_HEADS * HEAD_SIZE, "v": KV_HEADS * HEAD_SIZE}
        attention = {f"{part}_proj": (size, 2 * width) for part, size in sizes.items()}
        attention["o_proj"] = width, HEADS * HEAD_SIZE
        if keys["model_type"] == "qwen3":
            attention |= dict.fromkeys(("q_norm", "k_norm"), (HEAD_SIZE,))
        layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
        layer |= {"mlp.gate_proj": (128, width), "mlp.up_proj": (128, width)}
        layer |= {"mlp.down_proj": (width, 128), "hidden_norm": (width,)}
        layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
        shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
        shapes |= {"fc": (width, count * WIDTH), "norm": (width,)}
        shapes["lm_head"] = len(self.ids), width
        if self.kind != "SpecForge":
            shapes["embed_tokens"] = VOCAB, width
        if keys.get("norm_before_fc"):
            shapes["input_norm"] = (count * WIDTH,)
        if keys.get("fc_norm"):
            shapes |= {f"fc_norm.{index}": (WIDTH,) for index in range(count)}
        drawn = {f"{name}.weight": normal(shape) for name, shape in shapes.items()}
        weights = {n: x / x.shape[1] ** 0.5 if x.ndim > 1 else 1 + x / 3 for n, x in drawn.items()}
        for part in "qkvo" if keys["attention_bias"] else ():
            name = f"layers.0.self_attn.{part}_proj"
            weights[f"{name}.bias"] = normal(shapes[name][0]) / 3
        return {name: weight.astype(np.float32) for name, weight in weights.items()}

    def write(self, folder, **changes):
        """`changes` are to its config."""
        config, tensors = self.keys | changes, dict(self.weights)
        if len(self.ids) < VOCAB:
            tensors["d2t"] = self.ids - np.arange(len(self.ids))
            tensors["t2d"] = np.isin(np.arange(VOCAB), self.ids)
        if self.kind.startswith("speculators"):
            layer = {key: config.pop(key) for key in _LAYER}
            config = {
                "architectures": ["Eagle3Speculator"],
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer,
                TAPS: None,
            } | config
        else:
            tensors = {name.replace("layers.0", "midlayer"): t for name, t in tensors.items()}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        arrays = {name: mx.array(tensor) for name, tensor in tensors.items()}
        mx.save_safetensors(str(folder / "model.safetensors"), arrays)
        return folder

    def logits(self, model, text, drafts):
        """For the token after `text`, and after each of the `drafts`. `model` is mlx-lm's Llama."""
        x = model.model.embed_tokens(mx.array([text[:-1]]))
        outputs = {-1: x}
        for index, layer in enumerate(model.layers):
            outputs[index] = x = layer(x, "causal")
        taps = [np.array(outputs[tap][0]) for tap in self.taps]
        if self.keys.get("fc_norm"):
            taps = [self._norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        states = self._linear("fc", self._norm("input_norm", np.hstack(taps)))
        table = self.weights.get("embed_tokens.weight", np.array(model.model.embed_tokens.weight))
        first, rows = max(0, len(states) - (self.keys["sliding_window"] or len(states))), []
        for step in range(1 + len(drafts)):
            state = self._layer(table[[*text[1:], *drafts[:step]]][first:], states[first:])
            rows.append(self._linear("lm_head", normed := self._norm("norm", state)))
            states = np.vstack([states, normed if self.keys.get("norm_output") else state])
        return np.array(rows)

    def _layer(self, embeddings, states):
        """Its output for the last row."""
        normed = self._norm("layers.0.hidden_norm", states)
        both = np.hstack([self._norm("layers.0.input_layernorm", embeddings), normed])
        q, k, v = (
            self._linear(f"layers.0.self_attn.{part}_proj", both).reshape(len(both), -1, HEAD_SIZE)
            for part in "qkv"
        )
        q = _turned(self._norm("layers.0.self_attn.q_norm", q))
        k = _turned(self._norm("layers.0.self_attn.k_norm", k))
        k, v = (np.repeat(x, HEADS // KV_HEADS, axis=1) for x in (k, v))
        shares = np.exp(np.einsum("hd,thd->th", q[-1], k) / HEAD_SIZE**0.5)
        attended = np.einsum("th,thd->hd", shares / shares.sum(0), v).flatten()
        x = (normed if self.keys.get("norm_before_residual") else states)[-1]
        x = x + self._linear("layers.0.self_attn.o_proj", attended)
        normed = self._norm("layers.0.post_attention_layernorm", x)
        gate, up = (self._linear(f"layers.0.mlp.{part}_proj", normed) for part in ("gate", "up"))
        return x + self._linear("layers.0.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)

    def _linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        """A norm that this kind lacks does nothing."""
        if (gain := self.weights.get(f"{name}.weight")) is None:
            return x
        return gain * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


def _turned(x):
    """RoPE, for `[tokens, heads, head size]`."""
    angles = np.arange(len(x))[:, None, None] * BASE ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    real, imaginary = np.split(x, 2, axis=-1)
    turned = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)
