"""The sampling that a checkpoint's publisher recommends, in its generation_config.json."""

from pathlib import Path
from typing import Any

from ..checkpoints import open_model
from ..errors import require_number
from ..sampling import ONLY_THE_BEST

FILE = "generation_config.json"

# For each of the file's keys: our keyword, and the limits of its value.
_SAMPLING: dict[str, tuple[Any, ...]] = {
    "temperature": ("temp", 0),
    "top_p": ("top_p", 0, 1),
    "top_k": ("top_k", -1, 2**31, True),
    "min_p": ("min_p", 0, 1),
}
_PENALTIES: dict[str, tuple[Any, ...]] = {
    "repetition_penalty": ("repetition_penalty", 0),
    "presence_penalty": ("presence_penalty",),
    "frequency_penalty": ("frequency_penalty",),
}


def published_options(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `stream_generate` that the file sets, and that are not `given` already."""
    config = {
        key: value for key, value in open_model(folder).json(FILE).items() if value is not None
    }
    # Some publishers, such as GLM's, give a temperature and leave out do_sample.
    samples = config.get("do_sample", any(key in config for key in _SAMPLING))
    config = {"temperature": 1.0} | config
    options = {}
    for key, (name, *limits) in (_SAMPLING | _PENALTIES if samples else _PENALTIES).items():
        if key in config and name not in given:
            require_number(f"{key} in {folder / FILE}", config[key], *limits)
            options[name] = config[key]
    if options.get("top_p") == 0:
        options["top_p"] = ONLY_THE_BEST
    if options.get("repetition_penalty") == 1:  # it would cost time for nothing
        del options["repetition_penalty"]
    if "repetition_penalty" in options and "repetition_context_size" not in given:
        options["repetition_context_size"] = 0  # the whole text, as in transformers
    return options
