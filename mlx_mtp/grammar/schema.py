"""What a JSON Schema says of a value's type, through references and combinations."""

from collections.abc import Iterator
from itertools import product
from typing import Any, cast
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
MAX_STEPS = 1000  # subschemas followed for one value, since references may multiply or loop
_MAX_DEPTH = 64
_LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_NUMBERS = [*product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))]
_RANGES = {"integer": _NUMBERS, "number": _NUMBERS}
_RANGES |= {"string": [("minLength", "maxLength")], "array": [("minItems", "maxItems")]}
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
    """The schema as a choice of plain ones. Each has one `type`, and nothing left to follow.

    Together they admit all that the schema does, and more if it is too large to follow.
    """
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
            pairs = [(a, b) for a in plain for b in options if _same_type(a["type"], b["type"])]
            if len(pairs) <= MAX_STEPS:
                plain = [merged for pair in pairs if (merged := both(*pair))]
        return plain

    return expand(schema, 0)


def admits(options: list[Schema], value: Any) -> bool:
    """Whether the value has the type of one of the `alternatives`, within its `enum` and bounds."""
    bounds = {"minimum": value, "maximum": value} if _has_type(value, "number") else {}
    return any(
        both(option, {"type": type_of(value), "enum": [value]} | bounds) for option in options
    )


def member(schema: Schema, key: str) -> Any:
    """The schema of an object's value at `key`."""
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    return properties(schema).get(key, others)


def takes_others(schema: Schema) -> Any:
    """The schema of undeclared keys in a call. Beside declared ones they need the schema's word."""
    return "patternProperties" in schema or schema.get(
        "additionalProperties", not properties(schema)
    )


def takes_key(options: list[Schema], key: str) -> bool:
    """Whether an object in a call may have this key, by the `alternatives` of its schema."""
    objects = [each for each in options if each["type"] == "object"]
    is_open = not objects or any(takes_others(each) is not False for each in objects)
    return is_open or any({key, key.strip()} & {*properties(o), *required(o)} for o in objects)


def is_free_text(options: list[Schema]) -> bool:
    """Whether the `alternatives` admit a string of any form."""
    limits = {"enum", "pattern", "format"}
    return any(each["type"] == "string" and not each.keys() & limits for each in options)


def inside(options: list[Schema], key: str | None, root: Schema) -> list[Schema]:
    """The `alternatives` of an object's value at `key`, or with None, of an array's items."""
    owners = [each for each in options if each["type"] == ("array" if key is None else "object")]
    declaring = [each for each in owners if key in properties(each)]
    parts = [o.get("items", True) if key is None else member(o, key) for o in declaring or owners]
    return alternatives({"anyOf": parts}, root) or alternatives(True, root)


def properties(schema: Schema) -> dict[str, Any]:
    given = schema.get("properties")
    return given if isinstance(given, dict) else {}


def required(schema: Schema) -> list[str]:
    return [key for key in _listed(schema.get("required")) if isinstance(key, str)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _has_type(value: Any, name: str) -> bool:
    return _same_type(type_of(value), name)


def _same_type(one: str, other: str) -> bool:
    return one == other or {one, other} == {"integer", "number"}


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


def both(one: Schema, other: Schema) -> Schema | None:
    """What satisfies two plain schemas, or None if plainly nothing does."""
    if not _same_type(one["type"], other["type"]):
        return None
    merged = one | other | {"type": min(one["type"], other["type"])}
    for key in one.keys() & other.keys():
        pair = one[key], other[key]
        if key in _LOWER | _UPPER and all(_has_type(each, "number") for each in pair):
            merged[key] = max(pair) if key in _LOWER else min(pair)
        elif key == "enum":
            merged[key] = [value for value in one[key] if value in other[key]]
        elif key == "required":
            merged[key] = required(one) + required(other)
        elif key in ("items", "additionalProperties"):
            merged[key] = False if False in pair else {"allOf": list(pair)}
    if (patterns := patterns_of(one) + patterns_of(other))[1:]:
        merged["allOf"] = [{"pattern": each} for each in patterns]
    if keys := properties(one) | properties(other):
        merged["properties"] = {key: _all_of(member(one, key), member(other, key)) for key in keys}
    return None if merged.get("enum") == [] or _bounds_cross(merged) else merged


def patterns_of(option: Schema) -> list[str]:
    return [each["pattern"] for each in option.get("allOf", [option]) if "pattern" in each]


def _bounds_cross(option: Schema) -> bool:
    for low, high in _RANGES.get(option["type"], ()):
        ends = option.get(low), option.get(high)
        if all(_has_type(end, "number") for end in ends):
            first, last = cast(tuple[float, float], ends)
            if first > last or (first == last and "exclusive" in low + high):
                return True
    return False


def _all_of(one: Any, other: Any) -> Any:
    if one is False or other is False:
        return False
    return one if other is True else other if one is True else {"allOf": [one, other]}
