"""Gets a model and its tokenizer from mlx-lm, and words what goes wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import transformers
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils

from ..checkpoints import (
    Folder,
    Gguf,
    GgufModel,
    check_model_folder,
    find_gguf,
    is_drafter,
    is_head_only,
    literally,
    locate,
    model_files,
    names_gguf,
    open_model,
    read_gguf,
    target_tensors,
    weight_files,
)
from ..checkpoints.folder import read_tensors
from ..checkpoints.gguf.file import require_finished
from ..checkpoints.gguf.tokenizer import require_known_tokenizer
from ..defaults import DTYPES
from ..errors import MTPError, first_line
from ..models import FAMILIES
from ..models.config import Config, TextConfig, classes_of, overridden
from ..models.fitting import Tensors
from ..models.layouts import stack_experts
from ..models.positions import set_positions
from ..models.vlm import VlmModel
from . import gguf, vlm

_TRUST = "pass --trust-remote-code"
_TIED = "tie_word_embeddings"
_AGAIN = "download or convert the model again"


def model_class(name: str | Path, config: Config) -> type | None:
    """mlx-lm's class for `config`, or our adapter for mlx-vlm's. None if it brings its own code."""
    if is_drafter(config):
        raise MTPError(
            f"{name} is a drafter, not a model; give it as --draft-model beside its model"
        )
    if "model_type" not in config:
        raise MTPError(f"{name} has no config.json with a model_type; name a model's folder")
    if is_head_only(config):
        raise MTPError(f"{name} is a head, not a model; name its model, and give this as --head")
    if config.get("model_file") is not None:
        return None
    try:
        kind = classes_of(config)[0]
    except (ValueError, TypeError, AttributeError):
        return vlm.vlm_class(name, config)
    with _explained(f"{name}"):
        TextConfig(config).for_mlx_lm()
    return kind


def model_folder(
    name: str | Path,
    revision: str | None,
    trust_remote_code: bool,
    before_download: Callable[[int], None] = lambda size: None,
    splitting: bool = False,
) -> Path:
    """The model's folder or GGUF. One that cannot load is refused before it is downloaded."""

    def check(config: Config) -> None:
        kind = model_class(name, config)
        if kind is None and not trust_remote_code:
            raise MTPError(f"{name} needs its own code to run; if you trust it, {_TRUST}")
        if kind is not None and splitting:
            require_splittable(name, kind, config)

    def vet(config: Config, size: int) -> None:
        check(config)
        before_download(size)

    def vet_gguf(file: Gguf) -> None:
        check_gguf(model := GgufModel(file))
        vet(model.config, model.loaded_bytes())

    if names_gguf(name):
        path = find_gguf(name, revision, vet_gguf)
        vet_gguf(read_gguf(path))
        return path
    folder = locate(name, model_files(), revision, vet)
    check_model_folder(folder)
    check(Folder(folder).json("config.json"))
    return folder


def check_gguf(model: GgufModel) -> None:
    """Refuses one that cannot run. Of one on the Hub, only the tables are looked at."""
    if model.file.is_head_only:
        raise MTPError(f"{model} is a head, not a model; name its model, and give this as --head")
    model_class(model.path, model.config)
    require_known_tokenizer(model.file)
    if not model.file.remote:
        require_finished(model.file)


def require_mlx_lm(name: str | Path, cure: str) -> None:
    """For what only mlx-lm's own models can do. `name` is a model on this machine."""
    if _adapter(name, open_model(Path(name)).json("config.json")):
        raise MTPError(f"{name} is of a family that mlx-lm lacks; {cure}")


def require_splittable(name: str | Path, kind: type, config: Config) -> None:
    if not hasattr(kind, "shard"):
        raise MTPError(
            f"mlx-lm cannot split {config['model_type']} models such as {name} among ranks; "
            "run it without mlx.launch"
        )


def load_target(
    folder: Path,
    model_config: Config | None = None,
    adapter_path: str | Path | None = None,
    trust_remote_code: bool = False,
    blank: bool = False,
) -> tuple[nn.Module, Config]:
    """The model and its config. The weights are lazy, but a GGUF's are read unless `blank`."""
    if adapter_path is not None:
        require_mlx_lm(folder, "merge its adapters in with mlx-vlm")
        require_adapters(adapter_path)
    source = open_model(folder)
    source.json("generation_config.json")  # mlx-lm skips a damaged one and its end tokens
    if kind := _adapter(folder, stored := source.json("config.json")):
        with _explained(f"{folder}", library="mlx-vlm"):
            model = vlm.load_model(kind, folder, overridden(stored, model_config or {}))
        return model, overridden(utils.load_config(folder), model_config or {})
    with _explained(f"{folder}", _foreign_quantisation(source)):
        if isinstance(source, GgufModel):
            model, config = gguf.load_model(source, model_config or {}, blank)
        else:
            model, config = _from_safetensors(folder, model_config or {}, trust_remote_code)
    if adapter_path is not None:
        with _explained(f"{folder} with {adapter_path}"):
            model = utils.load_adapters(model, str(adapter_path)).eval()
    return model, config


