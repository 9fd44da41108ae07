"""Finds the GGUF that a user names, here or on the Hub, and the head files that go with it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import huggingface_hub as hub

from ...errors import MTPError
from ..downloads import download_file
from ..folder import Folder
from ..hub import hub_cache, unstorable
from ..names import expanded, folder_of, is_repo_name, repo_of
from ..repo import Repo, Unreachable, explained
from .architectures import takes_head
from .file import (
    OPENING_BYTES,
    PART,
    Gguf,
    Table,
    is_gguf,
    joined,
    opening,
    part_names,
    read_gguf,
    read_table,
    role_by_opening,
)

log = logging.getLogger("mlx_mtp")

DEFAULT_QUANT = "Q4_K_M"  # as in llama.cpp
# The amounts of a remote file to read, until its tables have ended.
TABLE_BYTES = (1 << 20, 16 << 20, 128 << 20)
SIDE_FILES = 12  # a repo's heads are looked for among so many of its smallest files

# Heeded only where the content does not decide.
_SIDE_NAME = re.compile(r"(^|/)(mtp-)|mmproj|dflash|dspark|eagle3", re.I)
_QUANT_ONWARDS = re.compile(r"([-._](ud-|i1-)?([it]?q\d|b?f16|f32|mxfp4).*)?\.gguf$")


class Shelf:
    """The GGUFs in one place. A file's content, not its name, says what it is for."""

    def __init__(self, place: object, paths: Iterable[tuple[str, Path]] | Repo) -> None:
        self.place, self.repo = place, paths if isinstance(paths, Repo) else None
        self.paths = {} if isinstance(paths, Repo) else dict(paths)
        self.files = self.repo.files if self.repo else self.paths
        visible = [file for file in self.files if not PurePosixPath(file).name.startswith(".")]
        found = [file for file in visible if file.lower().endswith(".gguf")]
        if not found and not self.repo:  # Ollama's have no suffix; x.gguf.part is still arriving
            found = [file for file in visible if ".gguf" not in file and is_gguf(self.paths[file])]
        self.names = sorted({part_names(file)[0] for file in found})
        self._tables: dict[str, Gguf] = {}

    @classmethod
    def of(cls, folder: Path, pattern: str = "*") -> "Shelf":
        files = filter(Path.is_file, folder.glob(pattern))
        return cls(folder, ((file.relative_to(folder).as_posix(), file) for file in files))

    def path(self, name: str) -> Path | None:
        """None while a part of it is only on the Hub."""
        if not self.repo:
            return next(self.paths[part] for part in part_names(name) if part in self.paths)
        repo, commit = self.repo.name, self.repo.commit
        paths = [hub.try_to_load_from_cache(repo, f, revision=commit) for f in part_names(name)]
        return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None

    def read(self, name: str) -> Gguf:
        """The tensors of one on the Hub cannot be read."""
        if path := self.path(name):
            return read_gguf(path)
        assert self.repo
        if name not in self._tables:
            parts = part_names(name)
            if missing := next((part for part in parts if not self.repo.has(part)), None):
                raise MTPError(f"{self.repo} lacks {missing}; choose another quantisation")
            tables = [_remote_table(self.repo, part) for part in parts]
            paths = [Path(self.repo.name, part) for part in parts]
            self._tables[name] = joined(paths, tables, f"{self.repo}:{name}")
        return self._tables[name]

    def role(self, name: str) -> str:
        try:
            return role_by_opening(self._opening(name)) or self.read(name).role
        except (MTPError, OSError):  # whoever then opens it is told what is wrong with it
            side = _SIDE_NAME.search(name)
            return "model" if not side else "head" if side[2] else "other"

    def models(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.role(name) == "model"]

    def choose(self, wanted: str) -> str:
        """The file or the quantisation that is wanted. Models come before other files."""
        if wanted in self.files:
            return part_names(wanted)[0]
        quant = re.compile(rf"(^|[-./]){re.escape(wanted or DEFAULT_QUANT)}($|[-.])", re.I)
        named, others = list(filter(quant.search, self.names)), [] if wanted else self.names
        fitting = self.models(named) or self.models(others) or named or others
        fitting = [name for name in fitting if not _SIDE_NAME.search(name)] or fitting
        if len(fitting) != 1:
            choice = ", ".join(fitting or self.names) or "another place's files"
            raise MTPError(
                f"{self.place} has no single {wanted or DEFAULT_QUANT} GGUF; "
                f"give a file's path, or REPO:FILE, with one of {choice}"
            )
        return fitting[0]

    def heads_for(self, model: str) -> Iterator[str]:
        """Among several models, a head must bear its model's name, since shapes may agree."""
        file, own = self.read(model), model_name(model)
        if not takes_head(file):
            return
        names = [name for name in self.names if name != part_names(model)[0]]
        if repo := self.repo:
            names.sort(key=lambda name: sum(repo.files.get(f) or 0 for f in part_names(name)))
            names = [] if file.has_head else names[:SIDE_FILES]
        # Of a head's types, the model's own is best, and then the smallest that loses nothing.
        quant = _plain(model).removeprefix(own)
        names.sort(key=lambda name: (not _plain(name).endswith(quant), "q8_0" not in name.lower()))
        yield from (n for n in names if model_name(n) == own and self.role(n) == "head")
        others = [name for name in names if model_name(name) != own]
        if not any(self.role(name) == "model" for name in others):
            yield from (name for name in others if self.role(name) == "head")

    def _opening(self, name: str) -> bytes:
        if path := self.path(name):
            return opening(path)
        assert self.repo
        end = min(self.repo.size(name) or OPENING_BYTES, OPENING_BYTES)
        return b"".join(self.repo.span(name, 0, end, spare=0))


