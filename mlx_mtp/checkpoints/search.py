"""Looks for a model's head, in the nearest place first."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import MTPError, first_line
from ..files import atomic_path
from .config import Config, declares_head, section, takes_assistant
from .fetch import fetched, folder_for, writing_to
from .folder import Folder
from .gguf.model import GgufModel
from .heads import check_made_for
from .hub import downloaded
from .layouts import Layout, Source, first_in, in_file, looks
from .lineage import (
    CARD,
    MAX_ANCESTORS,
    MAX_CARD_BYTES,
    Card,
    ancestors,
    head_only_repos,
    read_card,
)
from .names import named_side_file
from .repo import NoSuchRepo, Repo, Unreachable

BUNDLED = Path(__file__).parent / "bundled"


class Found(NamedTuple):
    place: str
    layout: Layout
    rivals: tuple[str, ...] = ()  # the other sources of a merge, whose heads have as good a claim


class Search:
    """Yields heads until the caller has one that fits. Nothing is asked of the Hub before then."""

    def __init__(self, model: Source, config: Config) -> None:
        self.model, self.config = model, config
        self.repo = model.repo
        self._problems: list[MTPError] = []
        self._opened: dict[str, Repo | None] = {}
        self._online = True

    def __iter__(self) -> Iterator[Found]:
        for found in self._everywhere():
            with self.noting():
                check_made_for(found.layout, self.config)
                yield found

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A failure in this block is kept for `why_none`, and the search goes on."""
        try:
            yield
        except MTPError as error:
            self._problems.append(error)
            self._online &= not isinstance(error, Unreachable)
        except OSError as error:
            self._problems.append(MTPError(f"{first_line(error)}; check the file's permissions"))

    def why_none(self) -> str:
        """The cause, then the cure."""
        if takes_assistant(self.config):
            cause, cure = "the model's assistant is a separate download", "name its repo"
        elif isinstance(self.model, GgufModel) and declares_head(self.config):
            cause = "the GGUF has no nextn layers, and no mtp-*.gguf lies beside it"
            cure = "name such a file or the original checkpoint"
        elif declares_head(self.config):
            cause = "the checkpoint's MTP head was stripped, as mlx-lm's conversion does"
            cure = "name the original checkpoint or a head-only repo"
        else:
            cause, cure = "the checkpoint has no MTP head", "run 'mlx_mtp train', or name one"
        if not self._problems:
            return f"{cause}; {cure} with --head"
        first = self._problems[0]
        if isinstance(first, Unreachable):  # its repo may be only a guess, so it is not named
            return f"{cause}, and {first.cause}; go online once, or {cure} with --head"
        return str(first)

    def _everywhere(self) -> Iterator[Found]:
        yield from self._in(self.model)
        if bundled := _bundled(self.config):
            yield Found("bundled", bundled)
        if not (declares_head(self.config) or takes_assistant(self.config)):
            return
        tried = set()
        for name, rivals in self._repos(_cached_card):
            if layout := on_this_machine(name):
                tried.add(name)
                yield Found("cache", layout, rivals)
        for name, rivals in self._repos(self._card_on_hub):
            if name not in tried:
                yield from self._on_hub(name, rivals)
        # A source may be private or gone. Its own base is then the nearest relative.
        for name in self._own_card(_cached_card).copied[:MAX_ANCESTORS]:
            if layout := on_this_machine(name):
                yield Found("cache", layout)
            else:
                yield from self._on_hub(name, ())

    def _on_hub(self, name: str, rivals: tuple[str, ...]) -> Iterator[Found]:
        if repo := self._open(name):
            yield from (Found("hub", found.layout, rivals) for found in self._in(repo))

    def _in(self, checkpoint: Source) -> Iterator[Found]:
        with self.noting():
            for place, look in looks(checkpoint):
                with self.noting():
                    if layout := look():
                        yield Found(place, layout)

    def _repos(self, card_of: Callable[[str], Card]) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each repo that may hold the head, with its rivals."""
        if self.repo:
            if named_side_file(self.config):  # a download takes only those with the usual names
                yield self.repo, ()
            yield from ((name, ()) for name in head_only_repos(self.repo, self.config))
        sources = self._own_card(card_of).sources[:MAX_ANCESTORS]
        for name in ancestors(sources, lambda repo: card_of(repo).sources):
            if takes_assistant(self.config):
                yield from ((own, ()) for own in head_only_repos(name, self.config))
            else:
                yield name, tuple(other for other in sources if name in sources and other != name)

    def _own_card(self, card_of: Callable[[str], Card]) -> Card:
        if isinstance(self.model, Folder):
            card = read_card(self.model.path / CARD, self.repo or f"/{self.model.path.name}")
            if card.sources:
                return card
        return card_of(self.repo) if self.repo else Card([], [])  # a download leaves the card out

    def _open(self, name: str) -> Repo | None:
        if self._online and name not in self._opened:
            self._opened[name] = None
            with self.noting(), suppress(NoSuchRepo):
                self._opened[name] = Repo(name)
        return self._opened[name] if self._online else None

    def _card_on_hub(self, name: str) -> Card:
        """The card is kept, so that the way to a cached head can be found without the network."""
        card = folder_for(name) / CARD
        if (repo := self._open(name)) and repo.has(CARD):
            with self.noting(), writing_to(card.parent), atomic_path(card) as partial:
                partial.write_bytes(repo.read(CARD, MAX_CARD_BYTES))
        return _cached_card(name)


def _cached_card(repo: str) -> Card:
    return read_card(folder_for(repo) / CARD, repo)


def head_of_repo(repo: str) -> Layout | None:
    return on_this_machine(repo) or first_in(Repo(repo))


def on_this_machine(repo: str) -> Layout | None:
    """The head of `repo` in our cache, or in a download of that repo."""
    if layout := fetched(repo):
        return layout
    with suppress(MTPError):  # a download that was cut short
        if folder := downloaded(repo):
            return first_in(Folder(folder))
    return None


def _bundled(config: Config) -> Layout | None:
    """Matched by config, not by name, so that local copies and conversions get it too."""
    config, folder = section(config, "rope_parameters") | config, Folder(BUNDLED)
    for file in sorted(BUNDLED.glob("*.safetensors")):
        wanted = json.loads(folder.header(file.name).metadata["base_config"])
        if all(config.get(key) == value for key, value in wanted.items()):
            return in_file(folder, file.name, {})
    return None
