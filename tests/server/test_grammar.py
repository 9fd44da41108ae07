"""What a grammar lets a random model write, the parsers read and jsonschema accepts."""

import json
from pathlib import Path
from typing import Annotated, Literal

import agent_models
import jsonschema
import pydantic
import pytest
import tiny
from agent_models import ARGUMENTS, END_THINK, JSON_CALL, READ, THINK, XML_CALL, tool, user, written

from mlx_mtp import load
from mlx_mtp.chat import Engine
from mlx_mtp.errors import MTPError
from mlx_mtp.presets import Preset
from mlx_mtp.server.call_grammar import CallGrammar
from mlx_mtp.server.output import OutputProcessor
from mlx_mtp.server.planner import Planner
from mlx_mtp.server.protocols import ChatCompletions

SPOT = {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}
MARK = tool(
    "mark",
    ["kind", "spots"],
    note={"type": ["string", "null"], "minLength": 5, "maxLength": 6},
    kind={"type": "string", "enum": ["a b", "c"]},
    spots={"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    where={"$ref": "#/$defs/spot"},
)
MARK["function"]["parameters"] |= {"$defs": {"spot": SPOT}, "additionalProperties": False}


@pytest.fixture(scope="module", params=[*agent_models.STYLES, "none"])
def planner(request, tmp_path_factory, llama):
    """With "none", the template knows no tools and the markers are no tokens."""
    if request.param != "none":
        folder = tmp_path_factory.mktemp("styled")
        llama = load(agent_models.write(folder, request.param, tiny.write_llama))
    presets = {"drafts": Preset(options={"depth": 3}), "plain": Preset(options={"depth": 0})}
    presets["seven"] = Preset(options={"json_schema": {"const": 7}})
    planner = Planner(Engine(*llama, 2**24), presets)
    assert planner.engine.template.tool_style.name == request.param.replace("none", "json_tools")
    return planner


def exchange(planner, **fields):
    fields = {"messages": [user("Hi")], "temperature": 3, "seed": 1, "max_tokens": 400} | fields
    protocol = ChatCompletions(json.dumps({"reasoning_effort": "none"} | fields).encode())
    return protocol, *planner.plan(protocol.request)


def plan(planner, **fields):
    return exchange(planner, **fields)[1]


def completion(planner, **fields):
    protocol, made = exchange(planner, **fields)
    protocol.begin([made])
    processor = OutputProcessor(planner, made)
    for response in planner.engine.generate(made.prompt, made.keywords):
        protocol.add(output := processor.process(response))
        if output.ending:
            break
    return protocol.whole()


def answer(planner, **fields):
    return completion(planner, **fields)["choices"][0]


def allows(planner, text, **fields):
    (constraint,) = plan(planner, parallel_tool_calls=True, **fields).keywords["logits_processors"]
    ids = planner.engine.tokenizer.encode(text + "<|end|>")
    return constraint._matcher.validate_tokens(ids) == len(ids)


@pytest.mark.parametrize("wanted", [READ, MARK], ids=["read", "mark"])
def test_a_forced_call_fits_its_schema(planner, wanted):
    single = False if planner.engine.template.takes_tools else None  # which is then the default
    choice = answer(planner, tools=[wanted], tool_choice="required", parallel_tool_calls=single)
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == (
        wanted["function"]["name"],
        "tool_calls",
    )
    jsonschema.validate(json.loads(call["function"]["arguments"]), wanted["function"]["parameters"])


def test_the_grammar_allows_what_models_write_and_no_less_than_is_required(planner):
    call = {
        "qwen3_coder": XML_CALL,
        "json_tools": JSON_CALL,
        "glm47": "<tool_call>read\n<arg_key>path</arg_key><arg_value>12</arg_value>\n</tool_call>",
        "gemma4": '<|tool_call>call:read{lines:3,path:<|"|>12<|"|>}<tool_call|>',
    }[planner.engine.template.tool_style.name]
    forced = {"tools": [MARK, READ], "tool_choice": "required"}
    strict = {"tools": [READ | {"function": READ["function"] | {"strict": True}}]}
    either = {"tools": [READ], "response_format": {"type": "json_object"}}
    for fields in (forced, strict, either):
        assert allows(planner, f"\n\n{call}\n{call}", **fields)
        assert not allows(planner, call.replace("path", "bath"), **fields)
        assert not allows(planner, call.replace("12", "too long a path"), **fields)
        assert allows(planner, "a < b", **fields) == (fields is strict)
        assert allows(planner, f"Well: {call}", **fields) == (fields is strict)
        assert allows(planner, '{"a": 1}', **fields) == (fields is not forced)


def forced(parameters, **more):
    function = {"name": "f", "parameters": parameters, **more}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def one(schema, **root):
    return {"properties": {"a": schema}, "required": ["a"], "additionalProperties": False, **root}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
HOST = STRING | {"pattern": "^(?=.{1,253}$)[a-z0-9.-]+$"}
SCHEMAS = [
    {"type": "object"},
    {"additionalProperties": INTEGER},
    {"properties": {"a": INTEGER}, "additionalProperties": {"type": "array"}, "required": ["b"]},
    {"$ref": "#/$defs/root", "$defs": {"root": one(INTEGER)}},
    {"anyOf": [one(INTEGER), one({"type": "array", "items": STRING, "minItems": 1})]},
    one({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
    one({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}),
    one({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
    one({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}),
    one({"enum": ["word", 7, None]}),
    one({"type": ["string", "null"], "minLength": 5}),
    one({"allOf": [STRING, {"maxLength": 4}]}),
    one({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    one({"type": "object"}),
    one({"type": "string", "pattern": r"^\w+$", "allOf": [{"pattern": "or"}], "format": "path"}),
    one({"type": "string", "format": "date"}),
    one({"enum": ["word", "x"], "minLength": 2}),
    one({"type": "object", "propertyNames": STRING, "additionalProperties": {"type": "array"}}),
    one({"type": "object", "propertyNames": {"pattern": "^[a-j]$"}}),
    {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER},
    one(
        {"type": "array", "uniqueItems": False, "minContains": 2},
        **{"$defs": {"x": {"if": {}, "then": False}}},
    ),
    one({"anyOf": [{"not": {}}, INTEGER]}),
    one({"oneOf": [INTEGER | {"maximum": 6}, INTEGER | {"exclusiveMinimum": 6}]}),
    {
        "properties": {"a": INTEGER, "b": INTEGER},
        "oneOf": [{"required": [key]} for key in "ab"],
        "type": "object",
    },
]
VALUES = [0, 7, 0.25, -0.25, 1234567890123456789, None, "word", 'END = "</parameter>"', [], ["x"]]
VALUES += [{"k": [True]}, [{"a": []}], [{"a": []}] * 2, [{"a": 1}], "2024-02-29"]


@pytest.mark.parametrize("planner", agent_models.STYLES, indirect=True)
def test_the_grammar_of_a_call_is_its_schema(planner):
    style = planner.engine.template.tool_style.name
    for schema in SCHEMAS:
        (constraint,) = plan(planner, **forced(schema, strict=True)).keywords["logits_processors"]
        kind = jsonschema.Draft202012Validator
        valid = kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid
        for arguments in [{}, *({key: value} for key in "ab" for value in VALUES)]:
            ids = planner.engine.tokenizer.encode(written(style, "f", arguments) + "<|end|>")
            allowed = constraint._matcher.validate_tokens(ids) == len(ids)
            # Without quotes, any value can also be read as the string that spells it.
            spelt = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
            as_text = style in ("qwen3_coder", "glm47") and valid(spelt)
            assert allowed == (valid(arguments) or as_text), (schema, arguments)


@pytest.mark.parametrize("planner", ["qwen3_coder"], indirect=True)
def test_a_schema_that_cannot_be_enforced_is_refused(planner):
    def chain(length, last):
        links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
        return one({"$ref": "#/$defs/d0"}, **{"$defs": links | {f"d{length}": last}})

    assert allows(planner, '{"a": [[]]}', json_schema=chain(90, INTEGER))
    for schema, cause in [
        (chain(1000, INTEGER), "nests over"),
        (chain(1000, {"$ref": "#/$defs/d0"}), "nests over"),
        (one({"const": 1234567890123456789}), "over 2"),
        (one({"oneOf": [INTEGER, INTEGER | {"minimum": 10}]}), "branches overlap"),
        (one({"oneOf": [{"enum": [1, 2]}, {"type": "number"}]}), "branches overlap"),
        (one(HOST), r"the pattern \^\(\?="),
    ]:
        for wanted in ((schema, [], False), (None, forced(schema, strict=True)["tools"], True)):
            with pytest.raises(MTPError, match=cause):
                CallGrammar(lambda _: None, planner.engine.template.tool_style).lark(*wanted, False)


@pytest.mark.parametrize("planner", agent_models.STYLES, indirect=True)
def test_one_odd_tool_does_not_fail_the_request(planner):
    style = planner.engine.template.tool_style.name
    many = {"properties": {str(number): {} for number in range(257)}}
    for schema in (
        one(HOST),
        one({"$ref": "#/nowhere"}),
        one(INTEGER | {"minimum": 2, "maximum": 1}),
        one({"type": "text", "oneOf": 3, "propertyNames": 4}),
        {"type": "array"},
        many,
    ):
        fields = forced(schema)
        fields["tools"].append(READ)
        assert allows(planner, written(style, "f", {"a": "x.y"}), **fields), schema
        assert not allows(planner, written(style, "read", {"path": "too long a path"}), **fields)
    with pytest.raises(MTPError, match="in the strict tool 'f', the pattern"):
        plan(planner, **forced(one(HOST), strict=True))


@pytest.mark.parametrize("planner", agent_models.STYLES, indirect=True)
def test_a_strict_call_that_breaks_what_no_grammar_holds_is_not_complete(planner):
    numbers = {"type": "array", "uniqueItems": True, "items": {"multipleOf": 0.01}}
    for schema, good, bad in ((HOST, "x.y", "X"), (numbers, [0.07, 1], [1, 1])):
        for value in (good, bad):
            reply = plan(planner, tools=forced(one(schema), strict=True)["tools"]).reply
            reply.add(written(planner.engine.template.tool_style.name, "f", {"a": value}), "stop")
            assert (reply.calls, reply.incomplete) == (value == good, value == bad)


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    file: Path = Path()


class Twig(pydantic.BaseModel):
    kind: Literal["twig"] = "twig"
    tip: Annotated["Leaf | Twig", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize("planner", ["json_tools"], indirect=True)
def test_a_recursive_union_from_pydantic_must_name_its_kind(planner):
    fields = {"json_schema": Twig.model_json_schema()}
    tree = Twig(tip=Twig(tip=Leaf())).model_dump(mode="json")
    assert allows(planner, json.dumps(tree), **fields)
    assert not allows(planner, '{"kind": "twig", "tip": {"tip": {}}}', **fields)


@pytest.mark.parametrize("planner", ["json_tools"], indirect=True)
def test_drafts_do_not_change_a_constrained_reply_that_opens_its_own_reasoning(planner):
    schema = {
        "type": "array",
        "items": {"type": "string", "maxLength": 20},
        "minItems": 2,
        "maxItems": 2,
    }
    fields = {
        "json_schema": schema,
        "reasoning_effort": None,
        "temperature": 1,
        "logit_bias": {THINK: 12, END_THINK: 12},
    }
    drafted, plain = (answer(planner, model=model, **fields) for model in ("drafts", "plain"))
    assert drafted == plain and drafted["message"]["reasoning_content"]
    jsonschema.validate(json.loads(drafted["message"]["content"]), schema)


@pytest.mark.parametrize("planner", ["json_tools"], indirect=True)
def test_what_a_grammar_forces_is_drafted_and_accepted(planner):
    keys = {f"property_{name}": {"type": "boolean"} for name in ("one", "two", "three")}
    schema = {"properties": keys, "required": [*keys], "additionalProperties": False}
    fields = {"json_schema": schema | {"type": "object"}}
    drafted, plain = (completion(planner, depth=depth, **fields) for depth in (15, 0))
    assert drafted["choices"] == plain["choices"]
    assert [*json.loads(plain["choices"][0]["message"]["content"])] == [*keys]
    assert drafted["timings"]["draft_n_accepted"] > 0.75 * drafted["usage"]["completion_tokens"]


@pytest.mark.parametrize("planner", ["none"], indirect=True)
def test_a_template_without_tools_is_told_of_them_in_words(planner):
    call = {"function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}}
    turns = [{"role": "system", "content": "Rules."}, user("Hi")]
    turns += [{"role": "assistant", "content": None, "tool_calls": [call] * 2}]
    turns += [{"role": "tool", "content": result} for result in ("one", "two")]
    text = planner.engine.tokenizer.decode(plan(planner, messages=turns, tools=[READ]).prompt.ids)
    assert json.dumps(READ["function"]["parameters"]) in text and JSON_CALL in text
    assert (text.count("system"), text.count("user"), text.count("<tool_response>")) == (1, 2, 2)


def test_a_presets_schema_is_a_default(planner):
    for fields, text in [({}, "7"), ({"json_schema": {"const": 8}}, "8")]:
        made = plan(planner, model="seven", **fields)
        responses = planner.engine.generate(made.prompt, made.keywords)
        assert "".join(response.text for response in responses).strip() == text
