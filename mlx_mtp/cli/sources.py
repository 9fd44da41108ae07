"""Says which weights answer for each of the server's model names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..chat import Engine
from ..checkpoints import model_bytes
from ..errors import MTPError
from ..loading.target import load_target, load_tokenizer, model_folder
from ..presets import Preset
from ..server import ModelSource
from .options import DEFAULT_MODEL
from .session import Session


def model_sources(
    session: Session,
    presets: Sequence[Preset],
    listed: Mapping[str, Path],
    max_prefixes: int | None,
) -> list[ModelSource]:
    """Presets share one copy of their weights, unless their templates or drafters differ.

    `listed` are the models of `--models-dir`.
    """
    flags, groups = session.loading, defaultdict[tuple[str, str | None], list[Preset]](list)
    for preset in map(session.with_flags, presets):
        path = listed.get(preset.name) or flags["model"] or preset.model or DEFAULT_MODEL
        groups[str(path), preset.chat_template].append(preset)
    if len({path for path, _ in groups}) > 1:
        for key in ("head", "adapter_path", "draft_model"):
            if flags[key] not in (None, "auto", "none"):
                raise MTPError(
                    f"--{key.replace('_', '-')} belongs to one model, and there are several; "
                    "leave it out, or serve that model alone"
                )

    def source(path: str, group: list[Preset]) -> ModelSource:
        def load(memory_limit: int) -> tuple[Engine, list[Preset]]:
            # A preset's own model is left to `open`, whose refusal then names the preset.
            name = None if path == group[0].model else path
            engine, opened = session.open(name, group, memory_limit)
            engine.cache.max_prefixes = max_prefixes or engine.cache.max_prefixes
            return engine, opened

        trusted = flags["trust_remote_code"]

        def fetch() -> int:
            return model_bytes(model_folder(path, None, trusted))

        def check() -> None:
            folder = model_folder(path, None, trusted)
            if folder.is_dir():  # `model_folder` has checked a GGUF's tables
                config = load_target(folder, trust_remote_code=trusted)[1]
                load_tokenizer(folder, config, None, trusted)

        return ModelSource(path, group, fetch, load, check)

    return [
        source(path, part)
        for (path, _), group in groups.items()
        for part in ([group] if flags["draft_model"] else _by_drafter(group))
    ]


def _by_drafter(presets: list[Preset]) -> list[list[Preset]]:
    """A preset that names no drafter goes with the first that is named."""
    first = next((preset.draft_model for preset in presets if preset.draft_model), None)
    parts = defaultdict(list)
    for preset in presets:
        parts[preset.draft_model or first].append(preset)
    return [*parts.values()]
