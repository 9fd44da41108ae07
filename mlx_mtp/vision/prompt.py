"""A prompt's images: where their tokens lie, and what they change in a pass and in the cache."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from threading import Event

import mlx.core as mx
import numpy as np

from ..background import in_background
from ..errors import MTPError, first_line
from ..kernels import Placement
from ..models import Segment, Target
from .families import sees_images, tower_of
from .files import ImageSource, read_images, read_newest
from .slices import stop_signal
from .tower import Span, Tower


class PromptImages:
    """One request's images. Each is encoded by another thread, so that the batch goes on.

    That begins when the prefill reaches it, so never if the prefix cache has it.
    """

    def __init__(self, target: Target, tower: Tower, spans: Sequence[Span]) -> None:
        self._target, self.tower, self.spans = target, tower, spans
        self._encoded: dict[int, Future[mx.array]] = {}  # by its start, until it has been read
        self._stop = Event()

    def copy(self) -> "PromptImages":
        """For another request with the same prompt."""
        return PromptImages(self._target, self.tower, self.spans)

    def moved(self, index: int) -> int:
        """Where an index of the prompt lies now that each image has all its tokens."""
        tower = self.tower
        for span in self.spans:
            if span.start - len(tower.opening) < index:
                index += span.end - span.start - 1 + len(tower.opening) + len(tower.closing)
        return index

    def load(self) -> None:
        """Call before the request joins a batch that it could fail or hold up."""
        _ = self.tower.digest

    def activation_bytes(self, start: int) -> int:
        """Of the tower, for the largest image that ends after this token."""
        sizes = [span.end - span.start for span in self.spans if start < span.end]
        return self.tower.activation_bytes(max(sizes)) if sizes else 0

    def cache_keys(self, tokens: Sequence[int]) -> list[int]:
        """`tokens` for the prefix cache. An image's spell its digest, in numbers that no id is."""
        keys = np.array(tokens, np.int32)
        for span in self.spans:
            digest = hashlib.sha256(self.tower.digest + span.image.digest).digest()
            own = keys[span.start : span.end]
            own[:] = np.resize(np.frombuffer(digest, "<i4") | np.int32(-(2**31)), len(own))
        return keys.tolist()

    def chunk_end(self, start: int, end: int) -> int:
        """Where a chunk of the prefill ends: at its `start`, while one of its images is encoded."""
        spans = self.spans if self.tower.bidirectional else ()
        end = next((span.end for span in spans if span.start < end < span.end), end)
        for span in self._inside(start, end):  # one at a time, or their activations would pile up
            if not (encoding := self._encoding(span)).done():
                return start
            encoding.result()  # an error that comes before the pass fails no neighbour
        return end

    def close(self) -> None:
        """Stop encoding. It starts again if the request does."""
        self._stop.set()
        self._encoded, self._stop = {}, Event()

    def _encoding(self, span: Span) -> Future[mx.array]:
        def encode(stop: Event = self._stop) -> mx.array:
            stop_signal.set(stop)
            features = self.tower.encode(span.image, self._target).astype(self._target.dtype)
            mx.eval(features)
            return features

        if span.start not in self._encoded:
            self._encoded[span.start] = in_background(encode, computes=True)
        return self._encoded[span.start]

    def overlay(self, segment: Segment, start: int) -> Segment:
        """A part of a pass that begins at this token, with what the images change in it."""
        end = start + len(segment.tokens)
        placement = self.tower.placement(self.spans, start, end)
        if not (inside := self._inside(start, end)):
            return segment._replace(placement=placement)
        tokens = self.tower.looked_up(segment.tokens)
        embeddings = self._target.embed(tokens)
        for span in inside:
            features = self._encoding(span).result()
            if end >= span.end:
                del self._encoded[span.start]
            low, high = max(start, span.start), min(end, span.end)
            part = features[low - span.start : high - span.start]
            embeddings[0, low - start : high - start] = part
        placement = placement or Placement()
        return segment._replace(tokens=tokens, embeddings=embeddings, placement=placement)

    def _inside(self, start: int, end: int) -> list[Span]:
        return [span for span in self.spans if span.start < end and start < span.end]


def usable_images(target: Target, sources: Sequence[bytes]) -> list[bool]:
    """Which of a conversation's images `place_images` would take together."""
    usable = [False] * len(sources)
    if sees_images(target):
        tower = tower_of(target)
        for index, image in read_newest(sources):
            with suppress(ValueError):
                usable[index] = bool(tower.grid(image))
    return usable


def place_images(
    target: Target, prompt: Sequence[int], sources: Sequence[ImageSource]
) -> tuple[list[int], PromptImages]:
    """`prompt` has an image token for each image. Returns it with all the tokens of each."""
    if not isinstance(sources, list | tuple):
        raise MTPError("images is not a list; pass a list of paths, bytes or PIL images")
    tower = tower_of(target)
    if (count := prompt.count(tower.token)) != len(sources):
        raise MTPError(
            f"the prompt has places for {count} images, and {len(sources)} are given; use a chat "
            "template that shows images, with a part {'type': 'image'} in the messages for each"
        )
    images, ids, spans = iter(read_images(sources)), list[int](), []
    for token in prompt:
        if token != tower.token:
            ids.append(token)
            continue
        image = next(images)
        try:
            rows, columns = tower.grid(image)
        except ValueError as error:
            raise MTPError(
                f"this model cannot take {image.name} ({first_line(error)}); crop it"
            ) from None
        spans.append(Span(image, len(ids) + len(tower.opening), rows, columns))
        ids += [*tower.opening, *[token] * (rows * columns), *tower.closing]
    return ids, PromptImages(target, tower, spans)
