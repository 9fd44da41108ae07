"""Lets `serve`, `chat` and `generate` take a llama-server command line."""

import os
import re
from collections import deque
from difflib import get_close_matches
from typing import Any

import click

from ..errors import require_mlx

# `-c300`, `-phello` and `-ep` are click's short options with what follows them.
_FLAG = re.compile(r"--[a-zA-Z][\w.-]*|-(?!p|ep)[a-zA-Z][a-zA-Z-]*")
_OTHER_NAMES = {"-a": "--alias", "-cram": "--cache-ram", "-hfr": "-hf", "-sys": "--system-prompt"}
_OTHER_NAMES |= {"-np": "--parallel", "-C": "--cpu-mask", "-hft": "--hf-token"}
_OTHER_NAMES |= dict.fromkeys(("-hfd", "-hfrd", "--spec-draft-hf", "--hf-repo-draft"), "-md")
# Values that only llama.cpp takes, for flags that we have too. They are read as a preset's are.
_THEIR_VALUES = {
    "--seed": r"-1",
    "--top-k": r"-\d+",
    "--spec-draft-n-max": r"1[6-9]|[2-9]\d|\d{3,}",
    "--xtc-threshold": r"1(\.0*)?|0?\.([6-9]|50*[1-9])\d*",
    "--parallel": r"-1",
    "--logit-bias": r"\d+[+-].*",
    "--device": r"(?!(auto|metal|cuda|cpu)$)(none|[a-z]+\d+(,[a-z]+\d+)*|blas)",
}


class LlamaCommand(click.Command):
    """Its function gets `llama_flags`: those that are not ours, each with its value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would read `-ctk` as `-c tk`, and cannot know whether such a flag takes a value."""
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        is_switch = {flag: option.is_flag for option in options for flag in option.opts}
        ours, theirs, last, waiting = list[str](), list[tuple[str, str]](), list[str](), deque(args)
        while waiting:
            flag, equals, value = (word := waiting.popleft()).partition("=")
            flag = _OTHER_NAMES.get(flag, flag)
            if is_switch.get(flag) or not (flag in is_switch or _FLAG.fullmatch(flag)):
                ours.append(word)
                continue
            if waiting and not equals and (flag in is_switch or not re.match(r"-\D", waiting[0])):
                value, equals = waiting.popleft(), "="
            is_theirs = re.fullmatch(_THEIR_VALUES.get(flag, "(?!)"), value, re.IGNORECASE)
            if flag == "--xtc-threshold" and is_theirs:
                last += ["--xtc-probability", "0"]  # two tokens cannot both be above a half
            elif flag == "--offline":
                os.environ["HF_HUB_OFFLINE"] = "1"
            elif flag == "--hf-token":
                os.environ["HF_TOKEN"] = value
            elif flag in is_switch and not is_theirs:
                ours += [flag, value] if equals else [flag]
            else:
                theirs.append((flag, value if equals else "on"))
        ctx.params["llama_flags"] = theirs
        return super().parse_args(ctx, ours + last)

    def invoke(self, ctx: click.Context) -> Any:
        """The presets' keys import MLX, which has to wait until `--device` has been read."""
        for flag, _ in ctx.params["llama_flags"]:
            require_mlx()
            from ..presets import is_known_flag

            if not is_known_flag(flag):
                alike = get_close_matches(flag, [own for p in self.params for own in p.opts])
                raise click.NoSuchOption(flag, possibilities=alike, ctx=ctx)
        return super().invoke(ctx)
