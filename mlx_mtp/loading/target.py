"""Gets a model and its tokenizer from mlx-lm, and words what goes wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.nn as nn
from mlx_lm import __version__, utils

from ..checkpoints import (
    Folder,
    check_model_folder,
    head_tensors_in_shards,
    is_head_only,
    locate,
    model_files,
)
from ..errors import MTPError, first_line
from ..models import FAMILIES

Config = dict[str, Any]

_TRUST = "pass --trust-remote-code"
_AGAIN = "download or convert the model again"


def model_class(name: str | Path, config: Config) -> type | None:
    """mlx-lm's class for `config`, or None if the repo brings its own code."""
    if "model_type" not in config:
        raise MTPError(f"{name} has no config.json with a model_type; name a model's folder")
    if is_head_only(config):
        raise MTPError(f"{name} is a head, not a model; name its model, and give this as --head")
    if config.get("model_file") is not None:
        return None
    try:
        return utils._get_classes(config)[0]
    except (ValueError, TypeError, AttributeError):
        raise MTPError(
            f"{name} is of the family {config['model_type']!r}, which mlx-lm {__version__} does "
            "not know; name a model that it supports"
        ) from None


def model_folder(
    name: str | Path,
    revision: str | None,
    trust_remote_code: bool,
    before_download: Callable[[int], None] = lambda size: None,
    splitting: bool = False,
) -> Path:
    """The model's folder. One that cannot be loaded is refused before its weights are fetched."""

    def check(config: Config) -> None:
        kind = model_class(name, config)
        if kind is None and not trust_remote_code:
            raise MTPError(f"{name} needs its own code to run; if you trust it, {_TRUST}")
        if kind is not None and splitting:
            require_splittable(name, kind, config)

    def vet(config: Config, size: int) -> None:
        check(config)
        before_download(size)

    folder = locate(name, model_files(), revision, vet)
    check_model_folder(folder)
    check(Folder(folder).json("config.json"))
    return folder


def require_splittable(name: str | Path, kind: type, config: Config) -> None:
    if not hasattr(kind, "shard"):
        raise MTPError(
            f"mlx-lm cannot split {config['model_type']} models such as {name} among ranks; "
            "run it without mlx.launch"
        )


def load_trunk(
    folder: Path,
    model_config: Config | None = None,
    adapter_path: str | Path | None = None,
    trust_remote_code: bool = False,
) -> tuple[nn.Module, Config]:
    """The model, with lazy weights, and its config."""
    if adapter_path is not None:
        require_adapters(adapter_path)
    with _explained(f"{folder}"):
        model, config = utils.load_model(
            folder,
            lazy=True,
            model_config=model_config,
            get_model_classes=lambda config: _blind_to_head(folder, config),
            trust_remote_code=trust_remote_code,
        )
    vars(model).pop("sanitize", None)
    if adapter_path is not None:
        with _explained(f"{folder} with {adapter_path}"):
            model = utils.load_adapters(model, str(adapter_path)).eval()
    return model, config


def require_adapters(folder: str | Path) -> None:
    for file in ("adapter_config.json", "adapters.safetensors"):
        if not Path(folder, file).is_file():
            raise MTPError(f"{folder} has no {file}; name the folder that mlx_lm.lora wrote")


def load_tokenizer(
    folder: Path, config: Config, tokenizer_config: Config | None, trust_remote_code: bool
) -> Any:
    # Left unset, transformers would ask on the terminal whether to run a repo's code.
    extra = {"trust_remote_code": trust_remote_code, **(tokenizer_config or {})}
    with _explained(f"the tokenizer of {folder}"):
        return utils.load_tokenizer(folder, extra, eos_token_ids=config.get("eos_token_id"))


def _blind_to_head(folder: Path, config: Config) -> tuple[Callable[[Any], nn.Module], type]:
    """mlx-lm drops a head from only some places, and its strict load trips on the others."""
    kind, arguments = utils._get_classes(config)

    def build(args: Any) -> nn.Module:
        model, heads = kind(args), head_tensors_in_shards(folder)
        sanitize = getattr(model, "sanitize", dict)
        model.sanitize = lambda found: sanitize({k: v for k, v in found.items() if k not in heads})
        return model

    return (build if kind in FAMILIES else kind), arguments


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except MTPError:
        raise
    except Exception as error:  # mlx-lm and the tokenizer libraries raise all kinds
        said, _, rest = str(error).partition("\n")
        tensor = rest.partition("\n")[0].strip(" ,.")
        if "trust_remote_code" in str(error):
            message = f"{what} needs its own code to run; if you trust it, {_TRUST}"
        elif said.startswith("Missing") and tensor:
            message = f"{what} lacks the tensor {tensor}; {_AGAIN}"
        elif said.startswith("Received") and tensor:
            message = f"{what} has a tensor {tensor} that its config.json has no use for; {_AGAIN}"
        elif said.startswith("Expected shape"):
            message = f"{what} does not match its config.json ({first_line(error)}); {_AGAIN}"
        else:
            message = (
                f"mlx-lm cannot load {what} ({first_line(error)}); "
                "check that the files are whole, and of a model that mlx-lm supports"
            )
        raise MTPError(message) from error
