"""Loads a checkpoint with mlx-lm, then gives it the kernels and its head."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import (
    Found,
    Layout,
    Published,
    Search,
    Source,
    check_made_for,
    context_size,
    named_head,
    open_model,
    published_drafter,
    read_layout,
    sort_drafters,
)
from ..device import use_device
from ..errors import MTPError
from ..kernels import select_kernels
from ..models import FAMILIES, attach, attach_head, can_take_head
from ..sharding import group_of, launched, output_head, scoring_on, split
from .draft_model import attach_draft_model
from .drafter import attach_drafter, offer_published
from .head_choice import settle_head
from .memory import MemoryWatch, evaluate_gradually, weight_bytes
from .origin import record_origin
from .passes import CHECK_TEXT
from .target import (
    cast_model,
    float_type,
    load_target,
    load_tokenizer,
    model_folder,
    require_splittable,
)
from .tuning import checker_of
from .vlm import check_passes

_DIFFERENT_MODELS = "the ranks found different models under one name; give each the same files"


def load(
    path_or_hf_repo: str | Path,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | Path | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    head: str | Path | Literal[False] | None = None,
    draft_model: str | Path | None = None,
    memory_limit: int | None = None,
    dtype: str | mx.Dtype | None = None,
    kernels: str = "auto",
    device: str = "auto",
    shard: bool = True,
) -> tuple[Any, ...]:
    """Load a model and its tokenizer as `mlx_lm.load` does, and the model's MTP head with them.

    Args:
        head: The head's file, folder or Hub repo. By default it is looked for in and beside the
            checkpoint, then in mlx_mtp's cache, then on the Hub. `False` loads none.
        draft_model: A block drafter, an EAGLE-3 head, or a smaller model with the same vocabulary.
            `"auto"` fetches the drafter that is published for the model. By default that is used
            only if it is downloaded already, and with `"none"` not even then. This and `head` each
            take any kind of drafter.
        memory_limit: The bytes that such a downloaded drafter must fit in, beside the model.
        dtype: `"float16"`, `"bfloat16"` or `"float32"`, for all that is not quantised.
        kernels: `"stock"` uses none of mlx_mtp's kernels.
        device: `"metal"`, `"cuda"` or `"cpu"` becomes MLX's default device, for the whole process.
        shard: Under `mlx.launch`, split the model among the ranks. If false, each has its own.

    Returns:
        `(model, tokenizer)`, and the config too with `return_config`. mlx-lm can use both.
    """
    use_device(device)
    dtype = float_type(dtype)
    name, ranks = path_or_hf_repo, launched() if shard else None
    watch, shares = MemoryWatch(name), ranks.size if ranks else 1
    with ranks.together(_DIFFERENT_MODELS) if ranks else nullcontext() as notes:
        if ranks and adapter_path is not None:
            raise MTPError("adapters cannot be split among ranks; merge them in with mlx_lm.fuse")
        folder = model_folder(
            name, revision, trust_remote_code, lambda size: watch.expect(size // shares), shares > 1
        )
        model, config = load_target(folder, model_config, adapter_path, trust_remote_code)
        if dtype:
            cast_model(model, dtype)
        whole_output = output_head(model)
        if ranks and notes:
            require_splittable(name, type(model), config)  # a repo's own class is known only now
            split(name, model, ranks.group)
            notes.same = config
        watch.expect(weight_bytes(model))
        tokenizer = load_tokenizer(folder, config, tokenizer_config, trust_remote_code)
        attach(model, select_kernels(kernels), context_size(config))
        checker_of(model.mtp.kernels)
        model.mtp.vocabulary = tokenizer.convert_ids_to_tokens(range(0, tokenizer.vocab_size, 61))
        model.mtp.folder = folder.absolute()
        model.mtp.check_tokens = tokenizer.encode(CHECK_TEXT)
        # The head comes before the model is read, so that what its quantisation leaves is freed.
        found = None
        if head is False:
            model.mtp.why_no_head = "the model was loaded without its head"
        if not ranks or ranks.first:
            published = published_drafter(open_model(folder))
            given_head = None if head is False else head
            named = sort_drafters(given_head, draft_model_name(draft_model, published), config)
            if named.model is not None:
                own: dict[str, Any] = {
                    "trust_remote_code": trust_remote_code,
                    "kernels": kernels,
                    "shard": False,
                }
                attach_draft_model(
                    model, load(named.model, lazy=True, head=False, dtype=dtype, **own)[0]
                )
            if named.drafter is not None:
                attach_drafter(model, config, named.drafter)
            if head is not False or named.head is not None:
                with scoring_on(whole_output, model):
                    found = give_head(model, folder, config, named.head, watch)
            if published and (head, draft_model, ranks) == (None, None, None):
                offer_published(model, config, published, memory_limit)
    del whole_output  # or reading this rank's share of it would keep it all
    if not lazy:
        evaluate_gradually(model)
        if found and not ranks:  # a pass needs every rank, and only the first has a head
            settle_head(model, tokenizer, config, found)
    check_passes(model, name, model.mtp.check_tokens)
    if not (model_config or dtype or ranks):
        offered = published and model.mtp.drafters and head is None
        drafts = draft_model or ("auto" if offered else None)
        keywords = {"head": head, "draft_model": drafts, "adapter_path": adapter_path}
        record_origin(model, folder, **keywords, trust_remote_code=trust_remote_code)
    return (model, tokenizer, config) if return_config else (model, tokenizer)


def draft_model_name(given: str | Path | None, published: Published | None) -> str | Path | None:
    if given != "auto":
        return None if given == "none" else given
    if published is None:
        raise MTPError("no drafter is known for this model; name one with --draft-model")
    return published.repo


def give_head(
    model: nn.Module,
    folder: Path,
    config: dict[str, Any],
    head: str | Path | None,
    watch: MemoryWatch | None = None,
) -> Found | None:
    def attach_found(layout: Layout) -> None:
        if watch:
            watch.expect(weight_bytes(model) + layout.size)
        attach_head(model, read_layout(layout))

    return find_head(model, open_model(folder), config, head, attach_found)


def find_head(
    model: nn.Module,
    source: Source,
    config: dict[str, Any],
    head: str | Path | None,
    take: Callable[[Layout], None],
) -> Found | None:
    """`take` the named head, else the first one found that fits. Only the former can fail."""
    if head is not None:
        layout = named_head(head)
        check_made_for(layout, config)
        if type(model) not in FAMILIES and group_of(model):
            raise MTPError(
                f"this {config['model_type']} model is split among ranks, and takes a head only "
                "when whole; leave out --head, or run it without mlx.launch"
            )
        if not can_take_head(model):
            raise MTPError(f"{why_unsupported(config)}; leave out --head")
        take(layout)
        return Found("named", layout)
    if type(model) not in FAMILIES:
        model.mtp.why_no_head = why_no_own_head(config)
        return None
    search = Search(source, config)
    for found in search:
        with search.noting():
            take(found.layout)
            return found
    model.mtp.why_no_head = search.why_none()
    return None


def why_unsupported(config: dict[str, Any]) -> str:
    return f"this {config['model_type']} model has a form that cannot take an MTP head"


def why_no_own_head(config: dict[str, Any]) -> str:
    return (
        f"published MTP heads for {config['model_type']} models are not supported; "
        "make one with 'mlx_mtp train', and name it with --head"
    )
