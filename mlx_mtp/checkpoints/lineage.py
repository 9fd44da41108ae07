"""Names the repos that may hold a model's head."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import metadata_load

from ..files import read_small_text
from .config import Config, takes_assistant
from .names import is_repo_name

CARD = "README.md"
MAX_CARD_BYTES = 1_000_000
MAX_ANCESTORS = 4

_FORMAT = re.compile(
    r"(?:-mlx)?(?:-(\d+-?bit|bf16|fp16|fp8|mxfp\d|nvfp4)(?:-dwq)?)?(?:-mlx)?$", re.I
)
# The sentence that mlx-lm and mlx-vlm write into the card of a conversion.
_CONVERTED = re.compile(r"converted\s+to\s+MLX\s+format\s+from\s+\[`?([^]`\s]+)")


class Card(NamedTuple):
    """The Hub names in a model card. They are never taken for paths."""

    sources: list[str]  # what the model was made from; a merge has several
    copied: list[str]  # the source's own `base_model`, which a converter has carried over


def read_card(card: Path, repo: str | None = None) -> Card:
    """`repo` is the name of the card's own repo, if that is known."""
    try:
        text = read_small_text(card, MAX_CARD_BYTES)
        named = (metadata_load(card) or {}).get("base_model")
    except Exception:  # a card is optional, and YAML has errors of its own
        return Card([], [])
    stated = _repo_names(named if isinstance(named, list) else [named])
    sources = _repo_names(_CONVERTED.findall(text)[:1])
    if repo and not sources:  # `a/Name-4bit` is made from `b/Name`, even if it names `b/Name-Base`
        own = _FORMAT.sub("", repo.partition("/")[2], count=1).lower()
        tuned = (name[: -len("-base")] for name in stated if name.lower().endswith(f"/{own}-base"))
        sources = [name for name in tuned if name != repo]
    return Card(sources, [n for n in stated if n not in sources]) if sources else Card(stated, [])


def _repo_names(names: list[object]) -> list[str]:
    return [name for name in names if isinstance(name, str) and "/" in name and is_repo_name(name)]


def head_only_repos(repo: str, config: Config) -> list[str]:
    """By the same publisher: `a/Qwen-MLX-4bit` leads to `a/Qwen-MTP-4bit` and its siblings."""
    match = _FORMAT.search(repo)
    assert match  # if only the empty end
    stem, own = repo[: match.start()], f"-{match[1]}" if match[1] else ""
    kind = "assistant" if takes_assistant(config) else "MTP"
    names = (f"{stem}-{kind}{ending}" for ending in (own, "-8bit", "-bf16", "-4bit", ""))
    return list(filter(is_repo_name, dict.fromkeys(names)))


def ancestors(parents: list[str], parents_of: Callable[[str], list[str]]) -> Iterator[str]:
    """Nearest first. A repo's card is read only once that repo has proved not to be enough."""
    line = list(dict.fromkeys(parents))
    for count, repo in enumerate(line, 1):
        yield repo
        if count == MAX_ANCESTORS:
            return
        line += [parent for parent in dict.fromkeys(parents_of(repo)) if parent not in line]
