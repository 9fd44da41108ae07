"""The options of one request, other than sampling's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..cache import PrefixCache
from ..drafters import DRAFTERS
from ..errors import MTPError, require_number
from ..estimates import MAX_DEPTH
from ..models import Target
from ..vision import PromptImages


@dataclass
class Options:
    max_tokens: int = 256
    depth: int | str = "auto"
    drafter: Any = "auto"  # a name, a function or a `Drafter`
    tree: bool | None = None  # None leaves it to the controller, or is a chain at a fixed depth
    draft_model: Any = None
    stop: str | Sequence[str] | None = None
    prompt_cache: list[Any] | None = None
    prefill_step_size: int = 2048
    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 5000
    prompt_progress_callback: Callable[[int, int], None] | None = None
    prefix_cache: PrefixCache | None = None
    prefix_marks: Sequence[int] = ()
    keep_leading_space: bool = False
    images: PromptImages | None = None

    def __post_init__(self) -> None:
        require_number("max_tokens", self.max_tokens, -1, whole=True)
        if self.max_tokens == 0:
            raise MTPError("max_tokens is 0; use 1 or more, or -1 for no limit")
        if self.depth != "auto" and self.depth not in range(MAX_DEPTH + 1):
            raise MTPError(f"depth is {self.depth!r}; use 'auto' or a number from 0 to {MAX_DEPTH}")
        own = callable(getattr(self.drafter, "propose", self.drafter))
        if isinstance(self.drafter, type) or not (own or self.drafter in DRAFTERS):
            raise MTPError(
                f"drafter is {self.drafter!r}; use one of {', '.join(DRAFTERS)}, "
                "or pass a function or an instance of Drafter"
            )
        if self.tree not in (None, True, False):
            raise MTPError(f"tree is {self.tree!r}; use True or False, or leave it out")
        if not (self.draft_model is None or hasattr(self.draft_model, "layers")):
            raise MTPError("draft_model is not a model; pass the first value that load returns")
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise MTPError("a stop string is empty or not text; give each at least one character")
        require_number("prefill_step_size", self.prefill_step_size, 1, whole=True)
        require_number("quantized_kv_start", self.quantized_kv_start, 0, whole=True)
        if self.kv_bits not in (None, 2, 3, 4, 5, 6, 8):
            raise MTPError(f"kv_bits is {self.kv_bits!r}; use 2, 3, 4, 5, 6 or 8")
        if self.kv_group_size not in (32, 64, 128):
            raise MTPError(f"kv_group_size is {self.kv_group_size!r}; use 32, 64 or 128")
        if self.max_kv_size is not None:
            require_number("max_kv_size", self.max_kv_size, 8, whole=True)
        for position in self.prefix_marks:
            require_number("a position in prefix_marks", position, 0, whole=True)
        if self.images and self.prompt_cache is not None:
            raise MTPError(
                "a prompt_cache cannot note where its images lie, which later tokens depend on; "
                "leave it out, and pass prefix_cache=mlx_mtp.PrefixCache() instead"
            )
        if self.prefix_cache is not None:
            self._check_prefix_cache()

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple["Options", dict[str, Any]]:
        """The options among `keywords`, where None means the default, and sampling's keywords."""
        names = {field.name for field in fields(cls)}
        own = {k: value for k, value in keywords.items() if k in names and value is not None}
        return cls(**own), {k: value for k, value in keywords.items() if k not in names}

    def _check_prefix_cache(self) -> None:
        if not isinstance(self.prefix_cache, PrefixCache):
            raise MTPError("prefix_cache is not a PrefixCache; make one with mlx_mtp.PrefixCache()")
        if self.prompt_cache is not None:
            raise MTPError("both prompt_cache and prefix_cache are given; pass only one of them")
        if self.max_kv_size is not None:
            raise MTPError(
                "max_kv_size drops tokens, so a reused prefix would change the text; "
                "leave it out, and save memory with kv_bits"
            )

    @property
    def keeps_caches(self) -> bool:
        """Whether the request's caches outlive it."""
        return bool(self.prompt_cache or (self.prefix_cache and self.prefix_cache.keeps_anything))

    @property
    def stops(self) -> tuple[str, ...]:
        if isinstance(self.stop, Collection) and not isinstance(self.stop, str):
            return tuple(self.stop)
        return () if self.stop is None else (self.stop,)


def effective_keywords(target: Target, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without `max_kv_size` where mlx-lm accepts it and ignores it."""
    keywords = dict(keywords)
    causes = {
        "on a model that makes its own cache, as this one does": hasattr(
            target.model, "make_cache"
        ),
        "on a prompt cache that exists already": keywords.get("prompt_cache") is not None,
        "with a draft model": bool(keywords.get("draft_model") or target.attachment.draft_model),
    }
    cause = next((cause for cause, holds in causes.items() if holds), None)
    if cause and keywords.pop("max_kv_size", None) is not None:
        target.warn_once(f"warning: max_kv_size has no effect {cause}")
    return keywords