def names_gguf(name: str | Path) -> bool:
    """Whether `name` is a GGUF, a folder of them, REPO:QUANT, or a repo whose name ends in GGUF."""
    path = expanded(name)
    if path.is_dir():
        return not Folder(path).shards() and bool(Shelf.of(path).names)
    repo, colon, _ = str(name).partition(":")
    on_hub = is_repo_name(repo) and (bool(colon) or repo.lower().endswith("-gguf"))
    return is_gguf(path) or (on_hub and not path.exists())


def find_gguf(
    name: str | Path, revision: str | None = None, vet: Callable[[Gguf], object] | None = None
) -> Path:
    """The first part of the GGUF, downloaded if need be. `vet` may refuse it before a download."""
    shelf, file = _find(name, revision)
    if repo := shelf.repo:

        def download(file: str) -> None:
            for part in part_names(file):
                download_file(repo, part)

        try:
            if not shelf.path(file):
                if vet:
                    vet(shelf.read(file))
                log.info("Fetching %s of %s...", file, repo)
            download(file)
            if not heads_beside(shelf.read(file).path) and (
                head := next(shelf.heads_for(file), "")
            ):
                download(head)
        except Exception as error:  # the Hub's HTTP client raises kinds of its own
            raise unstorable(repo.name, error) or explained(repo.name, revision, error) from None
    return shelf.read(file).path


def preview_gguf(name: str | Path) -> tuple[Gguf, Gguf | None]:
    """The GGUF's tables, without a download. For one on the Hub, those of its head file too."""
    shelf, file = _find(name, None)
    head = None if shelf.path(file) else next(shelf.heads_for(file), None)
    return shelf.read(file), shelf.read(head) if head else None


def heads_beside(path: Path) -> list[Path]:
    """The files that may hold this model's head, the likeliest first."""
    root = folder_of(path)
    shelf = Shelf.of(root, "**/*" if repo_of(root) else "*")
    return [root / head for head in shelf.heads_for(path.relative_to(root).as_posix())]


def model_name(file: str) -> str:
    """The model's name, without its quantisation or the words that mark a head."""
    name = re.sub(r"^mtp[-_.]|[-_.](mtp|nextn|assistant|head|draft)(?![a-z0-9])", "", _plain(file))
    return _QUANT_ONWARDS.sub("", name)


def _plain(file: str) -> str:
    return PART.sub(".gguf", PurePosixPath(file).name).lower()


def _find(name: str | Path, revision: str | None) -> tuple[Shelf, str]:
    path = expanded(name).absolute()
    if path.is_file():
        return Shelf(name, [(path.name, path)]), path.name
    repo, _, wanted = str(name).partition(":")
    if path.is_dir():
        shelf, wanted = Shelf.of(path), ""
    elif repo.lower().endswith(".gguf") or not is_repo_name(repo):
        raise MTPError(
            f"{name} is neither a file nor a Hub name; check the path, or write REPO:QUANT"
        )
    else:
        try:
            shelf = Shelf(repo, Repo(repo, revision))
        except Unreachable:
            # A later download beats an earlier one.
            folders = sorted(hub_cache(repo).glob("snapshots/*"), key=lambda f: f.stat().st_mtime)
            files = (item for f in folders for item in Shelf.of(f, "**/*").paths.items())
            if revision or not (shelf := Shelf(f"the downloaded part of {repo}", files)).names:
                raise
    return shelf, shelf.choose(wanted)


def _remote_table(repo: Repo, file: str) -> Table:
    """The reader wants a whole file, so it gets the first bytes and a hole for the rest."""
    url = hub.hf_hub_url(repo.name, file, revision=repo.revision)
    size, have = repo.size(file) or hub.get_hf_file_metadata(url).size or 0, 0
    with TemporaryDirectory() as folder, (path := Path(folder, "table")).open("wb") as sparse:
        sparse.truncate(size)
        for end in sorted({min(size, limit) for limit in TABLE_BYTES}):
            sparse.writelines(repo.span(file, have, end, spare=have))
            sparse.flush()
            have = end
            with suppress(MTPError):
                if (table := read_table(path)).size <= end + 64:  # the tensors' alignment
                    return table
    raise MTPError(f"{file} of {repo} is not a GGUF that can be read; choose another")