def _adapter(name: str | Path, config: Config) -> type[VlmModel] | None:
    kind = model_class(name, config)
    return kind if kind and issubclass(kind, VlmModel) else None


def float_type(given: str | mx.Dtype | None) -> mx.Dtype | None:
    name = str(given).removeprefix("mlx.core.")
    if given is not None and name not in DTYPES:
        raise MTPError(f"dtype is {given!r}; use one of {', '.join(DTYPES)}")
    return None if given is None else getattr(mx, name)


def cast_model(model: nn.Module, dtype: mx.Dtype) -> None:
    """What a 16-bit checkpoint holds in float32 stays so, and what the model says must."""
    may_cast = getattr(model, "cast_predicate", lambda _: True)
    types = {array.dtype for array in dict(tree_flatten(model.parameters())).values()}
    types = types & {mx.float16, mx.bfloat16} or {mx.float32}

    def cast(name: str, array: mx.array) -> mx.array:
        return array.astype(dtype) if array.dtype in types and may_cast(name) else array

    model.update(tree_map_with_path(cast, model.parameters()))


def weightless_model(config: Config) -> nn.Module:
    """The model's modules, to learn shapes from. Its parameters are lazy, and never evaluated."""
    text, adapter = TextConfig(config), _adapter("this model", config)
    with _explained("this model's config.json", library="mlx-vlm" if adapter else "mlx-lm"):
        if adapter:
            model = vlm.weightless_model(adapter, config)
        else:
            kind, arguments = classes_of(config)
            model = kind(arguments.from_dict(text.for_mlx_lm()))
    stated = (own.get(key) for own in (text.stored, config) for key in ("dtype", "torch_dtype"))
    model.set_dtype(mx.float32 if next(filter(None, stated), None) == "float32" else mx.bfloat16)
    return model.eval()


def require_adapters(folder: str | Path) -> None:
    for file in ("adapter_config.json", "adapters.safetensors"):
        if not Path(folder, file).is_file():
            raise MTPError(f"{folder} has no {file}; name the folder that mlx_lm.lora wrote")
    read_tensors(Path(folder, "adapters.safetensors"))  # which refuses a cut or unfinished file


def load_tokenizer(
    folder: Path, config: Config, tokenizer_config: Config | None, trust_remote_code: bool
) -> Any:
    # Left unset, transformers would ask on the terminal whether to run a repo's code.
    extra = {"trust_remote_code": trust_remote_code, **(tokenizer_config or {})}
    ends = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    source = open_model(folder)

    def load(extra: Config) -> Any:
        if isinstance(source, GgufModel):
            return gguf.load_tokenizer(source, extra, ends)
        return utils.load_tokenizer(folder, _as_published(source) | extra, eos_token_ids=ends)

    with _explained(f"the tokenizer of {folder}"):
        tokenizer = load(extra)
        if isinstance(named := tokenizer.chat_template, dict) and "tool_use" in named:
            # mlx-lm infers the style of tool calls only from a template that stands alone.
            tokenizer = load(extra | {"chat_template": named["tool_use"]})
            tokenizer.chat_template = {"default": named["tool_use"]} | named
    return vlm.with_vlm_chat(tokenizer, config) if _adapter(folder, config) else tokenizer


def _as_published(folder: Folder) -> Config:
    """The arguments that make transformers take the tokenizer and the template from the files."""
    own, arguments = folder.json("tokenizer_config.json"), {}
    # transformers' classes keep only the vocabulary of tokenizer.json, and split text their own
    # way. Granite's is the generic class, which runs the file. A repo's own class is left to it.
    kind = own.get("tokenizer_class") or "PreTrainedTokenizer"
    if folder.has("tokenizer.json") and hasattr(transformers, kind.removesuffix("Fast")):
        arguments["tokenizer_type"] = "granite"
    if not (folder.has("chat_template.jinja") or own.get("chat_template")):
        # A multimodal model's processor may hold the only template.
        for file in ("processor_config.json", "chat_template.json"):
            if template := folder.json(file).get("chat_template"):
                arguments["chat_template"] = template
    return arguments


