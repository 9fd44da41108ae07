"""The downloads under way, for a server to show to clients that cannot see its terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import tqdm

from .repo import Repo


@dataclass(eq=False)
class Download:
    repo: str
    file: str
    total_bytes: int
    done_bytes: int = 0


downloads: list[Download] = []


def download_file(repo: Repo, file: str) -> str:
    """Its path in the Hub's cache."""
    with listed(Download(repo.name, file, repo.size(file))) as bar_class:
        return hf_hub_download(repo.name, file, revision=repo.revision, tqdm_class=bar_class)


@contextmanager
def listed(download: Download) -> Iterator[type[tqdm]]:
    """Yields a class of progress bar that updates `download`, even when it is not drawn."""

    class Bar(tqdm):
        added = 0  # tqdm's own count stands still in a bar that is not drawn

        def update(self, n: Any = 1) -> None:
            self.added += n
            done = (self.n if self.disable else self.initial) + self.added
            download.done_bytes = max(download.done_bytes, done)  # Xet has two bars for a file
            super().update(n)

    downloads.append(download)
    try:
        yield Bar
    finally:
        downloads.remove(download)
