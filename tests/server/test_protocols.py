"""The real `openai` and `anthropic` clients on Responses and Messages, whole and streamed."""

import json
from typing import Literal

import agent_models
import anthropic
import openai
import pydantic
import pytest
from agent_models import ARGUMENTS, READ, XML_CALL, user, written
from openai.types.responses import Response, ResponseStreamEvent
from served import FAIL, say, serving

from mlx_mtp.server.failures import Failure
from mlx_mtp.server.protocols.responses import store

CALLING = say(f"Hm.\n</think>\n\nLooking.{XML_CALL}")
DONE = say("So.\n</think>\n\nDone.")
SCHEMA = READ["function"]["parameters"]
FUNCTION = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
TOOL = {"name": "read", "input_schema": SCHEMA}
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
PLAIN = {"reasoning": {"effort": "none"}}
PATCH = '*** Begin\n+END = "</parameter>"\t\\ é🦊\n'
STREAMED = pytest.mark.parametrize("stream", [False, True])


class Answer(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    fine: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = agent_models.write(tmp_path_factory.mktemp("agent"), "qwen3_coder")
    # Like Qwen3.8's, this template refuses the efforts that it does not know.
    check = "{% if reasoning_effort not in (undefined, 'low', 'xhigh') %}{{ 1 / 0 }}{% endif %}"
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (file := folder / "own.jinja").write_text(check + template)
    flags = "--chat-template", file, "--api-key", "secret", "--allowed-origins", "http://a,http://b"
    with serving(folder, *flags, "--prompt-cache-bytes", "1GB", key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def claude(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{server.port}"
    return anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0, http_client=direct)


def message(claude, stream, messages, **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    fields = {"model": "any", "max_tokens": 300, "messages": messages} | fields
    if not stream:
        return anthropic.types.Message.model_validate(claude.messages.create(**fields).to_dict())
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()


def response(server, stream, given, **fields):
    """A stream is also checked against its own deltas."""
    made = server.client.responses.create(model="any", input=given, stream=stream, **fields)
    if not stream:
        return Response.model_validate(made.to_dict())
    events = [*made]
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == [*range(len(events))]
    for item in (whole := events[-1].response).output:
        text = "".join(e.delta for e in events if e.type.endswith("delta") and e.item_id == item.id)
        own = item.content[0].text if hasattr(item, "content") else None
        assert text == (own or getattr(item, "arguments", None) or item.input)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == [i for i in whole.output if i.status == "completed" or hasattr(i, "content")]
    return whole


EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@STREAMED
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_an_anthropic_agents_loop_reuses_each_turn(claude, stream, display):
    def system(turn):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"}
        return [header, {"type": "text", "text": f"{stream}{display}"}]

    fields = {"tools": [TOOL], "thinking": THINKS["thinking"] | {"display": display}}
    first = message(claude, stream, CALLING, system=system(1), **fields)
    thinking, text, call = first.content
    assert thinking.thinking == ("Hm." if display == "summarized" else "")
    assert (text.text, call.name, call.input) == ("Looking.", "read", ARGUMENTS)
    assert first.stop_reason == "tool_use"
    counted = claude.messages.count_tokens(
        model="any", messages=[user(CALLING)], system=system(1), **fields
    )
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": DONE}
    turns = [user(CALLING), {"role": "assistant", "content": first.content}, user([result])]
    second = message(claude, stream, turns, system=system(2), **fields)
    assert (second.content[-1].text, second.stop_reason) == ("Done.", "end_turn")
    assert (
        second.usage.cache_read_input_tokens >= counted.input_tokens + first.usage.output_tokens - 1
    )


@STREAMED
def test_anthropics_stop_reasons(claude, stream):
    stopped = message(claude, stream, say("  one. two"), stop_sequences=[". "])
    assert [block.text for block in stopped.content] == ["  one"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ". ")
    cut = message(claude, stream, say(XML_CALL), tools=[TOOL], max_tokens=37)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_anthropics_forced_calls_and_structured_output(server, claude):
    tools = [{"name": "other", "input_schema": {}}, TOOL, {"type": "web_search_20250305"}]
    forced = message(claude, False, "Hi", tools=tools, tool_choice={"type": "tool", "name": "read"})
    assert [(block.name, "path" in block.input) for block in forced.content] == [("read", True)]
    server.wait_for("Left out .*web_search_20250305")
    parsed = claude.messages.parse(
        model="any", max_tokens=99, messages=[user("Hi")], output_format=Answer
    )
    assert isinstance(parsed.parsed_output, Answer)


def test_anthropics_errors_have_its_shape_and_are_logged(server, claude):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content, words in (
        ([image], "no vision tower"),
        ("a" * 5000, "prompt is too long"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
            message(claude, False, [user(content)])
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        assert refusal.value.body["type"] == "error"
    server.wait_for("POST /v1/messages: 400, this model has no vision tower")
    with pytest.raises(anthropic.AuthenticationError, match="API key") as refusal:
        claude.with_options(api_key="wrong").models.list()
    assert refusal.value.body["type"] == "error"
    with pytest.raises(anthropic.APIStatusError, match="division by zero"):
        message(claude, True, FAIL)
    # An image that a tool returned comes back with every turn, so it must not end the conversation.
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    assert message(claude, False, [user(say("ok")), user([result])]).content[0].text == "ok"


@STREAMED
@pytest.mark.parametrize("history", ["items", "encrypted", "references", "previous"])
def test_a_responses_agents_loop_reuses_each_turn(server, stream, history):
    fields = {"tools": [FUNCTION], "instructions": f"{stream}{history}"}
    first = response(server, stream, CALLING, **fields)
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "Looking.")
    assert (call.name, json.loads(call.arguments)) == ("read", ARGUMENTS)
    count = server.client.responses.input_tokens.count(input=CALLING, **fields)
    assert count.input_tokens == first.usage.input_tokens
    items = [item.to_dict() for item in first.output]
    del items[0]["content" if history == "encrypted" else "encrypted_content"]
    if history == "references":
        items = [{"type": "item_reference", "id": item["id"]} for item in items]
    turns = [user(CALLING), *items]
    if history == "previous":
        turns, fields["previous_response_id"] = [], first.id
    turns.append({"type": "function_call_output", "call_id": call.call_id, "output": DONE})
    second = response(server, stream, turns, **fields)
    assert (second.output_text, second.status) == ("Done.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@STREAMED
def test_namespaced_and_custom_tools(server, stream):
    patch = {"type": "custom", "name": "patch"}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [FUNCTION, patch]}]
    calls = written("qwen3_coder", "files__read", ARGUMENTS)
    calls += written("qwen3_coder", "files__patch", {"input": PATCH})
    fields = {"tools": [*tools, {"type": "web_search"}], **PLAIN}
    first = response(server, stream, say(calls), **fields)
    read, custom = first.output
    assert (read.namespace, read.name, json.loads(read.arguments)) == ("files", "read", ARGUMENTS)
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": say("ok")}
    second = response(server, stream, [result], previous_response_id=first.id, **fields)
    assert second.output_text == "ok"
    cut = response(
        server, stream, say(calls), max_output_tokens=first.usage.output_tokens - 35, **fields
    )
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_responses_structured_output_and_log_probabilities(server):
    fields = {"model": "any", "input": "Hi", "text_format": Answer, "top_logprobs": 1, **PLAIN}
    with server.client.responses.stream(**fields) as events:
        made = events.get_final_response()
    assert isinstance(made.output_parsed, Answer)
    assert "".join(entry.token for entry in made.output[0].content[0].logprobs) == made.output_text


def test_responses_are_kept_only_when_asked_and_within_the_bound(server, monkeypatch):
    kept, unkept = (response(server, False, say("a"), store=s, **PLAIN) for s in (True, False))
    assert server.client.responses.retrieve(kept.id).output_text == "a"
    server.client.responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            response(server, False, "b", previous_response_id=gone.id)
    monkeypatch.setattr(store, "MAX_BYTES", 250)
    small = store.Store()
    for name in "abc":
        small.add({"id": name, "output": []}, [user("x" * 50)])
    assert small.retrieve("b") and small.retrieve("c")
    with pytest.raises(Failure):
        small.retrieve("a")


@pytest.mark.parametrize(
    "fields",
    [
        {"background": True},
        {"conversation": "conv_1"},
        {"tool_choice": {"type": "web_search"}},
        {"text": {"verbosity": "low"}},
        {"input": [user([{"type": "input_image", "image_url": "data:,"}])]},
        {"input": [{"type": "compaction", "encrypted_content": "a"}]},
        {"tools": [FUNCTION, FUNCTION]},
    ],
)
def test_what_responses_cannot_honour_is_named(server, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(**{"model": "any", "input": "Hi"} | fields)
    assert refusal.value.param.startswith(*fields)


def test_a_responses_stream_that_fails_says_so(server):
    *_, last = server.client.responses.create(model="any", input=FAIL, stream=True)
    assert last.type == "response.failed" and "division by zero" in last.response.error.message
    server.wait_for("POST /v1/responses: 500, .*division by zero")


def test_chat_takes_custom_tools_and_allowed_tools(server):
    tools, plain = (
        [READ, {"type": "custom", "custom": {"name": "patch"}}],
        {"reasoning_effort": "none"},
    )
    order = say(written("qwen3_coder", "patch", {"input": PATCH}))
    said = server.chat(order, tools=tools, **plain).choices[0].message
    assert said.tool_calls[0].custom.input == PATCH
    turns = [user(order), said, {"role": "tool", "content": say("ok")}]
    assert server.chat(turns, tools=tools, **plain).choices[0].message.content == "ok"
    only = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "read"}}]}
    eager = {"logit_bias": {agent_models.CALL: 50, ord("p"): 20}, "parallel_tool_calls": False}
    choice = {"type": "allowed_tools", "allowed_tools": only}
    reply = server.chat("Hi", tools=tools, tool_choice=choice, max_tokens=60, **eager, **plain)
    assert reply.choices[0].message.tool_calls[0].function.name == "read"


