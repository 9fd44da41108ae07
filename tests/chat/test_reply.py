"""A reply splits the same way wherever its text is cut, and its calls arrive exactly."""

import json
import random
from importlib import import_module
from types import SimpleNamespace

import pytest
from agent_models import ARGUMENTS, JSON_CALL, READ, STYLES, XML_CALL, tool, written

from mlx_mtp.chat import Arguments, CallEnd, CallStart, Reasoning, Reply, Text, ToolStyle

THINKER = SimpleNamespace(think_start="<think>", think_end="</think>")
CALLED = [("read", ARGUMENTS)]
STRING = {"type": "string"}
WRITE = tool("write", path=STRING, text=STRING, mode={"type": "integer"})


def make_reply(style="qwen3_coder", thinking=False, tools=(READ,), python=False, **options):
    parser = import_module(f"mlx_lm.tool_parsers.{style}")
    own = parser.tool_call_start, parser.tool_call_end, parser.parse_tool_call
    return Reply(THINKER, thinking, ToolStyle(*own, python), tools, **options)


def split(text, size=None, reason="stop", **options):
    """The reasoning, the text and the calls. An incomplete call has None for its arguments."""
    reply, size, events = make_reply(**options), size or len(text), []
    for start in range(0, len(text), size):
        events += [] if reply.ended else reply.add(text[start : start + size])
    events += [] if reply.ended else reply.add("", reason)
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            calls, arguments = [*calls, (event.name, None)], ""
        elif isinstance(event, Arguments):
            arguments += event.text
        elif isinstance(event, CallEnd):
            calls[-1] = calls[-1][0], json.loads(arguments)
    if reply.incomplete:
        with pytest.raises(ValueError):
            json.loads(arguments)
    assert reply.incomplete == any(arguments is None for _, arguments in calls)
    return *("".join(e.text for e in events if type(e) is k) for k in (Reasoning, Text)), calls


def at_any_split(text, **options):
    whole = split(text, **options)
    for size in (1, 2, 5, 13):
        assert split(text, size, **options) == whole, size
    return whole


BROKEN = "<tool_call>\nno function\n</tool_call>"
DRAFT = XML_CALL.replace("12", "draft")
MENTION = "The log shows a <tool_call> tag, so look there."


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        (f"last words</think>{XML_CALL}", True, ("last words", "", CALLED)),
        (f"\na < b\n</think>\n\nSo:\n\n{XML_CALL}\n", True, ("a < b", "So:", CALLED)),
        (f"never closed\n{XML_CALL}", True, ("never closed", "", CALLED)),
        (f"closed late\n{XML_CALL}\n{XML_CALL}\n</think>\n", True, ("closed late", "", CALLED * 2)),
        (f"{MENTION}\n</think>\n\nIt is fine.", True, (MENTION, "It is fine.", [])),
        (f"{DRAFT}\nNo.\n</think>\n\n{XML_CALL}", True, (f"{DRAFT}\nNo.", "", CALLED)),
        (f"{DRAFT}\nNo.\n{XML_CALL}", True, (f"{DRAFT}\nNo.", "", CALLED)),
        (f"{DRAFT}</think>No need.", True, (DRAFT, "No need.", [])),
        (f"{DRAFT[:46]} no</think>\n{XML_CALL}", True, (f"{DRAFT[:46]} no", "", CALLED)),
        (
            XML_CALL.replace("12", "</think>a"),
            True,
            ("", "", [("read", {"path": "</think>a", "lines": 3})]),
        ),
        ("cut short </thi", True, ("cut short </thi", "", [])),
        ("so\n</think>\n\n    total += 1", True, ("so", "    total += 1", [])),
        ("\n<think>\nown\n</think>\n\nyes ", False, ("own", "yes ", [])),
        ("  a <think> tag </think>\n", False, ("", "  a <think> tag </think>\n", [])),
        ("<thin", False, ("", "<thin", [])),
        (BROKEN, False, ("", BROKEN, [])),
        (f"{MENTION}\n{XML_CALL}\n  Done.", False, ("", f"{MENTION}  Done.", CALLED)),
        (XML_CALL.removesuffix("</tool_call>"), False, ("", "", CALLED)),
        (XML_CALL.removeprefix("<tool_call>"), False, ("", "", CALLED)),
        (XML_CALL.replace("\n", ""), False, ("", "", CALLED)),
        (XML_CALL.replace("\n</parameter>", "</parameter>"), False, ("", "", CALLED)),
        (JSON_CALL, False, ("", "", CALLED)),
        ("See <function=read></function>", False, ("", "See <function=read></function>", [])),
        (XML_CALL[:-40], False, ("", "", [("read", None)])),
        (XML_CALL.replace("lines", "path"), False, ("", "", [("read", None)])),
    ],
)
def test_reasoning_text_and_calls_come_apart(text, thinking, expected):
    assert at_any_split(text, thinking=thinking) == expected


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_the_limit_cuts_is_never_complete(style):
    text = written(style, "read", ARGUMENTS)
    for end in range(1, len(text)):
        assert split(text[:end], reason="length", style=style)[2] in ([], [("read", None)])
    assert split(text, reason="length", style=style)[2] == CALLED


