"""What the configs of drafters share, if they have a checkpoint of their own and read the model's
layers. A key that is misread changes no text and raises no error. It only lowers the acceptance.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import MTPError, first_line
from .config import Config, is_head_only, section


def is_drafter(config: Config) -> bool:
    """Whether it is such a drafter, of a known kind or not."""
    marks = ("dflash_config", "speculators_model_type", "target_layer_ids")
    named = any(word in architecture(config) for word in ("DFlash", "DSpark", "Eagle"))
    eagle = "draft_vocab_size" in config and config.get("num_hidden_layers") == 1
    return not is_head_only(config) and (named or eagle or any(key in config for key in marks))


def architecture(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


class Keys(dict[str, Any]):
    """A config's keys, with those of some of its sections. A null counts as left out."""

    def __init__(self, source: str, config: Config, *sections: str) -> None:
        for part in (config, *(section(config, name) for name in sections)):
            self.update({key: value for key, value in part.items() if value is not None})
        self._source = source

    @contextmanager
    def reading(self) -> Iterator[None]:
        """In this block, a key that is missing or wrong is reported as the file's fault."""
        try:
            yield
        except MTPError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise MTPError(
                f"the config.json of {self._source} does not describe a drafter ({cause}); "
                "fix or fetch it again"
            ) from None

    def unsupported(self, variant: str) -> MTPError:
        return MTPError(
            f"{self._source} is a kind of drafter that is not supported ({variant}); "
            "name a DFlash, DFlash 2, DSpark or EAGLE-3 drafter"
        )

    def require(self, allowed: Mapping[str, tuple[Any, ...]]) -> None:
        """Each of these keys must be left out, or have one of its values."""
        for key, values in allowed.items():
            if key in self and self[key] not in values:
                raise self.unsupported(f"{key} is {self[key]!r}")

    def count(self, key: str, default: int | None = None, low: int = 1, high: int = 2**24) -> int:
        value = self[key] if default is None else self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"{key} is {value!r}")
        return value

    def taps(self, key: str, entering: bool) -> tuple[int, ...]:
        """The layers whose outputs it reads. Some publishers number the states `entering` them."""
        ids = self[key]
        if not ids or not all(type(own) is int and own - entering >= -1 for own in ids):
            raise ValueError(f"its tapped layers are {ids!r}")
        return tuple(own - entering for own in ids)

    def rope(self, head_size: int, partial: bool = False) -> dict[str, Any]:
        """The arguments of mlx-lm's `initialize_rope`."""
        scaling = section(self, "rope_scaling") | section(self, "rope_parameters")
        scaling = section(scaling, "full_attention") or scaling
        # Unless `partial`, this factor is only inherited from the model's config, and is not used.
        share = (self | scaling).get("partial_rotary_factor", 1)
        return {
            "dims": int(head_size * share) if partial else head_size,
            "base": float(scaling.get("rope_theta") or self["rope_theta"]),
            "traditional": not self.get("rope_is_neox_style", True),
            "scaling_config": scaling or None,
            "max_position_embeddings": self.get("max_position_embeddings"),
        }
