"""Writes llguidance's Lark grammar for an answer in JSON."""

import json
from typing import Any

from ..errors import MTPError
from .json_schema import moved, normalised
from .schema import Schema

# JSON has one layout, so no token is spent on white space, and keys need no choice.
_JSON = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # `normalised` has kept the branches apart
}
_ROOT = "#/$defs/root"


class Grammar:
    """`thinks` says that reasoning may come before the answer."""

    def __init__(self, thinks: bool = False) -> None:
        self._before_json = r"/\n{1,2}/?" if thinks else ""  # templates end the reasoning so
        self._rules: dict[tuple[str, str], str] = {}  # names, by kind and body
        self._root: Schema = {}  # the schema that references point into
        self._lenient = False

    def for_json(self, schema: Schema) -> str:
        return self._whole(self._answer(schema))

    def _answer(self, schema: Schema) -> str:
        """An empty schema stands for any object."""
        self._enter(schema or {"type": "object"}, lenient=False)
        return f"{self._before_json} {self._json(self._root)}"

    def _enter(self, root: Schema, lenient: bool) -> None:
        self._root, self._lenient = normalised(root, lenient), lenient

    def _whole(self, start: str) -> str:
        rules = (f"{name}: {body}" for (_, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def _json(self, schema: Any, types: list[str] | None = None) -> str:
        """A part of the root schema, narrowed to the `types`."""
        if schema is self._root and types in (None, [schema.get("type")]):
            document = schema
        else:
            document = {"allOf": [moved(schema, _ROOT), {"type": types} if types else True]}
            if '"$ref"' in json.dumps(schema):
                document["$defs"] = {"root": moved(self._root, _ROOT)}
        options = {"x-guidance": _JSON | {"lenient": self._lenient}}
        return self._rule(f"%json {json.dumps(document | options)}")

    def _rule(self, body: str, kind: str = "rule") -> str:
        return self._rules.setdefault((kind, body), f"{kind}{len(self._rules)}")


def unenforceable(error: str) -> MTPError:
    """llguidance's error, as one of ours."""
    why = error.splitlines()[0].rpartition("): ")[2]
    return MTPError(f"the schema cannot be enforced ({why}); simplify it")