@pytest.mark.parametrize("style", STYLES)
def test_random_replies_do_not_depend_on_their_splits(style):
    draw, call = random.Random(0), written(style, "read", ARGUMENTS)
    parts = ["<think>", "</think>", call, call, "<", "\n", " ", "a"]
    for _ in range(150):
        pieces = [call[: draw.randrange(len(call))], call[draw.randrange(len(call)) :]]
        text = "".join(draw.choices(parts + pieces * 2, k=6))
        options = {"style": style, "thinking": draw.random() < 0.5, "stops": ["a<", " a "]}
        assert split(text, draw.randint(1, 9), **options) == split(text, **options), text


MARKERS = [
    "</parameter>",
    "</function>",
    "<tool_call>",
    "</tool_call>",
    "<parameter=a>",
    "</think>",
]
MARKERS += ["</arg_value>", "<arg_key>", "<arg_value>", '<|"|>', "<tool_call|>", "<|tool_call>"]
WORDS = [*" \n\t\r\\\"'{}[],:<>é🦊\0", "a", "7", "null", "True", "1.50", "    x += 1\n"]


def random_text(draw, words):
    return "".join(draw.choices(words, k=draw.randrange(6)))


def random_key(draw):
    return draw.choice(["a", "-i", "a b", "x:y", "é", "a.b", "a>b", "$ref", "7", "a,b", "type"])


def random_value(draw, words, depth=0):
    """A value, and a schema that admits it."""
    kind = draw.choice(["string"] * 3 + ["scalar"] + ["array", "object"] * (depth < 2))
    if kind == "string":
        value = random_text(draw, words)
    elif kind == "scalar":
        scalars = [(None, "null"), (True, "boolean"), (False, "boolean"), (-2.5e-9, "number")]
        value, kind = draw.choice([*scalars, (7, "integer"), (1234567890123456789, "integer")])
    else:
        items = [random_value(draw, words, depth + 1)[0] for _ in range(draw.randrange(3))]
        value = items if kind == "array" else {random_key(draw): item for item in items}
    plain, other = {"type": kind}, {"type": "object" if kind == "string" else "null"}
    forms = [plain, {"allOf": [{}, plain]}, {"oneOf": [plain, other]}, {"enum": [value]}]
    forms += [{"const": value}, {"$ref": f"#/$defs/{kind}"}, {"type": [kind]}]
    return value, draw.choice(forms + [{}] * (kind != "string"))


def random_call(draw, words):
    name = draw.choice(["write", "mcp__a.b-c", "two words", "é/x"])
    members = {random_key(draw): random_value(draw, words) for _ in range(draw.randrange(4))}
    offered = tool(name, **{key: schema for key, (_, schema) in members.items()})
    kinds = "string", "integer", "number", "boolean", "null", "array", "object"
    offered["function"]["parameters"]["$defs"] = {kind: {"type": kind} for kind in kinds}
    return offered, (name, {key: value for key, (value, _) in members.items()})


@pytest.mark.parametrize("style", STYLES)
def test_any_call_comes_back_identical_or_as_another_with_the_same_text(style):
    draw, identical = random.Random(1), 0
    for index in range(400):
        words = WORDS + MARKERS * (index % 2)
        offered, call = random_call(draw, words)
        text = written(style, *call)
        found = split(text, draw.randint(1, 20), style=style, tools=[offered])
        if json.dumps(found, sort_keys=True) == json.dumps(("", "", [call]), sort_keys=True):
            identical += 1
        elif found[2][-1][1] is not None:
            assert "".join(written(style, *each) for each in found[2]) == text
    assert identical >= 396


