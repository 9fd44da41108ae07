"""mlx-lm's names for llama.cpp's tensors.

A key is a whole tensor's name, or that of a module with a weight or a bias. A tensor that is given
None is not needed.
"""

Names = dict[str, str | None]


def under(prefix: str, names: Names) -> Names:
    return {key: name and prefix + name for key, name in names.items()}


def _mlp(suffix: str, module: str) -> Names:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def _attention(module: str) -> Names:
    names: Names = {f"attn_{part}": f"{module}.{part}_proj" for part in "qkv"}
    names |= {f"attn_{part}_norm": f"{module}.{part}_norm" for part in "qk"}
    return names | {"attn_output": f"{module}.o_proj"}


def _nextn(eh_proj: str, enorm: str, hnorm: str, norm: str) -> Names:
    names: Names = {"eh_proj": eh_proj, "enorm": enorm, "hnorm": hnorm, "shared_head_norm": norm}
    names |= dict.fromkeys(("embed_tokens", "shared_head_head"))  # copies of the model's matrices
    return {f"nextn.{key}": name for key, name in names.items()}


# Outside the layers

TOP: Names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LLAMA_TOP = TOP | {"rope_freqs": None}  # which the config has taken in
GEMMA4_TOP = LLAMA_TOP | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
ASSISTANT_TOP = LLAMA_TOP | {
    **{f"nextn.{side}_projection": f"{side}_projection" for side in ("pre", "post")},
    **dict.fromkeys(("masked_embd_centroids", "masked_embd_ordering")),
}
NEMOTRON_TOP = TOP | {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}
DRAFTER_TOP = LLAMA_TOP | {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "enc.output_norm": "hidden_norm",
    "fc": "fc",
    "d2t": "d2t",
    "conf_proj": None,
    **{f"markov_w{n}": f"markov_head.markov_w{n}" for n in (1, 2)},
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
}

# In a layer

LLAMA: Names = {
    **_attention("self_attn"),
    **_mlp("", "mlp"),
    "attn_norm": "input_layernorm",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
}
MOE = LLAMA | _mlp("_exps", "mlp.switch_mlp") | {"ffn_gate_inp": "mlp.gate"}
QWEN_HYBRID = MOE | {
    **_mlp("_shexp", "mlp.shared_expert"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
GLM = MOE | {
    **_mlp("_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
DEEPSEEK = GLM | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b": "self_attn.embed_q",
    "attn_v_b": "self_attn.unembed_out",
}
GPT_OSS = LLAMA | {
    **_mlp("_exps", "mlp.experts"),
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}
GEMMA3 = LLAMA | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA4 = GEMMA3 | {
    **_mlp("_exps", "experts.switch_glu"),
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_NEMOTRON_ATTENTION = _attention("mixer") | {"attn_norm": "norm"}
_NEMOTRON_MOE = _mlp("_shexp", "mixer.shared_experts") | {
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_up_exps": "mixer.switch_mlp.fc1",
    "ffn_down_exps": "mixer.switch_mlp.fc2",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
NEMOTRON: Names = {
    **_NEMOTRON_ATTENTION,
    **_NEMOTRON_MOE,
    **_mlp("", "mixer"),
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d": "mixer.conv1d",
    "ssm_dt.bias": "mixer.dt_bias",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.out_proj",
}
DRAFTER = LLAMA | {
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}

# In the block after the last layer, which is the head. These are the names of its publisher.

QWEN_HEAD = under("layers.0.", QWEN_HYBRID)
QWEN_HEAD |= _nextn("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
NEXT_TOKEN_HEAD = DEEPSEEK | _nextn("eh_proj", "enorm", "hnorm", "shared_head.norm")
NEMOTRON_HEAD = {
    **under("layers.0.", _NEMOTRON_ATTENTION),
    **under("layers.1.", _NEMOTRON_MOE | {"post_attention_norm": "norm"}),
    **under("layers.", _nextn("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm")),
}
