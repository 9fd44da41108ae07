"""The library's messages name Python's keywords. A command's user typed flags."""

import re

import click

_KEYWORD = re.compile(
    r"(?<!\S)(?:max_tokens|max_kv_size|kv_\w+|quantized_kv_start|prefill_step_size|top_[pk]|min_p"
    r"|min_tokens_to_keep|xtc_\w+|logit_bias|\w+_penalty|\w+_context_size)(?=[ ,;]|$)"
    # These are ordinary words too, and are keywords only where they are given a value.
    r"|^(?:depth|drafter|temp|seed)(?= is )|(?<=use )depth(?= \d)"
)


def with_flags(message: str, command: click.Command | None) -> str:
    flags = {param.name: param.opts[0] for param in command.params} if command else {}
    return _KEYWORD.sub(lambda found: flags.get(found[0], found[0]), message)
