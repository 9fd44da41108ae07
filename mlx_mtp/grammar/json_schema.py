"""Rewrites a JSON Schema in the keywords that llguidance enforces.

The result may admit less than the schema, but never more, unless it is asked to be lenient. So
whatever is generated is valid.
"""

import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache, partial
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from typing import Any

import regex
from jsonschema import ValidationError, validators
from llguidance import LLMatcher
from referencing import Registry

from ..errors import MTPError
from .schema import (
    MAX_STEPS,
    Schema,
    alternatives,
    both,
    member,
    patterns_of,
    properties,
    required,
    resolve,
    type_of,
)

MAX_DEPTH = 200  # subschemas inside one another, through references too
_LARGEST = 9 * 10**18  # llguidance holds a bound in a float, and then in 64 bits
_EXACT = 2**53
_MARGIN = 1e-9
_PATTERN_SECONDS = 0.1  # a pattern may backtrack for ever, and `fits` runs on the model's thread

_DEFINITIONS = {"$defs", "definitions"}
_MAPPINGS = {"properties", "patternProperties", "dependentSchemas", "dependencies", *_DEFINITIONS}
_DATA = {"const", "enum", "default", "examples", "dependentRequired"}
_REMARKS = {"deprecated", "discriminator", "example"}  # llguidance fails on these beside recursion

# The keywords that llguidance lacks, each with the type that it is about, if only one.
_LACKING = {
    **dict.fromkeys(("not", "if", "then", "else"), None),
    **dict.fromkeys(("uniqueItems", "unevaluatedItems"), "array"),
    **dict.fromkeys(("contains", "minContains", "maxContains"), "array"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object"),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "object"),
}

_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR}:[0-5]\d(\.\d{{1,9}})?(Z|[-+]{_HOUR})"
_DAYS = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)"
_HOST = r"[a-zA-Z\d]+(-+[a-zA-Z\d]+)*"
_BYTE, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", r"[\da-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
# The formats that llguidance knows, for where its JSON does not reach. Any other is only a remark.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P(\d+W|{_DAYS}|{_DAYS}?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}(\.{_HOST})+",
    "hostname": rf"{_HOST}(\.{_HOST})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-z][a-z\d+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
}


def normalised(root: Schema, lenient: bool) -> Schema:
    """What cannot be enforced is refused, or with `lenient` is passed over."""
    _check_depth(root)
    used, copies = _used(root), dict[int, Schema]()
    narrowings: list[tuple[Schema, Schema]] = []

    def rewrite(original: Any) -> Any:
        if not isinstance(original, dict):
            return original
        if original.get("not") in (True, {}) and original is not root:
            return False
        strict = not lenient and id(original) in used
        schema = _map_subschemas(_without_property_names(original, root), rewrite)
        for key, value in [*schema.items()]:
            obstacle = _obstacle(key, value)
            if obstacle and strict and not _forbids_nothing(schema, key):
                raise MTPError(f"{obstacle} cannot be enforced; take it out of the schema")
            if obstacle or _is_remark(key, value):
                del schema[key]
        if schema.pop("nullable", None) is True and isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"], "null"]  # OpenAPI's spelling
        if "patternProperties" in original and "patternProperties" not in schema:
            schema.pop("additionalProperties", None)  # or it would apply to those keys too
        if strict and isinstance(schema.get("oneOf"), list):
            narrowings.extend(_kept_apart(original, root))
        copies[id(original)] = schema
        return _with_safe_bounds(schema)

    result = rewrite(root)
    for branch, more in narrowings:
        copy = copies.get(id(branch), {})
        copy["required"] = [*dict.fromkeys(required(copy) + required(more))]
        copy["properties"] = properties(copy) | properties(more)
    return result


def moved(schema: Any, root_at: str) -> Any:
    """The same schema, for a document in which its root is at `root_at`."""
    if not isinstance(schema, dict):
        return schema
    result = _map_subschemas(schema, lambda part: moved(part, root_at))
    if isinstance(reference := result.get("$ref"), str) and reference.partition("/")[0] == "#":
        result["$ref"] = root_at + reference[1:]
    result.pop("$id", None)  # references would be relative to it
    return result


def fits(schema: Schema, text: str) -> bool:
    """Checks JSON that no grammar has held to its whole schema. It fetches no reference."""

    def pattern(validator: Any, wanted: str, value: Any, schema: Schema) -> Iterator[Exception]:
        if isinstance(value, str) and not regex.search(wanted, value, timeout=_PATTERN_SECONDS):
            yield ValidationError("no match")

    try:
        kind = validators.extend(validators.validator_for(schema), {"pattern": pattern})
        # In floats, 0.07 is no multiple of 0.01.
        exact = partial(json.loads, parse_float=Decimal)
        return kind(exact(json.dumps(schema)), registry=Registry()).is_valid(exact(text))
    except Exception:  # a flawed schema may raise anything
        return False


def _is_remark(key: str, value: Any) -> bool:
    return str(value) not in FORMATS if key == "format" else key in _REMARKS or key[:2] == "x-"


def _obstacle(key: str, value: Any) -> str | None:
    """The keyword in an error's words, if llguidance cannot take it."""
    if key in ("const", "enum") and _has_long_integer(value):
        return f"{key} on an integer over 2**53"
    patterns = [value] if key == "pattern" else value if key == "patternProperties" else ()
    for pattern in patterns if isinstance(patterns, list | dict) else ():
        if not _compiles(json.dumps(pattern)):
            return f"the pattern {pattern!s:.200}"
    return key if key in _LACKING else None


