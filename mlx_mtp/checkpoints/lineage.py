"""Names the repos that may hold a model's head."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import metadata_load

from .config import Config, takes_assistant
from .hub import is_repo_name

CARD = "README.md"
MAX_CARD_BYTES = 1_000_000
MAX_ANCESTORS = 4

_FORMAT = re.compile(
    r"(?:-mlx)?(?:-(\d+-?bit|bf16|fp16|fp8|mxfp\d|nvfp4)(?:-dwq)?)?(?:-mlx)?$", re.I
)


def base_models(card: Path) -> list[str]:
    """The Hub names in a card's `base_model`. They are never taken for paths."""
    try:
        small = card.stat().st_size <= MAX_CARD_BYTES
        named = ((small and metadata_load(card)) or {}).get("base_model")
    except Exception:  # a card is optional, and YAML has errors of its own
        return []
    names = named if isinstance(named, list) else [named]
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
