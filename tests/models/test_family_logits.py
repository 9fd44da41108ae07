"""Each family's logits and chained drafts, against transformers. A wrong head only runs slowly."""

from functools import partial

import families
import numpy as np
import pytest
import tiny
import tiny_families
from teacher import STEPS, draft_logits, target_logits
from tiny_families import FULL, NEXT_TOKEN_LAYER, SLIDING, WINDOW

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT, LAST_POSITIONS, TOLERANCE = tiny.PROMPT, (0, WINDOW - 1, WINDOW, 30), 1e-3


def reference(kind, folder):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


def compare(name, logits, drafts):
    for model, _ in (families.loaded(name), families.load(name, kernels="stock")):
        np.testing.assert_allclose(target_logits(model, TEXT), logits, atol=TOLERANCE)
        for last, expected in zip(LAST_POSITIONS, drafts, strict=True):
            np.testing.assert_allclose(draft_logits(model, TEXT, last), expected, atol=TOLERANCE)


def head_as_a_model(folder, scratch):
    """The head's layer and last norm as a model of one layer, and a function for its input."""
    tensors, config = tiny.read_tensors(folder), tiny_families.config_of(folder)
    config = config.get("text_config", config) | {"num_hidden_layers": 1}
    if config["model_type"] == "nemotron_h":
        return nemotrons_head_as_a_model(tensors, config, scratch)
    if qwen := "mtp.fc.weight" in tensors:
        config["layer_types"] = [FULL]
        prefix, layer = "mtp.", "mtp.layers.0."
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
    else:
        config |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
        prefix = layer = NEXT_TOKEN_LAYER
        names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
    *gains, matrix, norm = (np.array(tensors[f"{prefix}{name}.weight"]) for name in names)
    own = {n.replace(layer, "layers.0."): t for n, t in tensors.items() if n.startswith(layer)}
    own |= {"norm.weight": norm, "embed_tokens.weight": tensors["lm_head.weight"]}
    tiny_families.save(scratch, config, {f"model.{name}": t for name, t in own.items()})

    joined = partial(head_input, [gain + qwen for gain in gains], matrix, config["rms_norm_eps"])
    return reference(transformers.AutoModel, scratch), joined


def nemotrons_head_as_a_model(tensors, config, scratch):
    config |= {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2}
    names = "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"
    *gains, matrix, norm = (np.array(tensors.pop(f"mtp.layers.{name}.weight")) for name in names)
    own = {n.replace("mtp.", "backbone."): t for n, t in tensors.items() if n.startswith("mtp.")}
    own |= dict.fromkeys(
        ["backbone.embeddings.weight", "lm_head.weight"], tensors["lm_head.weight"]
    )
    tiny_families.save(scratch, config, own | {"backbone.norm_f.weight": norm})
    joined = partial(head_input, gains, matrix, config["layer_norm_epsilon"])
    return reference(transformers.AutoModelForCausalLM, scratch).model, joined


def head_input(gains, matrix, eps, *parts):
    normed = [
        torch.rms_norm(x, [tiny.WIDTH], torch.tensor(gain), eps)
        for x, gain in zip(parts, gains, strict=True)
    ]
    return torch.cat(normed, dim=-1) @ torch.tensor(matrix).T


@pytest.mark.parametrize("name", [*tiny_families.MOE_CONFIGS, "nemotron_h"])
@torch.no_grad()
def test_a_head_matches_transformers(name, tmp_path):
    folder, _ = families.folders(name)
    model, ids = reference(transformers.AutoModelForCausalLM, folder), torch.tensor([TEXT])
    head, joined = head_as_a_model(folder, tmp_path)
    hidden = model.model(ids, use_cache=False).last_hidden_state
    drafts = []
    for last in LAST_POSITIONS:
        states = hidden[:, : last + 1]
        for _ in range(STEPS):
            inputs = joined(model.get_input_embeddings()(ids[:, 1 : states.shape[1] + 1]), states)
            state = head(inputs_embeds=inputs, use_cache=False).last_hidden_state
            states = torch.cat([states, state[:, -1:]], dim=1)
        drafts.append(model.lm_head(states[0, -STEPS:]))
    compare(name, model.lm_head(hidden)[0], drafts)


@pytest.mark.parametrize("name", tiny_families.GEMMA_CONFIGS)
@torch.no_grad()
def test_an_assistant_matches_transformers(name):
    folder, assistant_folder = families.folders(name)
    model = reference(transformers.Gemma4ForConditionalGeneration, folder)
    assistant = reference(transformers.Gemma4AssistantForCausalLM, assistant_folder)
    embed, drafts = model.get_input_embeddings(), []
    for last in LAST_POSITIONS:
        read = torch.tensor([TEXT[: last + 1]])
        out = model(read, use_cache=False, output_hidden_states=True, return_shared_kv_states=True)
        shared = dict(out.shared_kv_states)
        shared[SLIDING] = [part[:, :, -WINDOW:] for part in shared[SLIDING]]
        state, rows = out.hidden_states[-1][:, -1:], []
        for token in TEXT[last + 1 : last + 1 + STEPS]:
            step = assistant(
                inputs_embeds=torch.cat([embed(torch.tensor([[token]])), state], dim=-1),
                position_ids=torch.tensor([[last]]),
                shared_kv_states=shared,
            )
            state, row = step.last_hidden_state, step.logits[0, 0].numpy()
            unscored = assistant.config.use_ordered_embeddings & (row == row.min())
            rows.append(np.where(unscored, np.nan, row))
        drafts.append(rows)
    compare(name, model(torch.tensor([TEXT]), use_cache=False).logits[0], drafts)