def test_each_choice_is_the_reply_to_its_own_seed(server):
    fields, prompts = {"max_tokens": 6, "temperature": 2}, ["one", "three"]
    alone = [server.complete(p, seed=s, **fields).choices[0].text for p in prompts for s in (5, 6)]
    whole = server.complete(prompts, n=2, seed=5, **fields)
    assert [choice.text for choice in whole.choices] == alone and len(set(alone)) == 4
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 24)
    fields["reasoning_effort"] = "none"
    with server.client.chat.completions.stream(
        model="", messages=[user("a")], n=2, seed=5, **fields
    ) as events:
        texts = [c.message.content for c in events.until_done().current_completion_snapshot.choices]
    assert texts == [server.chat("a", seed=s, **fields).choices[0].message.content for s in (5, 6)]


def test_a_thinking_budget_closes_the_reasoning(server, claude):
    fields = {"logit_bias": {"q": 100}}
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = message(claude, False, "Hi", max_tokens=10, thinking=thinking, extra_body=fields)
    assert (reply.content[0].thinking, reply.content[1].text) == ("qqqqq", "qqq")
    said = server.chat("Hi", max_tokens=10, extra_body=fields | {"thinking_budget_tokens": 2})
    assert said.choices[0].message.content == "q" * 6


def test_an_effort_that_the_template_refuses_becomes_its_nearest(server):
    def size(effort):
        return server.client.responses.input_tokens.count(input="a", reasoning={"effort": effort})

    assert size("minimal") == size("low") != size("high") == size("xhigh")


