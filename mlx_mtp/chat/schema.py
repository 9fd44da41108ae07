"""What a JSON Schema says of a value's type, through references and combinations."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
MAX_STEPS = 1000  # subschemas followed for one value, since references may multiply or loop
_MAX_DEPTH = 64
_LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def resolve(reference: Any, root: Schema) -> Any:
    """The part of `root` that a `$ref` points to, or None."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    part: Any = root
    for key in unquote(reference).split("/")[1:]:
        if isinstance(part, list):
            part = {str(index): each for index, each in enumerate(part)}
        key = key.replace("~1", "/").replace("~0", "~")
        part = part.get(key) if isinstance(part, dict) else None
    return part


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schema as a choice of plain ones. Each has one `type`, and nothing left to follow."""
    steps = iter(range(MAX_STEPS))

    def expand(part: Any, depth: int) -> list[Schema]:
        if part is False:
            return []
        if not isinstance(part, dict) or depth > _MAX_DEPTH or next(steps, None) is None:
            part = {}
        plain = list(_by_type({k: v for k, v in part.items() if k not in _COMBINERS}))
        choices = [[each] for each in _listed(part.get("allOf"))]
        choices += [_listed(part[key]) for key in ("anyOf", "oneOf") if _listed(part.get(key))]
        choices += [[resolve(part["$ref"], root)]] if "$ref" in part else []
        for choice in choices:
            options = [option for each in choice for option in expand(each, depth + 1)]
            merged = (_both(one, other) for one in plain for other in options)
            plain = list(filter(None, islice(merged, MAX_STEPS)))
        return plain

    return expand(schema, 0)


def admits(options: list[Schema], value: Any) -> bool:
    """Whether the value has the type of one of the `alternatives`, and is in its `enum`."""
    return any(_has_type(value, o["type"]) and value in o.get("enum", [value]) for o in options)


def member(schema: Schema, key: str) -> Any:
    """The schema of an object's value at `key`."""
    return properties(schema).get(key, schema.get("additionalProperties", True))


def properties(schema: Schema) -> dict[str, Any]:
    given = schema.get("properties")
    return given if isinstance(given, dict) else {}


def required(schema: Schema) -> list[str]:
    return [key for key in _listed(schema.get("required")) if isinstance(key, str)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _has_type(value: Any, name: str) -> bool:
    return type_of(value) == name or {type_of(value), name} == {"integer", "number"}


def _by_type(schema: Schema) -> Iterator[Schema]:
    named = [*(_listed(schema.get("type")) or [schema.get("type")])]
    named += ["null"] if schema.get("nullable") is True and named != [None] else []
    values = [schema.pop("const")] if "const" in schema else schema.pop("enum", None)
    names = [name for name in TYPES if name in named] or [*TYPES]
    for name in (name for name in names if name != "integer" or "number" not in names):
        if not isinstance(values, list):
            yield schema | {"type": name}
        elif fitting := [value for value in values if _has_type(value, name)]:
            yield schema | {"type": name, "enum": fitting}


def _both(one: Schema, other: Schema) -> Schema | None:
    """What satisfies two plain schemas, or None if nothing does."""
    types = {one["type"], other["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    both = one | other | {"type": min(types)}
    for key in one.keys() & other.keys():
        pair = one[key], other[key]
        if key in _LOWER | _UPPER and all(_has_type(each, "number") for each in pair):
            both[key] = max(pair) if key in _LOWER else min(pair)
        elif key == "enum":
            both[key] = [value for value in one[key] if value in other[key]]
        elif key == "required":
            both[key] = required(one) + required(other)
        elif key in ("items", "additionalProperties"):
            both[key] = False if False in pair else {"allOf": list(pair)}
    if keys := properties(one) | properties(other):
        both["properties"] = {key: _all_of(member(one, key), member(other, key)) for key in keys}
    return None if both.get("enum") == [] else both


def _all_of(one: Any, other: Any) -> Any:
    return one if other is True else other if one is True else {"allOf": [one, other]}
