"""The options of one request: those that are declared, and objects that only Python can give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..cache import PrefixCache
from ..errors import MTPError, require_number
from ..models import Segment, Target
from ..options import GenerationOptions
from ..sampling import SAMPLER_KEYWORDS
from ..vision import PromptImages


@dataclass
class Options(GenerationOptions):
    draft_model: Any = None
    prompt_cache: list[Any] | None = None
    prompt_progress_callback: Callable[[int, int], None] | None = None
    prefix_cache: PrefixCache | None = None
    prefix_marks: Sequence[int] = ()
    prediction: Sequence[int] = ()  # only to draft from; given as text, it is encoded first
    keep_leading_space: bool = False
    images: PromptImages | None = None
    input_embeddings: mx.array | None = None  # [tokens, width], in place of the prompt's own
    # Gets each chunk's position and logits as the prompt is read.
    prompt_logits_callback: Callable[[int, mx.array], None] | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """From the keywords of `stream_generate`, where None means the default."""
        given = {name: value for name, value in keywords.items() if value is not None}
        depth = given.pop("num_draft_tokens", None)
        if depth is not None and given.setdefault("depth", depth) != depth:
            raise MTPError("depth and num_draft_tokens name the same thing; pass only one of them")
        if "sampler" in given and (both := given.keys() & SAMPLER_KEYWORDS):
            raise MTPError(f"both sampler and {min(both)} are given; pass only one of them")
        return cls(**given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.draft_model is None or hasattr(self.draft_model, "layers")):
            raise MTPError("draft_model is not a model; pass the first value that load returns")
        for position in self.prefix_marks:
            require_number("a position in prefix_marks", position, 0, whole=True)
        if self.images and self.prompt_cache is not None:
            raise MTPError(
                "a prompt_cache cannot note where its images lie, which later tokens depend on; "
                "leave it out, and pass prefix_cache=mlx_mtp.PrefixCache() instead"
            )
        if self.input_embeddings is not None and (self.images or self.prefix_cache is not None):
            raise MTPError("input_embeddings goes with no images or prefix_cache; leave them out")
        if self.prefix_cache is None:
            return
        if not isinstance(self.prefix_cache, PrefixCache):
            raise MTPError("prefix_cache is not a PrefixCache; make one with mlx_mtp.PrefixCache()")
        if self.prompt_cache is not None:
            raise MTPError("both prompt_cache and prefix_cache are given; pass only one of them")
        if self.max_kv_size is not None:
            raise MTPError(
                "max_kv_size drops tokens, so a reused prefix would change the text; "
                "leave it out, and save memory with kv_bits"
            )

    def overlay(self, segment: Segment, start: int) -> Segment:
        """A part of a pass that begins at this token, with any images or embeddings in it."""
        if (given := self.input_embeddings) is not None and start < len(given):
            return segment._replace(embeddings=given[None, start : start + len(segment.tokens)])
        return self.images.overlay(segment, start) if self.images else segment

    @property
    def keeps_caches(self) -> bool:
        """Whether the request's caches outlive it."""
        return bool(self.prompt_cache or (self.prefix_cache and self.prefix_cache.keeps_anything))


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
