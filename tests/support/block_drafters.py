"""Writes block drafters for the tiny models, in each publisher's layout.

`Reference` is their pass as the formulas give it: for every position of a text at once, with one
large mask and no cache. It is the tests' oracle, and what `fit` trains.
"""

import json
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import tiny
from mlx.optimizers import Adam

H, V, MLP, D, HEADS, KV_HEADS = tiny.WIDTH, tiny.VOCAB, 128, 32, 4, 2
BLOCK, WINDOW, MASK, RANK, TOP, GROUP, BASE = 6, 9, 300, 64, 8, 16, 500.0

_LAYERS = {
    "model_type": "qwen3",
    **{"hidden_size": H, "intermediate_size": MLP, "vocab_size": V, "num_hidden_layers": 2},
    **{"head_dim": D, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS},
    "rope_parameters": {"rope_theta": BASE, "rope_type": "default", "partial_rotary_factor": 0.5},
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_BLOCK = {"block_size": BLOCK, "mask_token_id": MASK}
_TAPS = {"target_layer_ids": [1, 0]}
_SECOND = {"conv_kernel_size": 2, "conv_group_size": GROUP}
_SECOND |= {"selector_rank": RANK, "selector_top_k": TOP}


@dataclass
class Kind:
    """A config.json, and then what it means, stated apart from the code that reads it."""

    config: dict
    first: int  # the first position that drafts
    causal: tuple = (False, False)
    window: tuple = (None, None)
    taps: tuple = (1, 0)
    traits: set = field(default_factory=set)


KINDS = {
    "dflash": Kind(
        {"architectures": ["DFlashDraftModel"], **_LAYERS, **_SLIDING}
        | {"dflash_config": _BLOCK | _TAPS},
        first=1,
        causal=(True, False),
        window=(WINDOW, None),
    ),
    "dflash2": Kind(
        {"architectures": ["DFlash2DraftModel"], **_LAYERS, **_SLIDING, "is_causal": False}
        | {"dflash_config": _BLOCK | _TAPS | _SECOND | {"input_embedding_scale": 3}}
        | {"output_multiplier": 2, "final_logit_softcapping": 9},
        first=1,
        window=(WINDOW, None),
        traits={"selector", "scaled"},
    ),
    "dspark": Kind(
        {"architectures": ["Qwen3DSparkModel"], **_LAYERS, **_BLOCK, "markov_rank": RANK}
        | {"target_layer_ids": [-1, 1]},
        first=0,
        taps=(-1, 1),
        traits={"markov"},
    ),
    "speculators": Kind(
        {"architectures": ["DSparkDraftModel"], "speculators_model_type": "dspark", **_BLOCK}
        | {"transformer_layer_config": _LAYERS | _SLIDING, "aux_hidden_state_layer_ids": [2, 1]}
        | {"speculators_config": {"proposal_methods": [{"speculative_tokens": BLOCK - 1}]}}
        | {"markov_rank": RANK, "draft_vocab_size": 94},
        first=1,
        causal=(True, False),
        window=(WINDOW, None),
        traits={"markov", "fixed window", "few tokens"},
    ),
    "specforge": Kind(
        {"architectures": ["DFlashDraftModel"], **_LAYERS, "block_size": BLOCK, "markov_rank": RANK}
        | {"dflash_config": _TAPS | {"mask_token_id": MASK, "projector_type": "dspark"}},
        first=0,
        traits={"markov"},
    ),
    "gated": Kind(
        {"architectures": ["Qwen35DSparkModel"], **_LAYERS, **_BLOCK, **_TAPS, "markov_rank": 0},
        first=0,
        traits={"gated"},
    ),
    "gemma": Kind(
        {"architectures": ["Gemma4DSparkModel"], **_LAYERS, **_BLOCK, **_TAPS, "markov_rank": RANK}
        | {"global_head_dim": D, "head_dim": 8, "num_global_key_value_heads": KV_HEADS}
        | {"rope_parameters": {"full_attention": {"rope_theta": BASE, "rope_type": "default"}}},
        first=0,
        traits={"markov", "gemma"},
    ),
}


def _shapes(traits):
    layer = {
        "self_attn.q_proj.weight": (HEADS * D * (1 + ("gated" in traits)), H),
        **{
            f"self_attn.{x}_proj.weight": (KV_HEADS * D, H) for x in "kv"[: 2 - ("gemma" in traits)]
        },
        "self_attn.o_proj.weight": (H, HEADS * D),
        **{f"self_attn.{x}_norm.weight": (D,) for x in "qk"},
        **{f"mlp.{x}_proj.weight": (MLP, H) for x in ("gate", "up")},
        "mlp.down_proj.weight": (H, MLP),
        **{f"{x}_layernorm.weight": (H,) for x in ("input", "post_attention")},
    }
    shapes = {"fc.weight": (H, 2 * H), "hidden_norm.weight": (H,), "norm.weight": (H,)}
    if "gemma" in traits:
        layer |= {f"{x}_feedforward_layernorm.weight": (H,) for x in ("pre", "post")}
        layer["layer_scalar"] = (1,)
    if "selector" in traits:
        for conv in ("attention_conv", "mlp_conv"):
            layer[f"{conv}.base_kernel"] = 2, 2, H
            layer[f"{conv}.kernel_projection.weight"] = 4 * H // GROUP, H
        shapes["candidate_selector.hidden_projection.weight"] = RANK, H
        shapes |= {f"candidate_selector.{x}cessor_codebook": (V, RANK) for x in ("prede", "suc")}
    outputs = 94 if "few tokens" in traits else V
    if "few tokens" in traits:
        shapes["lm_head.weight"] = outputs, H
    if "markov" in traits:
        shapes["markov_head.markov_w1.weight"] = V, RANK
        shapes["markov_head.markov_w2.weight"] = outputs, RANK
    return shapes | {f"layers.{i}.{name}": s for i in range(2) for name, s in layer.items()}


class Reference:
    def __init__(self, kind, embedding, output, embedding_scale=1):
        """`embedding` and `output` are the target's matrices."""
        self.kind, self.traits = KINDS[kind], KINDS[kind].traits
        self.embedding, self.output = embedding * embedding_scale, output
        self.ids = mx.arange(33, 127) if "few tokens" in self.traits else mx.arange(V)
        normal = np.random.default_rng(1).standard_normal
        self.weights = {
            name: mx.array(normal(s) / s[-1] ** 0.5 if len(s) == 2 else 1 + 0.2 * normal(s))
            for name, s in _shapes(self.traits).items()
        }

    def write(self, folder, **config):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.kind.config | config))
        stored = dict(self.weights)
        if "gated" in self.traits:
            stored |= {name: w - 1 for name, w in stored.items() if name.endswith("norm.weight")}
        if "few tokens" in self.traits:
            stored["d2t"] = self.ids.astype(mx.int64) - mx.arange(len(self.ids))
        mx.save_safetensors(str(folder / "model.safetensors"), stored)
        return folder

    def scores(self, w, text, hidden, lasts, previous):
        """`[blocks, drafts, outputs]`: the scores, given each draft's `previous` token."""
        traits, count = self.traits, len(lasts)

        def linear(x, name):
            return x @ w[f"{name}.weight"].T

        def norm(x, name):
            return mx.fast.rms_norm(x, w[f"{name}.weight"], 1e-6)

        def heads(x, name, size=D):
            return mx.unflatten(linear(x, name), -1, (-1, size))

        def rope(x, positions):
            half = D // (4 if "gated" in traits else 2)
            angle = positions[:, None, None] * BASE ** (-mx.arange(half) / half)
            (a, b, rest), cos, sin = mx.split(x, [half, 2 * half], -1), mx.cos(angle), mx.sin(angle)
            return mx.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)

        def convolved(sublayer, u, name):
            if "selector" not in traits:
                return sublayer(u)
            own = linear(u, f"{name}.kernel_projection").reshape(len(u), 2, 2, -1)
            kernel = w[f"{name}.base_kernel"] + mx.repeat(own, GROUP, axis=-1)

            def conv(v, side):
                earlier = mx.roll(v, 1, axis=0) * (within > 0)[:, None]
                return kernel[:, side, 0] * v + kernel[:, side, 1] * earlier

            return conv(sublayer(conv(u, 0)), 1)

        c = norm(
            linear(mx.concatenate([hidden[t] for t in self.kind.taps], -1), "fc"), "hidden_norm"
        )
        within, start = mx.tile(mx.arange(BLOCK), count), mx.repeat(lasts, BLOCK)
        at, every = start + within, mx.concatenate([mx.arange(len(c)), start + within])
        h = self.embedding[mx.where(within == 0, text[start], MASK)] * (
            1 + 2 * ("scaled" in traits)
        )
        for i, (causal, window) in enumerate(zip(self.kind.causal, self.kind.window, strict=True)):
            name = f"layers.{i}"
            sees = mx.concatenate([mx.arange(len(c)) < start[:, None], start == start[:, None]], 1)
            sees &= every <= at[:, None] if causal else True
            if window:
                oldest = start - window if "fixed window" in traits else at - window + 1
                sees &= every >= oldest[:, None]

            def attention(u, name=f"{name}.self_attn", sees=sees):
                q, both = (
                    heads(u, f"{name}.q_proj", D << ("gated" in traits)),
                    mx.concatenate([c, u]),
                )
                k = heads(both, f"{name}.k_proj")
                v = (
                    mx.fast.rms_norm(k, None, 1e-6)
                    if "gemma" in traits
                    else heads(both, f"{name}.v_proj")
                )
                queries = rope(norm(q[..., :D], f"{name}.q_norm"), at).swapaxes(0, 1)
                k = rope(norm(k, f"{name}.k_norm"), every)
                k, v = (mx.repeat(x, HEADS // KV_HEADS, axis=1).swapaxes(0, 1) for x in (k, v))
                products = queries @ k.swapaxes(1, 2) * (1 if "gemma" in traits else D**-0.5)
                out = (mx.softmax(mx.where(sees, products, -1e9), -1) @ v).swapaxes(0, 1)
                out = out * mx.sigmoid(q[..., D:]) if "gated" in traits else out
                return linear(out.flatten(1), f"{name}.o_proj")

            def mlp(u, name=f"{name}.mlp"):
                gate = (nn.gelu_approx if "gemma" in traits else nn.silu)(
                    linear(u, f"{name}.gate_proj")
                )
                return linear(gate * linear(u, f"{name}.up_proj"), f"{name}.down_proj")

            a = convolved(attention, norm(h, f"{name}.input_layernorm"), f"{name}.attention_conv")
            if "gemma" in traits:
                h = h + norm(a, f"{name}.post_attention_layernorm")
                f = mlp(norm(h, f"{name}.pre_feedforward_layernorm"))
                h = (h + norm(f, f"{name}.post_feedforward_layernorm")) * w[f"{name}.layer_scalar"]
            else:
                h = h + a
                h = h + convolved(
                    mlp, norm(h, f"{name}.post_attention_layernorm"), f"{name}.mlp_conv"
                )
        g = norm(h, "norm").reshape(count, BLOCK, H)[:, self.kind.first :][:, : previous.shape[1]]
        logits = g @ w.get("lm_head.weight", self.output).T
        logits = 9 * mx.tanh(2 * logits / 9) if "scaled" in traits else logits
        if "markov" in traits:
            return logits + linear(
                w["markov_head.markov_w1.weight"][previous], "markov_head.markov_w2"
            )
        if "selector" in traits:
            before = w["candidate_selector.predecessor_codebook"][previous]
            before = before * linear(g, "candidate_selector.hidden_projection")
            term = before @ w["candidate_selector.successor_codebook"].T
            floor = mx.stop_gradient(mx.sort(logits)[..., -TOP, None])
            return logits + mx.where(logits >= floor, term, -20)
        return logits

    def drafts(self, text, hidden, lasts, drafted):
        """The best tokens after `text[last]`, each given the ones `drafted` before it."""
        previous = mx.concatenate([text[lasts, None], drafted[:, :-1]], 1)
        return self.ids[self.scores(self.weights, text, hidden, lasts, previous).argmax(-1)]

    def fit(self, text, hidden, begin, steps):
        """Train it to draft `text` from position `begin` on."""
        depth = BLOCK - self.kind.first
        lasts = mx.arange(begin, len(text) - depth)
        places = lasts[:, None] + mx.arange(depth)

        def loss(w):
            scores = self.scores(w, text, hidden, lasts, text[places])
            return nn.losses.cross_entropy(scores, text[places + 1]).mean()

        optimiser, gradient = Adam(0.005, bias_correction=True), mx.grad(loss)
        for _ in range(steps):
            self.weights = optimiser.apply_gradients(gradient(self.weights), self.weights)
            mx.eval(self.weights)
