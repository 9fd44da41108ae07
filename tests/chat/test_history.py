"""Any history reaches the model whole and in order, whatever its template refuses or skips."""

import enum
import json
import random
import re
from typing import Annotated, Literal

import agent_models
import mlx_lm
import pydantic
import pytest
import tiny
from agent_models import READ, user

from mlx_mtp.chat import IMAGE_MARK, Template
from mlx_mtp.engine import TooLong
from mlx_mtp.server.protocols import ChatCompletions, Messages

PARTS = {
    "check": "",
    "tools": "{{ tools | tojson if tools }}",
    "shown": "true",
    "text": "{{ m.content }}",
    "calls": "m.tool_calls",
    "arguments": "{{ tool_call.arguments | tojson }}",
}
LAYOUT = (
    "%(tools)s{%% for m in messages %%}%(check)s{%% if %(shown)s %%}<|start|>{{ m.role }} %(text)s"
    "{%% for c in %(calls)s %%}{%% set tool_call = c.function %%}"
    "<tool_call>{{ tool_call.name }} %(arguments)s{%% endfor %%}<|end|>{%% endif %%}{%% endfor %%}"
)


def refuses(condition):
    return {"check": f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"}


SAID = "messages[:loop.index] | rejectattr('tool_calls') | rejectattr('role', 'in', 'tool system')"
QUIRKS = {
    "none": {},
    "needs a question": refuses("'user' not in messages | map(attribute='role')"),
    "system only first": refuses("m.role == 'system' and not loop.first"),
    "no system": refuses("m.role == 'system'"),
    "strict turns": refuses(
        "(m.role == 'system' and not loop.first) or (m.role in ('user', 'assistant') "
        "and not m.tool_calls and (m.role == 'user') != "
        f"({SAID} | list | length is odd))"
    ),
    "ids of nine": refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
    "no empty reply": refuses("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "last system wins": {
        "shown": "m.role != 'system' or "
        "'system' not in messages[loop.index:] | map(attribute='role')"
    },
    "system only before a question": {"shown": "m.role != 'system' or messages[-1].role == 'user'"},
    "tools beside the question": {
        "tools": "",
        "text": "{{ tools | tojson if m.role == 'user' }}{{ m.content }}",
    },
    "text or calls": {"text": "{{ m.content if not m.tool_calls }}"},
    "first call only": {"calls": "(m.tool_calls or [])[:1]"},
    "arguments as text": {"arguments": "{{ '' + tool_call.arguments }}"},
    "no results": {"shown": "m.role != 'tool'"},
    "no tools": {"tools": ""},
    "cuts at the reasoning's end": {"text": "{{ m.content.split('</think>')[-1] }}"},
    "parts only": {"text": "{% for part in m.content %}{{ part.text }}{% endfor %}"},
}


@pytest.fixture(scope="module")
def quirky(tmp_path_factory):
    folder = agent_models.write(tmp_path_factory.mktemp("agent"), "json_tools", tiny.write_llama)
    tokenizer = mlx_lm.utils.load_tokenizer(folder)

    def make(context=None, **parts):
        tokenizer.chat_template = LAYOUT % (PARTS | parts)
        template = Template(tokenizer, context)
        return lambda messages, tools=(): tokenizer.decode(
            template.chat(messages, [*tools], {}).ids
        )

    make.tokenizer = tokenizer
    return make


def calling(*calls, content=""):
    made = [{"id": i, "function": {"name": name, "arguments": {"a": i}}} for i, name in calls]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(content, call_id=None, **more):
    return {"role": "tool", "content": content, "tool_call_id": call_id} | more


def random_history(draw):
    """Its texts are `word1.` and so on, and the result of the call `ask1.` is `answer1.`"""
    numbers, messages = iter(range(99)), []
    for _ in range(draw.randint(1, 6)):
        word = f"word{next(numbers)}."
        text = draw.choice([word, word, "", f"{word} </think> word{next(numbers)}."])
        role = draw.choice(["system", "user", "assistant", "tool", "calls", "calls"])
        if role != "calls":
            messages.append(result(text, "gone") | {"role": role})
            continue
        asked = [next(numbers) for _ in range(draw.randint(1, 3))]
        after = [result(f"answer{n}.", f"ask{n}.") for n in asked] + [user(word)]
        messages.append(calling(*((f"ask{n}.", "read") for n in asked), content=text))
        messages += draw.sample(after, draw.randint(0, len(after)))
    return messages


@pytest.mark.parametrize("quirk", QUIRKS)
def test_nothing_is_refused_lost_or_swapped(quirky, quirk):
    prompt, draw = quirky(**QUIRKS[quirk]), random.Random(quirk)
    for _ in range(25):
        messages = random_history(draw)
        text, sent = prompt(messages, [READ]), json.dumps(messages)
        assert "maxLength" in text
        assert set(re.findall(r"word\d+\.", text)) == set(re.findall(r"word\d+\.", sent))
        asked = re.findall(r'"a": "ask(\d+)\."', text)
        assert asked == re.findall(r'"a": "ask(\d+)\."', sent)
        answers = [f"answer{n}." if f"answer{n}." in sent else "[no result]" for n in asked]
        assert re.findall(r"answer\d+\.|\[no result]", text) == answers


@pytest.mark.parametrize("quirk", ["none", "ids of nine", "strict turns", "system only first"])
def test_a_history_gets_no_repair_that_it_does_not_need(quirky, quirk):
    prompt = quirky(**QUIRKS[quirk])
    messages = [{"role": "system", "content": "Rules."}, user("Hi")]
    messages += [calling(("a" * 9, "f"), ("b" * 9, "g"), content="Looking.")]
    messages += [result("one", "a" * 9), result("two", "b" * 9)]
    expected = quirky.tokenizer.apply_chat_template(messages, tools=[READ], tokenize=False)
    assert prompt(messages, [READ]) == expected
    if quirk == "strict turns":
        split = [messages[0], user("H"), user("i"), *messages[2:]]
        assert prompt(split, [READ]) == expected.replace("Hi", "H\n\ni")


@pytest.mark.parametrize(
    "turns",
    [
        [calling((None, "f"), (None, "g")), result("1"), result("2")],
        [calling((None, "f"), (None, "g")), result("2", name="g"), result("1", name="f")],
        [calling(("same", "f"), ("same", "g")), result("1", "same"), result("2", "same")],
        [calling(("a", "f")), calling(("b", "g")), result("2", "b"), result("1", "a")],
        [calling(("a", "f")), result("1", "a"), calling(("a", "g")), result("2", "a")],
    ],
)
def test_a_template_that_looks_up_ids_finds_each_results_call(quirky, turns):
    lookup = "{% for o in messages %}{% for c in o.tool_calls if c.id == m.tool_call_id %}"
    prompt = quirky(text=lookup + "{{ c.function.name }}={% endfor %}{% endfor %}{{ m.content }}")
    assert re.findall(r"tool (\S+?)<", prompt([user("Hi"), *turns])) == ["f=1", "g=2"]


@pytest.mark.parametrize("inline", ["<think>So.</think>", "So.\n</think>\n\n"])
def test_reasoning_that_comes_back_inside_the_text_is_still_reasoning(quirky, inline):
    prompt = quirky(**QUIRKS["cuts at the reasoning's end"])
    text = prompt([user("Hi"), {"role": "assistant", "content": f"{inline}A </think>."}, user("b")])
    assert "So." not in text and "A </think>." in text


def test_an_image_that_the_template_skips_in_a_result_follows_it(quirky):
    parts = "{% for p in m.content %}{{ p.text or ('<image>' if m.role == 'user') }}{% endfor %}"
    prompt = quirky(
        text="{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    text = prompt([user("Hi"), calling(("a", "f")), result(f"Seen{IMAGE_MARK}", "a")])
    assert text.endswith("tool Seen[image]<|end|><|start|>user <image><|end|>")


class Colour(enum.Enum):
    RED = "crimson"


class Boat(pydantic.BaseModel):
    """Something afloat."""

    kind: Literal["boat"]
    masts: Literal[17, 19]
    towed: list["Boat"] = []


class Raft(pydantic.BaseModel):
    kind: Literal["raft"]
    logs: int = pydantic.Field(le=77)


class Trip(pydantic.BaseModel):
    by: Boat | None = pydantic.Field(description="The vessel.")
    paint: Colour
    escort: Annotated[Boat | Raft, pydantic.Field(discriminator="kind")]
    fares: dict[str, Annotated[str, pydantic.Field(pattern="^coins")]]


def test_a_template_that_shows_only_basic_keywords_shows_the_whole_schema(quirky):
    prompt = quirky(
        tools="{% macro show(s) %}{{ s.type }}{{ '?' if s.nullable }} {{ s.description }}"
        "{{ s.enum if s.type == 'string' }}{{ show(s['items']) if s.type == 'array' }}"
        "{% for k, v in (s.properties or {}).items() %}({{ k }}: {{ show(v) }}){% endfor %}"
        "{% endmacro %}{% for t in tools or [] %}{{ t.function.name }} "
        "{{ t.function.description }}{{ show(t.function.parameters) }}{% endfor %}"
    )
    function = {"name": "go", "parameters": Trip.model_json_schema()}
    text = prompt([user("Hi")], [{"type": "function", "function": function}])
    assert "(by: object? The vessel.\nSomething afloat." in text and "(towed: array" in text
    assert '(masts: integer {"enum": [17, 19]})' in text
    assert all(word in text for word in ("['crimson']", "logs", "77", "^coins"))
    assert "(path: string" in prompt([user("Hi")], [READ])


def test_a_huge_text_is_tokenised_only_until_it_passes_the_context(quirky, monkeypatch):
    prompt, backend = quirky(context=2**16), quirky.tokenizer._tokenizer
    lengths, encode = [], backend.encode
    monkeypatch.setattr(backend, "encode", lambda t, **k: lengths.append(len(t)) or encode(t, **k))
    with pytest.raises(TooLong, match="over 65,536 tokens"):
        prompt([user("Hi"), calling(("a", "f")), result("a b " * 2**18 + "c", "a")])
    assert 2**16 < sum(lengths) < 2**17


def read(protocol, **fields):
    return protocol(json.dumps(fields).encode()).request.messages


@pytest.mark.parametrize("gap", ["\n", "\r\n\r\n", "", " "])
def test_only_the_billing_header_leaves_a_system_prompt(gap):
    text = f"x-anthropic-billing-header: cc_version=2.1; cch=4f;{gap}Be brief; be kind.\nThanks."
    expected = [{"role": "system", "content": "Be brief; be kind.\nThanks."}, user("Hi")]
    assert read(Messages, system=text, messages=[user("Hi")]) == expected
    for protocol in (Messages, ChatCompletions):
        turns = [{"role": "system", "content": text}, user("Hi")]
        assert read(protocol, messages=turns) == expected


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        (
            Messages,
            user(
                [
                    {
                        "type": "tool_result",
                        "content": [{"type": "tool_reference", "tool_name": "boats"}],
                    }
                ]
            ),
        ),
        (Messages, {"role": "assistant", "content": [{"type": "compaction", "content": "boats"}]}),
        (ChatCompletions, {"role": "assistant", "refusal": "boats"}),
        (ChatCompletions, {"role": "assistant", "function_call": {"name": "boats"}}),
    ],
)
def test_rarer_parts_of_a_message_are_read(quirky, protocol, message):
    assert "boats" in quirky()(read(protocol, messages=[message, user("Hi")]))
