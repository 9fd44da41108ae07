"""Chat templates that replace a model's, with those that llama.cpp knows by name."""

import json
from os.path import expanduser, isfile
from pathlib import Path

from ..errors import MTPError
from ..files import read_small_text


def _jinja(*forms: str, trim: bool = False) -> str:
    """From the forms of a user's, an assistant's and a system's turn, or from one for all three.

    In a form, `{}` stands for the text and `ROLE` for the speaker.
    """
    roles = zip(("user", "assistant", "system"), forms if forms[1:] else forms * 3, strict=False)
    turns = {role: form.replace("ROLE", role).split("{}") for role, form in roles}
    return (
        f"{{% set turns = {json.dumps(turns)} %}}{{% for m in messages %}}"
        "{% if m.role not in turns %}{{ raise_exception('it has no role ' + m.role) }}{% endif %}"
        f"{{{{ turns[m.role][0] ~ m.content{' | trim' * trim} ~ turns[m.role][1] }}}}{{% endfor %}}"
        "{% if add_generation_prompt %}{{ turns.assistant[0].rstrip(' ') }}{% endif %}"
    )


_COHERE = "<|START_OF_TURN_TOKEN|><|{}_TOKEN|>{{}}<|END_OF_TURN_TOKEN|>"
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"  # noqa: RUF001

NAMED_TEMPLATES = {
    "chatml": _jinja("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "command-r": _jinja(*map(_COHERE.format, ("USER", "CHATBOT", "SYSTEM")), trim=True),
    "deepseek2": _jinja("User: {}\n\n", "Assistant: {}" + _DEEPSEEK_END, "{}\n\n"),
    "deepseek3": _jinja("<｜User｜>{}", "<｜Assistant｜>{}" + _DEEPSEEK_END, "{}\n\n"),  # noqa: RUF001
    "falcon3": _jinja("<|ROLE|>\n{}\n"),
    "gemma": _jinja(
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        trim=True,
    ),
    "granite": _jinja("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    "llama3": _jinja("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", trim=True),
    "llama4": _jinja("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>", trim=True),
    "mistral-v7": _jinja("[INST] {}[/INST]", " {}</s>", "[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]"),
    "mistral-v7-tekken": _jinja("[INST]{}[/INST]", "{}</s>", "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]"),
    "phi3": _jinja("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _jinja("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "vicuna": _jinja("USER: {}\n", "ASSISTANT: {}</s>\n", "{}\n\n"),
    "zephyr": _jinja("<|ROLE|>\n{}<|endoftext|>\n"),
}


def read_template(given: str) -> str:
    """mlx-lm takes the template itself, and llama.cpp also a name or a file."""
    if "{{" in given or "{%" in given:
        return given
    if given.lower() in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[given.lower()]
    if isfile(path := expanduser(given)):  # noqa: PTH111, PTH113 (Path's own may raise)
        return read_small_text(Path(path))
    raise MTPError(
        f"the chat template {given[:200]!r} is not a file or a known name; leave it out to use the "
        f"model's own, or name a Jinja file or one of {', '.join(NAMED_TEMPLATES)}"
    )
