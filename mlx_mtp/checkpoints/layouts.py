"""Tells where a checkpoint keeps its head, from its config, its index and its files' headers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ..errors import MTPError
from .config import Config, is_assistant, is_head_only, section, target_sizes, text_config
from .folder import Checkpoint, Folder, weight_map
from .gguf.file import Gguf, read_gguf
from .gguf.find import heads_beside
from .gguf.model import GgufModel
from .head_file import Facts, read_facts
from .header import Entry, Header
from .mtplx import bundled_part, check_contract
from .names import head_names, side_files

Source = Checkpoint | GgufModel

# The target model's names that a conversion changes: Qwen3.5's, and Qwen3-Next's.
UNCONVERTED = ("model.language_model.", "model.layers.0.mlp.experts.0.")


@dataclass(frozen=True)
class Layout:
    """A head that has been found, but not read."""

    checkpoint: Source
    source: str
    headers: dict[str, Header]  # of the safetensors files that hold it
    names: dict[str, str]  # from each tensor's name in its file to its name in the head
    facts: Facts

    def entries(self) -> list[tuple[str, str, Entry]]:
        """Each tensor's file, name in the head and place, in the order in which they are stored."""
        found = {
            name: (file, self.names[name], entry)
            for file, header in self.headers.items()
            for name, entry in header.entries.items()
            if name in self.names
        }
        return sorted(found.values(), key=lambda item: (item[0], item[2].start))

    @property
    def size(self) -> int:
        if isinstance(self.checkpoint, GgufModel):
            return self.checkpoint.loaded_bytes(head=True)
        return sum(entry.size for _, _, entry in self.entries())


Look = Callable[[], Layout | None]


def looks(checkpoint: Source) -> Iterator[tuple[str, Look]]:
    """Each place to look, in order. They are calls, so that one bad file spoils only its own."""
    if isinstance(checkpoint, GgufModel):
        yield "checkpoint", lambda: _in_gguf(checkpoint.file)
        if checkpoint.remote_head:
            yield "hub", partial(_in_gguf, checkpoint.remote_head)
        for path in [] if checkpoint.file.remote else heads_beside(checkpoint.path):
            yield "side file", partial(lambda path: _in_gguf(read_gguf(path)), path)
        return
    config = checkpoint.json("config.json")
    yield "checkpoint", partial(_in_shards, checkpoint, config)
    for file in filter(checkpoint.has, side_files(config)):
        yield "side file", partial(_in_side_file, checkpoint, file, config)
    for bundle in (checkpoint, checkpoint.parent):
        yield "side file", partial(_in_bundle, bundle)


def first_in(checkpoint: Source) -> Layout | None:
    return next(filter(None, (look() for _, look in looks(checkpoint))), None)


def _in_gguf(file: Gguf) -> Layout | None:
    """llama.cpp's converter writes whole gains."""
    if not file.has_head:
        return None
    config = (model := GgufModel(file)).config
    facts = Facts(True, config if is_assistant(config) else None, target_sizes(config))
    return Layout(model, str(model), {}, {}, facts)


def in_file(checkpoint: Checkpoint, file: str, config: Config) -> Layout | None:
    return _in_files(checkpoint, [file], config, f"{checkpoint}/{file}", bare=True)


def _in_side_file(checkpoint: Checkpoint, file: str, config: Config) -> Layout | None:
    """A head-only repo that was copied into the checkpoint has a config of its own."""
    own = checkpoint.json(f"{file.rpartition('/')[0]}/config.json") if "/" in file else {}
    return in_file(checkpoint, file, own if is_head_only(own) else config)


def _in_bundle(bundle: Checkpoint) -> Layout | None:
    assistant = bundled_part(bundle, "assistant")
    return _in_shards(assistant, assistant.json("config.json")) if assistant else None


def _in_shards(checkpoint: Checkpoint, config: Config) -> Layout | None:
    shards = [file for file in checkpoint.shards() if file not in side_files(config)]
    listed = weight_map(checkpoint)
    files = {listed[name] for name, used in head_names(listed, config).items() if used}
    if missing := sorted(file for file in files if not checkpoint.has(file)):
        raise MTPError(f"{checkpoint} lacks {missing[0]}, which holds its head; download it again")
    if not listed:
        files = set(shards)
    elif not files:
        # A remote header costs two requests, so there the index is believed.
        if isinstance(checkpoint, Folder):
            files = set(filter(checkpoint.has, listed.values())) - set(side_files(config))
        # A file that the index omits may add a head. If it repeats the model, it is another run's.
        omitted = set(shards) - set(listed.values())
        files |= {
            file for file in omitted if listed.keys().isdisjoint(checkpoint.header(file).entries)
        }
    return _in_files(checkpoint, sorted(files), config, str(checkpoint), indexed=list(listed))


def _in_files(
    checkpoint: Checkpoint,
    files: Sequence[str],
    config: Config,
    source: str,
    bare: bool = False,
    indexed: Sequence[str] = (),
) -> Layout | None:
    headers = {file: checkpoint.header(file) for file in files}
    entries = {name: e for header in headers.values() for name, e in header.entries.items()}
    names = {name: used for name, used in head_names(entries, config, bare).items() if used}
    if not names:
        return None
    headers = {file: h for file, h in headers.items() if not names.keys().isdisjoint(h.entries)}
    facts = read_facts(next(iter(headers.values())).metadata, source)
    if facts is None:
        check_contract(config, checkpoint.json("mtplx_runtime.json"), str(checkpoint))
        embedded = section(text_config(config), "mtp_assistant_config") or None
        has_config = is_assistant(config) or "dspark_target_layer_ids" in text_config(config)
        facts = Facts(
            _shifted(config, entries, indexed),
            config if has_config else embedded,
            target_sizes(config),
        )
    return Layout(checkpoint, source, headers, names, facts)


def _shifted(config: Config, entries: dict[str, Entry], indexed: Sequence[str]) -> bool | None:
    if is_head_only(config):
        return True
    # A head among an unconverted model's own tensors is as unconverted as they are.
    widths = [e.shape[-1:] for name, e in entries.items() if name.endswith("conv1d.weight")]
    renamed = not any(name.startswith(UNCONVERTED) for name in (*indexed, *entries))
    converted = widths[0] == (1,) if widths else renamed
    return None if converted else False
