"""The sampling that a checkpoint's publisher recommends, in its generation_config.json."""

from pathlib import Path
from typing import Any

from ..checkpoints import open_model
from ..options import PENALTIES, read_option

FILE = "generation_config.json"

# For each of the file's keys, our option. Its values mean what llama.cpp's mean.
_SAMPLING = {"temperature": "temp"} | {name: name for name in ("top_p", "top_k", "min_p")}
_PENALTIES = {f"{kind}_penalty": f"{kind}_penalty" for kind in PENALTIES}


def published_options(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `stream_generate` that the file sets, and that are not `given` already."""
    config = {
        key: value for key, value in open_model(folder).json(FILE).items() if value is not None
    }
    # Some publishers, such as GLM's, give a temperature and leave out do_sample.
    samples = config.get("do_sample", any(key in config for key in _SAMPLING))
    config = {"temperature": 1.0} | config
    options = {
        name: read_option(name, key, config[key], f"{key} in {folder / FILE}")
        for key, name in (_SAMPLING | _PENALTIES if samples else _PENALTIES).items()
        if key in config and name not in given
    }
    if options.get("repetition_penalty") == 1:  # which is none
        del options["repetition_penalty"]
    if "repetition_penalty" in options and "repetition_context_size" not in given:
        options["repetition_context_size"] = 0  # the whole text, as in transformers
    return options
