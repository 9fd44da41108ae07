"""The latest responses, in memory, for `previous_response_id` and item references."""

from threading import Lock
from typing import NamedTuple

from ...failures import Failure
from ..base import Json, dumps

MAX_RESPONSES, MAX_BYTES = 1024, 128 * 2**20


class Stored(NamedTuple):
    response: Json
    items: list[Json]  # the whole conversation, with the response's output
    size: int


class Store:
    """Requests are read on other threads, and responses are added on the event loop."""

    def __init__(self) -> None:
        self._stored: dict[str, Stored] = {}
        self._lock = Lock()

    def add(self, response: Json, inputs: list[Json]) -> None:
        items = [*inputs, *response["output"]]
        stored = Stored(response, items, len(dumps([response, inputs])))
        with self._lock:
            self._stored[response["id"]] = stored
            size = sum(each.size for each in self._stored.values())
            while len(self._stored) > MAX_RESPONSES or size > MAX_BYTES:
                size -= self._stored.pop(next(iter(self._stored))).size

    def get(self, name: str) -> Stored:
        if stored := self._stored.get(name):
            return stored
        raise _not_kept(f"response {name[:100]!r}", "previous_response_not_found")

    def retrieve(self, name: str) -> Json:
        return self.get(name).response

    def delete(self, name: str) -> Json:
        with self._lock:
            del self._stored[self.get(name).response["id"]]
        return {"id": name, "object": "response", "deleted": True}

    def resolve(self, items: list[Json]) -> list[Json]:
        """The items, with each reference replaced by the output that it names."""
        with self._lock:
            known = {i["id"]: i for s in self._stored.values() for i in s.response["output"]}

        def resolved(item: Json) -> Json:
            if item.get("type") != "item_reference" and item.keys() - {"type"} != {"id"}:
                return item
            if (name := str(item.get("id"))) not in known:
                raise _not_kept(f"item {name[:100]!r}", "item_not_found")
            return known[name]

        return [*map(resolved, items)]


def _not_kept(what: str, code: str) -> Failure:
    kept = f"only the last {MAX_RESPONSES:,} responses are kept, in {MAX_BYTES >> 20} MiB"
    return Failure(404, f"there is no {what}, as {kept}; send the whole conversation", code)
