"""Runs the function or the object that a user passes as `drafter`, and checks what it gives."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, cast

from ..errors import MTPError, first_line
from ..estimates import MAX_DEPTH
from ..models import Hidden, Target
from .base import Drafter, DraftRequest, NamedLayer
from .draft import Draft


class _View:
    """A request as a user's drafter sees it. Its lists are copies, which the drafter may change."""

    def __init__(self, request: DraftRequest) -> None:
        self._request = request

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._request, name)
        return [*value] if isinstance(value, list) else value


class _Function(NamedTuple):
    function: Callable[[list[int], int], Any]

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Any]:
        return [self.function(r.tokens, depth) for r, depth in zip(requests, depths, strict=True)]


class UserDrafter(Drafter):
    """Each request has its own."""

    def __init__(self, given: Any, target: Target) -> None:
        self._given, self._vocab_size = given, target.vocab_size
        if hasattr(given, "propose"):
            self._object = given
        elif hasattr(given, "layers"):
            raise MTPError("the drafter is a model; pass it as draft_model")
        else:
            self._object = _Function(given)
        self.name = str(getattr(given, "name", None) or self.name)
        self.max_depth = getattr(given, "max_depth", None)
        self.layers = _checked_layers(getattr(given, "layers", ()), target)

    @property
    def owner(self) -> object:
        return self._given

    def start(self, request: DraftRequest) -> None:
        self._view = _View(request)
        self._call("start", self._view)

    def update(self, request: DraftRequest, hidden: Hidden) -> None:
        self._call("update", self._view, {**hidden})

    def close(self, request: DraftRequest) -> None:
        self._call("close", self._view)

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        views = [cast(UserDrafter, request.drafters[self.name])._view for request in requests]
        results = _listed(self._call("propose", views, [*depths]))
        if not isinstance(results, list) or len(results) != len(requests):
            raise MTPError(
                "the drafter's propose must return a list with an entry for each request"
            )
        return [*map(self._checked, results, depths)]

    def _call(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._object, method)(*args) if hasattr(self._object, method) else None
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise MTPError(f"the drafter raised {cause}; mend it, or leave it out") from error

    def _checked(self, result: Any, depth: int) -> Draft:
        """Each guess is cut to `depth`, and the tree to what a pass takes."""
        if not isinstance(result, list):
            raise MTPError(
                f"the drafter gave {type(result).__name__}; return a list of token ids, which may "
                "be empty, or a list of such lists"
            )
        several = all(isinstance(guess, list) for guess in result)
        nodes: dict[tuple[int, ...], None] = {}
        for guess in result if several else [result]:
            for token in guess:
                if not (isinstance(token, Integral) and 0 <= int(token) < self._vocab_size):
                    raise MTPError(
                        f"the drafter gave {token!r:.40}, which is not a token id; "
                        f"return whole numbers from 0 to {self._vocab_size - 1}"
                    )
            nodes |= dict.fromkeys(tuple(guess[: at + 1]) for at in range(len(guess[:depth])))
        return Draft.of([*nodes][:MAX_DEPTH])


def _listed(value: Any) -> Any:
    """With lists in place of tuples and arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*map(_listed, value)] if isinstance(value, list | tuple | range) else value


def _checked_layers(layers: Any, target: Target) -> tuple[int, ...]:
    """A plain -1 is refused, since it would mean the embedding and not the last layer."""
    numbers = range(len(getattr(target.model, "layers", ())))
    listed = isinstance(layers, list | tuple | set | range)
    if not (listed and all(isinstance(own, NamedLayer) or own in numbers for own in layers)):
        raise MTPError(
            f"the drafter's layers are {' '.join(repr(layers).split()):.40}; give a tuple of "
            f"numbers from 0 to {len(numbers) - 1}, Drafter.EMBEDDING or Drafter.FINAL"
        )
    if layers and not target.shows_states:
        raise MTPError("this model shows no hidden states; leave the drafter's layers empty")
    return tuple(map(int, layers))
