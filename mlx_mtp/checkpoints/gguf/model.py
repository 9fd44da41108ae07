"""A GGUF, seen as the checkpoint that it was converted from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mlx.core as mx
from huggingface_hub.utils import tqdm

from ...errors import MTPError, first_line
from ...progress import progress_file
from ..config import Config, text_config
from ..names import folder_of, repo_of
from .architectures import architecture_of, config_of
from .config import generation_config
from .edits import Edit, Edits, fused
from .file import ASSISTANT, Gguf, Tensor, require_finished
from .names import Names
from .quants import blank_arrays, format_of, read_arrays

# The parameters that each tensor becomes, with the edits that make each one.
Plan = dict[Tensor, dict[str, list[Edit]]]

# Read as floats whatever their type: one is transposed, and mlx-lm's routers are plain arrays.
_UNPACKED = ("attn_kv_b.weight", "ffn_gate_inp.weight")
_FLOAT32 = ("A_log", "e_score_correction_bias")


@dataclass(frozen=True, eq=False)
class GgufModel:
    file: Gguf
    # For a model on the Hub, the head's file. A local one's is looked for beside it.
    remote_head: Gguf | None = None

    def __str__(self) -> str:
        return str(self.file)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def repo(self) -> str | None:
        remote = self.file.remote
        return remote.partition(":")[0] if remote else repo_of(folder_of(self.path))

    @cached_property
    def config(self) -> Config:
        return config_of(self.file)

    def json(self, name: str) -> Config:
        """What a checkpoint's folder would hold under that name."""
        if name == "generation_config.json":
            return generation_config(self.file)
        return self.config if name == "config.json" else {}

    def formats(self) -> dict[str, Config]:
        """The arguments of `to_quantized`, by the path of each quantised layer."""
        return {
            name.removesuffix(".weight"): form._asdict()
            for tensor, parameters in self._plan(head=False).items()
            if (form := format_of(tensor))
            for name in parameters
        }

    def loaded_bytes(self, head: bool = False) -> int:
        return sum(array.nbytes for array in self.tensors(head, blank=True).values())

    def tensors(
        self, head: bool = False, dtype: str | None = None, blank: bool = False
    ) -> dict[str, mx.array]:
        """The model's, or its head's. `blank` ones are lazy zeros, for which nothing is read."""
        if (dtype := dtype or self.config["dtype"]) not in ("float16", "bfloat16", "float32"):
            raise MTPError(f"dtype is {dtype!r}; use float16, bfloat16 or float32")
        plan = self._plan(head)
        found: dict[str, mx.array] = {}
        if not blank:
            require_finished(self.file)
        style = {"unit": "B", "unit_scale": True, "delay": 1, "leave": False}
        total, label = sum(tensor.nbytes for tensor in plan), "MTP head" if head else self.path.name
        with tqdm(desc=label, total=total, file=progress_file(), **style) as bar:
            # The largest go first, while there is room for the copies that their edits make.
            for tensor in sorted(plan, key=lambda tensor: -tensor.nbytes):
                try:
                    found |= _parameters(tensor, plan[tensor], getattr(mx, dtype), blank)
                except ValueError as error:
                    raise MTPError(
                        f"{self} does not match its own metadata in {min(plan[tensor])} "
                        f"({first_line(error)}); download or convert it again"
                    ) from None
                bar.update(tensor.nbytes)
        return found

    def _plan(self, head: bool) -> Plan:
        architecture, config = architecture_of(self.file), text_config(self.config)
        # The block after the last layer is the head. Of several such, only the first is used.
        has_block = self.file.has_head and self.file.architecture != ASSISTANT
        count, plan = config["num_hidden_layers"], {}
        for name, tensor in self.file.tensors.items():
            match = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
            layer, own = (int(match[1]), match[2]) if match else (-1, name)
            if has_block and (layer != count if head else layer >= count):
                continue
            names, prefix = architecture.layer, f"{architecture.layers}.{layer}."
            if not 0 <= layer < count:
                names, prefix = (architecture.head or {}) if head and match else {}, ""
                names = names if match else architecture.top
            edits = fused(config, layer) | architecture.undo(config, layer)
            try:
                parameters = {prefix + n: steps for n, steps in _parts(own, names, edits, [])}
            except KeyError:
                raise MTPError(
                    f"{self} has a tensor {name}, which is no part of a {self.file.architecture} "
                    "model that can be read; choose another GGUF, or the model's MLX conversion"
                ) from None
            if parameters:
                plan[tensor._replace(unpacked=own in _UNPACKED)] = parameters
        return plan


def _parts(
    name: str, names: Names, edits: Edits, steps: list[Edit]
) -> Iterator[tuple[str, list[Edit]]]:
    """The parameters that a tensor becomes. A KeyError means that it is not known."""
    module, _, kind = name.rpartition(".")
    edit = edits.get(name, edits.get(module))
    if isinstance(edit, dict):
        for part, cut in edit.items():
            yield from _parts(f"{part}.{kind}", names, edits, [*steps, cut])
        return
    if name not in names and kind not in ("weight", "bias"):
        raise KeyError(name)
    if renamed := names[name] if name in names else names[module] and f"{names[module]}.{kind}":
        yield renamed, [*steps, edit] if edit else steps


def _parameters(
    tensor: Tensor, planned: dict[str, list[Edit]], dtype: mx.Dtype, blank: bool
) -> dict[str, mx.array]:
    stored, found = (blank_arrays if blank else read_arrays)(tensor, dtype), {}
    for name, steps in planned.items():
        names = name, *(name.removesuffix("weight") + part for part in ("scales", "biases"))
        for own, array in zip(names, stored, strict=False):
            for step in steps:
                array = step(array)
            if mx.issubdtype(array.dtype, mx.floating):
                array = array.astype(mx.float32 if name.endswith(_FLOAT32) else dtype)
            found[own] = mx.contiguous(array) if steps else array
    if not blank:
        mx.eval(found)
        del stored
        mx.clear_cache()
    return found