def test_a_request_chooses_its_depth(server):
    def drafted(fields):
        return server.complete("Hi", max_tokens=9, extra_body=fields).timings["draft_n"]

    assert drafted({"speculative.n_max": 0}) == drafted({"speculative": {"n_max": 0}}) == 0
    assert 0 < drafted({"num_draft_tokens": 1}) < drafted({"num_draft_tokens": 99})


def test_llama_cpps_tokenizer_routes_and_props(server):
    def post(path, **body):
        return json.loads(server.raw(body, path).text)

    text = "é<|end|>"
    ids = post("/tokenize", content=text)["tokens"]
    assert len(ids) == 3 and post("/detokenize", tokens=ids) == {"content": text}
    assert post("/tokenize", content=text, parse_special=False)["tokens"] == [*text.encode()]
    pieces = post("/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [piece["piece"] for piece in pieces] == ["a", [0xC3], [0xA9]]
    assert "out of range" in post("/detokenize", tokens=[-1])["error"]["message"]
    props = json.loads(server.raw(path="/props", headers={"Origin": "http://b"}).text)
    assert (
        props["default_generation_settings"]["n_ctx"] == 4096 and "xhigh" in props["chat_template"]
    )


def test_too_many_messages_are_refused(server):
    many = [{"role": "user"}] * 20_000
    for path, key in (
        ("chat/completions", "messages"),
        ("messages", "messages"),
        ("responses", "input"),
    ):
        assert "at most 16384" in server.raw({key: many}, f"/v1/{path}").text


def test_a_value_of_any_type_in_any_field_gets_no_server_error(server):
    from mlx_mtp.server.protocols import messages
    from mlx_mtp.server.protocols.responses.input import ResponsesFields

    odd = "x", -2.5, [[]], [{}], [{"type": [1]}], {"type": {}}
    for path, kind in (
        ("messages/count_tokens", messages.MessagesFields),
        ("responses/input_tokens", ResponsesFields),
    ):
        for name in kind.__annotations__:
            for value in odd:
                answer = server.raw(
                    {"messages": [user("a")], "input": "a", name: value}, f"/v1/{path}"
                )
                assert answer.status in (200, 400, 404), (name, value, answer.text)