def _from_safetensors(folder: Path, overrides: Config, trust: bool) -> tuple[nn.Module, Config]:
    config = overridden(utils.load_config(folder), overrides)
    if config.get("model_file") is not None:  # mlx-lm then reads every shard, whatever we say
        if stray := sorted(set(Folder(folder).shards()) - set(weight_files(Folder(folder)))):
            raise MTPError(f"{folder} holds {stray[0]}, which its index omits; move that file away")
        with literally(folder) as path:
            return utils.load_model(path, True, model_config=overrides, trust_remote_code=trust)
    text, tensors = TextConfig(config), target_tensors(folder)
    tied = _is_tied(text, tensors)
    kind, arguments = classes_of(config)

    def build(args: Any) -> nn.Module:
        model = kind(args)
        sanitize = getattr(model, "sanitize", dict)
        # This is the one place where mlx-lm lets other tensors take the place of those it found.
        model.sanitize = lambda _: _fitted(model, sanitize(tensors), tied)
        return model

    with literally(folder) as path:
        model, config = utils.load_model(
            path,
            True,
            model_config=text.for_mlx_lm(tied),
            get_model_classes=lambda config: (build, arguments),
        )
    del model.sanitize
    set_positions(model, text)
    for name, module in model.named_modules():
        if type(module) is nn.Linear and not mx.issubdtype(module.weight.dtype, mx.floating):
            raise ValueError(f"{name} holds {module.weight.dtype} with no scales")
    return model, config


def _is_tied(text: TextConfig, tensors: Tensors) -> bool | None:
    """As in transformers, a stored output matrix that differs from the embedding unties the two."""
    stated = [own[_TIED] for own in (text.config, text.stored) if _TIED in own]
    outputs = [name for name in tensors if name.endswith("lm_head.weight")]
    if not outputs:
        return any(stated) if stated else None
    embeddings = [name for name in tensors if name.endswith("embed_tokens.weight")]
    if not embeddings:
        return None
    if not any(stated) or not mx.array_equal(tensors[outputs[0]], tensors[embeddings[0]]):
        return False
    for part in ("weight", "scales", "biases"):
        tensors.pop(outputs[0].removesuffix("weight") + part, None)
    return True


def _fitted(model: nn.Module, tensors: Tensors, tied: bool | None) -> Tensors:
    if type(model) in FAMILIES:
        stack_experts(tensors)
    if tied and "lm_head" in model:  # some families have one whatever the config says
        shared = {n: t for n, t in tensors.items() if n.startswith("model.embed_tokens.")}
        tensors |= {n.replace("model.embed_tokens.", "lm_head."): t for n, t in shared.items()}
    return tensors


@contextmanager
def _explained(what: str, method: str | None = None, library: str = "mlx-lm") -> Iterator[None]:
    try:
        yield
    except MTPError:
        raise
    except Exception as error:  # mlx-lm and the tokenizer libraries raise all kinds
        said, _, rest = str(error).partition("\n")
        tensor = rest.partition("\n")[0].strip(" ,.")
        if "trust_remote_code" in str(error):
            message = f"{what} needs its own code to run; if you trust it, {_TRUST}"
        elif method:
            message = (
                f"{what} is quantised as {method}, in a form that mlx-lm cannot load "
                f"({first_line(error)}); name the unquantised model, or an MLX conversion"
            )
        elif said.startswith("Missing") and tensor:
            message = f"{what} lacks the tensor {tensor}; {_AGAIN}"
        elif said.startswith("Received") and tensor:
            message = f"{what} has a tensor {tensor} that its config has no use for; {_AGAIN}"
        elif said.startswith("Expected shape"):
            message = f"{what} does not match its config ({first_line(error)}); {_AGAIN}"
        else:
            message = (
                f"{library} cannot load {what} ({first_line(error)}); "
                f"check that the files are whole, and of a model that {library} supports"
            )
        raise MTPError(message) from error


def _foreign_quantisation(source: Folder | GgufModel) -> str | None:
    """The name of a quantisation that was made for another runtime."""
    config = source.json("config.json")
    stated = config.get("quantization_config")
    if "quantization" in config:
        return None
    if isinstance(stated, dict):
        return stated.get("quant_method")
    return "modelopt" if source.json("hf_quant_config.json") else None
