"""Prepares a JSON Schema for llguidance, which misreads some numbers and recurses without limit."""

import math
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..chat.schema import Schema, resolve, type_of
from ..errors import MTPError

MAX_DEPTH = 200  # subschemas inside one another, through references too
_LARGEST = 9 * 10**18  # llguidance holds a bound in a float, and then in 64 bits
_EXACT = 2**53
_MARGIN = 1e-9

_MAPPINGS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples"}


def for_llguidance(schema: Any, lenient: bool, root_at: str = "#") -> Any:
    """The same schema, for a document in which its root has moved to `root_at`."""
    if not isinstance(schema, dict):
        return schema
    result = _map_subschemas(schema, lambda part: for_llguidance(part, lenient, root_at))
    if isinstance(reference := result.get("$ref"), str) and reference.partition("/")[0] == "#":
        result["$ref"] = root_at + reference[1:]
    if root_at != "#":
        result.pop("$id", None)  # references would be relative to it
    for key in ("const", "enum"):
        if _has_long_integer(result.get(key)):
            if not lenient:
                raise MTPError(f"{key} cannot be enforced on integers over 2**53; use strings")
            del result[key]
    return _with_safe_bounds(result)


def check_depth(root: Schema) -> None:
    """Refuses a schema on which llguidance could overflow its stack."""
    parts: dict[int, list[int]] = {}
    referring, pending, resolved = set(), [root], True
    while pending:
        if id(schema := pending.pop()) in parts:
            continue
        inner: list[Any] = []
        _map_subschemas(schema, inner.append)
        if "$ref" in schema:
            inner.append(resolve(schema["$ref"], root))
            resolved &= inner[-1] is not None
            referring.add(id(schema))
        resolved &= schema is root or "$id" not in schema
        pending += (inner := [part for part in inner if isinstance(part, dict)])
        parts[id(schema)] = [*map(id, inner)]
    # If references loop or are not plain pointers, a path might visit every part that leads on.
    depth = sum(bool(inner) or key in referring for key, inner in parts.items())
    try:
        depths: dict[int, int] = {}
        for key in TopologicalSorter(parts).static_order():
            depths[key] = 1 + max((depths[part] for part in parts[key]), default=0)
        depth = depths[id(root)] if resolved else depth
    except CycleError:
        pass
    if depth > MAX_DEPTH:
        raise MTPError(f"the schema nests over {MAX_DEPTH} deep, with its references; flatten it")


def _map_subschemas(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    def changed(key: str, value: Any) -> Any:
        if key in _DATA:
            return value
        if key in _MAPPINGS and isinstance(value, dict):
            return {name: change(part) for name, part in value.items()}
        return [*map(change, value)] if isinstance(value, list) else change(value)

    return {key: changed(key, value) for key, value in schema.items()}


def _has_long_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return type_of(value) == "integer" and abs(value) > _EXACT


def _with_safe_bounds(schema: Schema) -> Schema:
    """Every bound moves inwards, if at all, so what is generated is valid."""
    for inclusive, exclusive, inwards in (
        ("minimum", "exclusiveMinimum", 1),
        ("maximum", "exclusiveMaximum", -1),
    ):
        if schema.get(exclusive) is True and inclusive in schema:  # as in draft 4
            schema[exclusive] = schema.pop(inclusive)
        for key in (inclusive, exclusive):
            if isinstance(bound := schema.get(key), bool) or not isinstance(bound, int | float):
                continue
            if bound * inwards < -_LARGEST:
                schema[key] = -inwards * _LARGEST
            elif _EXACT < abs(bound) <= _LARGEST and (float(bound) - bound) * inwards <= 0:
                schema[key] = math.nextafter(bound, inwards * math.inf)
            elif key == exclusive and _ends_within_one(schema, bound):
                # Between 0 and 0.5, say, llguidance lets the excluded whole number through.
                inside = round(schema.pop(key) + inwards * _MARGIN, 9)
                schema[inclusive] = inwards * max(
                    inwards * inside, inwards * schema.get(inclusive, inside)
                )
    return schema


def _ends_within_one(schema: Schema, bound: float) -> bool:
    others = [schema.get(k) for k in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")]
    near = any(isinstance(other, float) and 0 < abs(other - bound) < 1 for other in others)
    return near and bound == int(bound)
