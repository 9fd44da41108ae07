"""Lets `serve`, `chat` and `generate` take a llama-server command line."""

import os
import re
from collections import deque
from difflib import get_close_matches

import click

from ..options import OPTIONS
from ..presets import is_known_flag
from ..presets.keys import OPTION_KEYS

# `-c300`, `-phello` and `-ep` are click's short options with what follows them.
_FLAG = re.compile(r"--[a-zA-Z][\w.-]*|-(?!p|ep)[a-zA-Z][a-zA-Z-]*")
_OTHER_NAMES = {"-a": "--alias", "-cram": "--cache-ram", "-hfr": "-hf", "-sys": "--system-prompt"}
_OTHER_NAMES |= {"-np": "--parallel", "-C": "--cpu-mask", "-hft": "--hf-token"}
_OTHER_NAMES |= dict.fromkeys(("-hfd", "-hfrd", "--spec-draft-hf", "--hf-repo-draft"), "-md")
# Values that only llama.cpp takes, for flags that we have too. They are read as a preset's are.
_THEIR_VALUES = {
    "--seed": r"-1",
    "--parallel": r"-1",
    "--device": r"(?!(auto|metal|cuda|cpu)$)(none|[a-z]+\d+(,[a-z]+\d+)*|blas)",
}


def _is_theirs(flag: str, value: str) -> bool:
    """So is any value that we refuse for an option that llama.cpp spells as we do."""
    option = OPTIONS.get(OPTION_KEYS.get(flag.removeprefix("--"), ""))
    kind = option.kind if option and flag in option.llama.split() else None
    refused = kind and not kind.accepts(kind.parsed(value))
    return bool(refused or re.fullmatch(_THEIR_VALUES.get(flag, "(?!)"), value, re.IGNORECASE))


class LlamaCommand(click.Command):
    """Its function gets `llama_flags`: those that are not ours, each with its value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would read `-ctk` as `-c tk`, and cannot know whether such a flag takes a value."""
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        is_switch = {flag: o.is_flag for o in options for flag in o.opts + o.secondary_opts}
        ours, theirs, waiting = list[str](), list[tuple[str, str]](), deque(args)
        while waiting:
            flag, equals, value = (word := waiting.popleft()).partition("=")
            flag = _OTHER_NAMES.get(flag, flag)
            if is_switch.get(flag) or not (flag in is_switch or _FLAG.fullmatch(flag)):
                ours.append(word)
                continue
            if waiting and not equals and (flag in is_switch or not re.match(r"-\D", waiting[0])):
                value, equals = waiting.popleft(), "="
            if flag == "-m" and not re.fullmatch(r"[+-]?\d*", value):  # llama.cpp's model
                if self.name != "serve":
                    cure = "name a model with --model"
                    ctx.fail(f"-m is the most tokens to write, not {value!r}: {cure}")
                flag = "--model"
            if flag == "--offline":
                os.environ["HF_HUB_OFFLINE"] = "1"
            elif flag == "--hf-token":
                os.environ["HF_TOKEN"] = value
            elif flag in is_switch and not _is_theirs(flag, value):
                ours += [flag, value] if equals else [flag]
            elif is_known_flag(flag):
                theirs.append((flag, value if equals else "on"))
            else:
                raise click.NoSuchOption(flag, None, get_close_matches(flag, is_switch), ctx)
        ctx.params["llama_flags"] = theirs
        return super().parse_args(ctx, ours)
