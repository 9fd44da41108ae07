"""The model's logits and the head's chained drafts, against other implementations."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import tiny
from teacher import draft_logits, target_logits

import mlx_mtp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT, STEPS, LAST_POSITIONS, TOLERANCE = tiny.PROMPT, 3, (0, 1, 7, 30), 1e-3


def our_logits(folder, kernels):
    """The model's logits for the text, and the draft steps' from each last token."""
    model, _ = mlx_mtp.load(folder, kernels=kernels)
    drafts = [draft_logits(model, TEXT, last) for last in LAST_POSITIONS]
    return target_logits(model, TEXT), np.array(drafts)


def chained_drafts(model, step):
    """`step(embeddings, states)` runs a head over whole sequences, with no cache."""
    ids = torch.tensor([TEXT])
    hidden = model.model(ids).last_hidden_state
    drafts = []
    for last in LAST_POSITIONS:
        states = hidden[:, : last + 1]
        for _ in range(STEPS):
            state = step(model.get_input_embeddings()(ids[:, 1 : states.shape[1] + 1]), states)
            states = torch.cat([states, state[:, -1:]], dim=1)
        drafts.append(model.lm_head(states[0, -STEPS:]))
    return model.lm_head(hidden)[0].numpy(), torch.stack(drafts).numpy()


def head_weights(folder):
    tensors = tiny.head_tensors(folder).items()
    return {name.removeprefix("mtp."): torch.tensor(np.array(t)) for name, t in tensors}


def rms_norm(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def joined(weights, embeddings, states, offset):
    parts = {"embedding": embeddings, "hidden": states}.items()
    normed = [rms_norm(x, weights[f"pre_fc_norm_{name}.weight"] + offset) for name, x in parts]
    return torch.cat(normed, dim=-1) @ weights["fc.weight"].T


def compare(folder, expected):
    for kernels in ("auto", "stock"):
        for ours, theirs in zip(our_logits(folder, kernels), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_qwen_matches_transformers(tmp_path, tied):
    folder = tiny.write_qwen(tmp_path, tied=tied)
    config = json.loads((folder / "config.json").read_text())["text_config"]
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**config)).eval()
    weights = {
        name.replace("language_model.", ""): torch.tensor(np.array(tensor))
        for name, tensor in tiny.read_tensors(folder).items()
        if not name.startswith("mtp.")
    }
    model.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"], **weights})

    # After its input projection, the head is a model of one attention layer.
    weights = head_weights(folder)
    config |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    head = transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**config)).eval()
    assert head.load_state_dict(weights, strict=False).missing_keys == ["embed_tokens.weight"]

    def step(embeddings, states):
        inputs = joined(weights, embeddings, states, offset=1)
        return head(inputs_embeds=inputs, use_cache=False).last_hidden_state

    with patch.object(model.config, "use_cache", False):
        compare(folder, chained_drafts(model, step))


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_llama_matches_transformers_and_a_plain_head(tmp_path, tied):
    folder = tiny.write_llama(tmp_path, tied=tied)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights = head_weights(folder)
    layer = {name.split(".")[-2]: t for name, t in weights.items() if name.startswith("layers.")}

    def rotated(x):
        half = tiny.HEAD_SIZE // 2
        angles = torch.arange(x.shape[-2])[:, None] * 10_000 ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def step(embeddings, states):
        x = joined(weights, embeddings, states, offset=0)[0]
        normed = rms_norm(x, layer["input_layernorm"])
        q, k, v = (
            (normed @ layer[f"{name}_proj"].T).unflatten(-1, (-1, tiny.HEAD_SIZE)).transpose(0, 1)
            for name in "qkv"
        )
        scores = rotated(q) @ rotated(k).mT / tiny.HEAD_SIZE**0.5
        scores += torch.full_like(scores, -torch.inf).triu(1)
        x = x + (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ layer["o_proj"].T
        normed = rms_norm(x, layer["post_attention_layernorm"])
        gate, up = normed @ layer["gate_proj"].T, normed @ layer["up_proj"].T
        x = x + (gate * gate.sigmoid() * up) @ layer["down_proj"].T
        return rms_norm(x, weights["norm.weight"])[None]

    compare(folder, chained_drafts(model, step))