@lru_cache(4096)
def _compiles(pattern: str) -> bool:
    lark = f'start: %json {{"type": "string", "pattern": {pattern}}}'
    return not LLMatcher.validate_grammar(lark)


def _forbids_nothing(schema: Schema, key: str) -> bool:
    value, named = schema[key], schema.get("type")
    if (about := _LACKING.get(key)) and named and about not in str(named):
        return True
    match key:
        case "uniqueItems":
            return not value or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "if" | "then" | "else":
            return "if" not in schema or not schema.keys() & {"then", "else"}
        case "contains" | "minContains" | "maxContains":
            optional = schema.get("minContains") == 0 and "maxContains" not in schema
            return optional or "contains" not in schema
        case "unevaluatedProperties" if "additionalProperties" in schema:
            return True
    return key in _LACKING and value in (True, {})


def _without_property_names(schema: Schema, root: Schema) -> Schema:
    """Says with other keywords which keys a record may have, if they can say it."""
    if "propertyNames" not in schema:
        return schema
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    names = alternatives({"allOf": [{"type": "string"}, schema["propertyNames"]]}, root)
    closed = rest | {"additionalProperties": False}
    if all("enum" in name for name in names) and "patternProperties" not in schema:
        keys = [key for name in names for key in name["enum"]]
        return closed | {"properties": {key: member(schema, key) for key in keys}}
    if len(names) == 1 and not names[0].keys() & {"enum", "not", "if"}:
        if not (patterns := _key_patterns(names[0])):
            return rest
        if len(patterns) == 1 and not (properties(schema) or "patternProperties" in schema):
            value = schema.get("additionalProperties", True)
            return closed | {"patternProperties": {patterns[0]: value}}
    return schema


def _key_patterns(name: Schema) -> list[str]:
    patterns = patterns_of(name)
    if not patterns and str(name.get("format")) in FORMATS:
        patterns.append(f"^({FORMATS[name['format']]})$")
    if name.get("minLength") or "maxLength" in name:
        patterns.append(rf"^[\s\S]{{{name.get('minLength', 0)},{name.get('maxLength', '')}}}$")
    return patterns


def _kept_apart(schema: Schema, root: Schema) -> list[tuple[Schema, Schema]]:
    """A grammar takes `oneOf` for `anyOf`, which is right only if no value fits two branches.

    Two kinds of object can be parted by requiring a key that tells them apart, or by forbidding
    one that the other requires. Returns such additions, each with the schema that gets it.
    """
    branches, narrowings = schema["oneOf"], []
    if len(branches) > MAX_STEPS:
        raise MTPError(f"a oneOf of over {MAX_STEPS:,} branches cannot be enforced; write anyOf")
    siblings = {key: value for key, value in schema.items() if key != "oneOf"}
    options = [alternatives({"allOf": [siblings, branch]}, root) for branch in branches]
    narrowed = [*options]
    pairs = combinations(range(len(branches)), 2)
    close = [(a, b) for a, b in pairs if _overlap(options[a], options[b], root)]
    for one, other in [*close, *((b, a) for a, b in close)]:
        if not _overlap(narrowed[one], options[other], root):
            continue
        branch = branches[one]
        if isinstance(branch, dict) and "$ref" in branch:  # it may be recursive, and take no more
            branch = resolve(branch["$ref"], root)
        own = [key for option in narrowed[one] for key in properties(option)]
        needed = [key for option in options[other] for key in required(option)]
        ways: list[Schema] = [{"properties": {key: False}} for key in needed if key not in own]
        ways += [{"required": [key]} for key in own]
        ways += [{"properties": {key: False}} for key in needed if key in own]
        for more in ways if isinstance(branch, dict) else ():
            fewer = [both(o, more | {"type": o["type"]}) or o for o in narrowed[one]]
            if _overlap(fewer, fewer, root) and not _overlap(fewer, options[other], root):
                narrowed[one] = fewer
                narrowings.append((branch, more))
                break
        else:
            raise MTPError("a oneOf whose branches overlap cannot be enforced; write anyOf")
    return narrowings


def _overlap(some: list[Schema], others: list[Schema], root: Schema, depth: int = 2) -> bool:
    """False only if no value can fit both. Required keys are compared to this `depth`."""

    def overlaps(one: Schema, other: Schema) -> bool:
        if not (shared := both(one, other)):
            return False
        keys = required(shared) if shared["type"] == "object" and depth else []
        pairs = [(member(one, key), member(other, key)) for key in keys]
        return all(
            _overlap(alternatives(a, root), alternatives(b, root), root, depth - 1)
            for a, b in pairs
            if a != b or a is False
        )

    return any(overlaps(one, other) for one in some for other in others)


def _used(root: Schema) -> set[int]:
    """The ids of the subschemas that can apply, which leaves out definitions that none names."""
    used, pending = set[int](), [root]
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in used:
            used.add(id(schema))
            _map_subschemas({k: schema[k] for k in schema.keys() - _DEFINITIONS}, pending.append)
            if "$ref" in schema:  # an anchor, say, might be any definition
                pending += [target] if (target := resolve(schema["$ref"], root)) else _defined(root)
    return used


def _defined(root: Schema) -> list[Any]:
    groups = (root.get(key) for key in _DEFINITIONS)
    return [each for group in groups if isinstance(group, dict) for each in group.values()]


def _check_depth(root: Schema) -> None:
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
        if key in _DATA or _is_remark(key, value):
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