@pytest.mark.parametrize("style", STYLES)
def test_a_file_may_hold_the_styles_own_markers_and_whole_calls(style):
    example = written(style, "write", {"path": "a", "text": "b", "mode": 1})
    texts = [f'END = "{marker}"  # keep' for marker in MARKERS] + MARKERS
    texts += [example, f"{example}\n{example}", f'A = """{example}"""\n', "    total += 1\n"]
    texts += [example[example.index("mode") + 4 :] + " ends a call"] * (style != "gemma4")
    for text in texts:
        for arguments in ({"text": text, "path": "p"}, {"path": text, "text": "t", "mode": 2}):
            if text.endswith("ends a call") and "mode" in arguments:
                continue
            reply = written(style, "write", arguments) * 2
            found = split(reply, 7, style=style, tools=[WRITE])
            assert found == ("", "", [("write", arguments)] * 2), text


@pytest.mark.parametrize("style", STYLES)
def test_text_may_quote_an_argument_that_the_tool_lacks(style):
    example = written(style, "write", {"text": "FROM", "unit": "TO"})
    text = example[example.index("FROM") : example.index("TO") + 2]
    edits = {"type": "array", "items": WRITE["function"]["parameters"]}
    for arguments in ({"text": text}, {"text": text, "path": "p"}, {"edits": [{"text": text}]}):
        reply = written(style, "write", arguments)
        offered = tool("write", path=STRING, text=STRING, edits=edits)
        assert at_any_split(reply, style=style, tools=[offered])[2] == [("write", arguments)]
    # The key is an argument if the tool takes any, or if no free text can be quoting it.
    for schema, others in ((STRING, True), ({"enum": ["FROM"]}, False)):
        offered = tool("write", text=schema)
        offered["function"]["parameters"]["additionalProperties"] = others
        assert split(example, style=style, tools=[offered])[2][0][1].keys() == {"text", "unit"}


@pytest.mark.parametrize("style", STYLES)
def test_a_long_string_streams_as_it_is_written(style):
    text, reply = written(style, "write", {"text": "x" * 50}), make_reply(style, tools=[WRITE])
    start, *parts = reply.add(text[: text.index("xxx") + 30])
    assert start == CallStart("write")
    assert "".join(part.text for part in parts) == '{"text": "' + "x" * 30


@pytest.mark.parametrize(
    ("schema", "text", "python", "expected"),
    [
        ({"enum": [1, 7]}, "7", False, 7),
        ({"enum": ["7", 1]}, "7", False, "7"),
        (STRING, "null", False, "null"),
        ({"type": ["string", "null"]}, "null", False, None),
        ({"type": ["string", "null"]}, "None", False, "None"),
        ({"type": ["string", "null"]}, "None", True, None),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 10}]}, "7", False, "7"),
        ({"type": ["string", "number"]}, "1.10", False, "1.10"),
        ({}, '{\n  "a": 1\n}', False, '{\n  "a": 1\n}'),
        ({"type": "boolean"}, "True", False, True),
        ({"type": "boolean"}, "yes", False, "yes"),
        ({"type": "number"}, "NaN", False, "NaN"),
        ({"type": "array"}, "['a', None]", False, ["a", None]),
        ({"type": "array"}, '["a\nb"]', False, ["a\nb"]),
        ({"$ref": "#/properties/a"}, "7", False, 7),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, text, python, expected):
    call = written("qwen3_coder", "f", {"a": text})
    ((_, arguments),) = at_any_split(call, tools=[tool("f", a=schema)], python=python)[2]
    assert json.dumps(arguments) == json.dumps({"a": expected})


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("json_tools", f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "read"}}'),
        ("json_tools", JSON_CALL.replace("}}", "}")),
        ("gemma4", '<|tool_call>call:read{"path": "12", lines: 3,}'),
        ("glm47", written("glm47", "read", ARGUMENTS).replace("><", ">\n<")),
        ("mistral", '[TOOL_CALLS]read[ARGS]{"path": "12", "lines": 3}'),
    ],
)
def test_other_spellings_of_a_call(style, text):
    assert at_any_split(f"Ok {text}", style=style) == ("", "Ok", CALLED)


def test_stop_strings_end_only_the_answer():
    text = f"Question: 12?</think>{XML_CALL}Yes.\nQuestion: more"
    found = at_any_split(text, thinking=True, stops=["Question:", "12"])
    assert found == ("Question: 12?", "Yes.\n", CALLED)


def test_without_tools_a_call_is_text():
    assert split(XML_CALL, 3, tools=()) == ("", XML_CALL, [])
