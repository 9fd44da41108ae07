"""Answers "did MTP change my output?" by running mlx_mtp, then stock mlx-lm."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..api import stream_generate
from ..loading.load import load
from ..loading.target import cast_model, float_type, load_target, model_folder
from .prompts import encode
from .same_text import differences, verdict

log = logging.getLogger("mlx_mtp")


def verify(
    name: str,
    texts: Sequence[str],
    say: Callable[[str], None],
    loading: dict[str, Any],
    decoding: dict[str, Any],
) -> bool:
    """Report on each prompt, and return whether all were free of faults."""
    model, tokenizer = load(name, **loading)
    runs = []
    for number, text in enumerate(texts, 1):
        log.info("Prompt %d of %d on mlx_mtp...", number, len(texts))
        prompt = encode(tokenizer, text)
        responses = stream_generate(model, tokenizer, prompt, **decoding)
        tokens, stats = zip(*((r.token, r.stats) for r in responses), strict=True)
        runs.append((prompt, list(tokens), stats[-1]))

    del model  # a large model does not fit in memory twice
    gc.collect()
    mx.clear_cache()
    # mlx-lm's own modules, but built as the config describes them, which its loader may not do.
    trust = loading["trust_remote_code"]
    stock, _ = load_target(model_folder(name, None, trust), None, loading["adapter_path"], trust)
    if dtype := float_type(loading.get("dtype")):
        cast_model(stock, dtype)
    sound = True
    for number, (prompt, ids, run) in enumerate(runs, 1):
        log.info("Prompt %d of %d on mlx-lm...", number, len(texts))
        found = differences(stock, prompt, ids)
        sound &= all(difference.is_tie for difference in found)
        drafts = f"{run.accepted} of {run.drafted} drafts accepted"
        say(f"Prompt {number} ({drafts}): {verdict(found, ids, tokenizer)}")
    return sound
