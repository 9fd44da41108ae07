"""A head for the models whose family has none: one Llama layer, sized from the model's width.

Trained heads depend on these sizes, so they are part of the head format.
"""

import math
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama

from .family import Family
from .llama import LLAMA
from .taps import output_stage

HEAD_SIZE, ROPE_BASE = 64, 1e6


def _layer(args: Any) -> nn.Module:
    heads = max(1, args.hidden_size // HEAD_SIZE)
    sizes = llama.ModelArgs(
        model_type="llama",
        hidden_size=args.hidden_size,
        num_hidden_layers=1,
        intermediate_size=3 * args.hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=heads // math.gcd(heads, 4),
        head_dim=HEAD_SIZE,
        rms_norm_eps=args.rms_norm_eps,
        vocab_size=args.vocab_size,
        rope_theta=ROPE_BASE,
    )
    return llama.TransformerBlock(sizes)


def with_head_layer(family: Family) -> Family:
    """`family`, with the plain head if it has no head layer of its own."""
    if family.head_layer:
        return family
    return replace(family, head_layer=_layer, fusers=LLAMA.fusers, shares_rope=False)


PLAIN = with_head_layer(Family(lambda model: model.get("language_model", model), None, {}))


def is_plain(model: nn.Module) -> bool:
    """Whether the model's logits are just its output matrix times its last hidden state."""
    text, tokens = PLAIN.text_model(model), mx.array([[1, 2]])
    try:
        _layer(text.args)
        embedding, states = text.model.embed_tokens, text.model(tokens, cache=None)
        logits = (text.get("lm_head") or embedding.as_linear)(states)
        rest = output_stage(text)(states)
        same_width = embedding(tokens).shape[-1:] == text.model.norm.weight.shape
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
    return same_width and all(mx.array_equal(logits, other) for other in (rest, model(tokens)))
