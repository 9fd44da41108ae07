"""Runs the function or the object that a user passes as `drafter`, and checks what it gives."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from ..errors import MTPError, first_line
from ..estimates import MAX_DEPTH
from ..models import Target
from .base import Drafter, DraftRequest
from .draft import Draft


class UserDrafter(Drafter):
    def __init__(self, given: Any, target: Target) -> None:
        self._given, self._vocab_size = given, target.vocab_size
        self.name = str(getattr(given, "name", self.name))
        self.max_depth = getattr(given, "max_depth", None)
        self._propose = _guarded(getattr(given, "propose", self._call_function))
        for method in ("start", "update", "close"):
            if hasattr(given, "propose") and hasattr(given, method):
                setattr(self, method, _guarded(getattr(given, method)))
        self.layers = tuple(getattr(given, "layers", ()))
        if self.layers and not target.shows_states:
            raise MTPError("this model shows no hidden states; leave the drafter's layers empty")
        known = self.FINAL, self.EMBEDDING, *range(len(getattr(target.model, "layers", ())))
        if not all(layer in known for layer in self.layers):
            raise MTPError(
                f"the drafter's layers are {self.layers}; use numbers from 0 to {known[-1]}, "
                "Drafter.EMBEDDING or Drafter.FINAL"
            )

    @property
    def owner(self) -> object:
        return self._given

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        results = _listed(self._propose(requests, depths))
        if not isinstance(results, list) or len(results) != len(requests):
            raise MTPError(
                "the drafter's propose must return a list with an entry for each request"
            )
        return [*map(self._checked, results, depths)]

    def _call_function(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Any]:
        return [self._given([*r.tokens], depth) for r, depth in zip(requests, depths, strict=True)]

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


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return method(*args)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise MTPError(f"the drafter raised {cause}; mend it, or leave it out") from error

    return call
