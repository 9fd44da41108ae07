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
from .heads import check_made_for
from .hub import downloaded, repo_of
from .layouts import Checkpoint, Layout, in_file, looks
from .lineage import CARD, MAX_CARD_BYTES, ancestors, base_models, head_only_repos
from .names import named_side_file
from .repo import NoSuchRepo, Repo, Unreachable

BUNDLED = Path(__file__).parent / "bundled"


class Found(NamedTuple):
    place: str
    layout: Layout


class Search:
    """Yields heads until the caller has one that fits. Nothing is asked of the Hub before then."""

    def __init__(self, model: Checkpoint, config: Config) -> None:
        self.model, self.config = model, config
        self.repo = model.name if isinstance(model, Repo) else repo_of(model.path)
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
        for name in self._repos(lambda repo: base_models(folder_for(repo) / CARD)):
            if layout := on_this_machine(name):
                tried.add(name)
                yield Found("cache", layout)
        for name in self._repos(self._parents_on_hub):
            if name not in tried and (repo := self._open(name)):
                yield from (Found("hub", found.layout) for found in self._in(repo))

    def _in(self, checkpoint: Checkpoint) -> Iterator[Found]:
        with self.noting():
            for place, look in looks(checkpoint):
                with self.noting():
                    if layout := look():
                        yield Found(place, layout)

    def _repos(self, parents_of: Callable[[str], list[str]]) -> Iterator[str]:
        if self.repo:
            if named_side_file(self.config):  # a download takes only those with the usual names
                yield self.repo
            yield from head_only_repos(self.repo, self.config)
        parents = base_models(self.model.path / CARD) if isinstance(self.model, Folder) else []
        if self.repo and not parents:  # mlx-lm does not download the card
            parents = parents_of(self.repo)
        for name in ancestors(parents, parents_of):
            if takes_assistant(self.config):
                yield from head_only_repos(name, self.config)
            else:
                yield name

    def _open(self, name: str) -> Repo | None:
        if self._online and name not in self._opened:
            self._opened[name] = None
            with self.noting(), suppress(NoSuchRepo):
                self._opened[name] = Repo(name)
        return self._opened[name] if self._online else None

    def _parents_on_hub(self, name: str) -> list[str]:
        """The card is kept, so that the way to a cached head can be found without the network."""
        card = folder_for(name) / CARD
        if (repo := self._open(name)) and repo.has(CARD):
            with self.noting(), writing_to(card.parent), atomic_path(card) as partial:
                partial.write_bytes(repo.read(CARD, MAX_CARD_BYTES))
        return base_models(card)


def on_this_machine(repo: str) -> Layout | None:
    """The head of `repo` in our cache, or in a download of that repo."""
    if layout := fetched(repo):
        return layout
    with suppress(MTPError):  # a download that was cut short
        if folder := downloaded(repo):
            return first_in(Folder(folder))
    return None


def first_in(checkpoint: Checkpoint) -> Layout | None:
    return next(filter(None, (look() for _, look in looks(checkpoint))), None)


def _bundled(config: Config) -> Layout | None:
    """Matched by config, not by name, so that local copies and conversions get it too."""
    config, folder = section(config, "rope_parameters") | config, Folder(BUNDLED)
    for file in sorted(BUNDLED.glob("*.safetensors")):
        wanted = json.loads(folder.header(file.name).metadata["base_config"])
        if all(config.get(key) == value for key, value in wanted.items()):
            return in_file(folder, file.name, {})
    return None
