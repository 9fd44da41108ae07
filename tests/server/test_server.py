"""The real `openai` client against a server process, on a hybrid with Qwen3.5's template style."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Literal

import agent_models
import mlx.core as mx
import mlx_lm
import numpy as np
import openai
import pydantic
import pytest
from agent_models import ARGUMENTS, END_THINK, READ, XML_CALL, user
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scripted import run_mlx_lm
from served import FAIL, OVERFLOW, SLOW, say, serving

PLAIN = {"reasoning_effort": "none"}
COLD = {"extra_body": {"cache_prompt": False}}
ENDLESS = {"max_tokens": 5000, "temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    return agent_models.write(folder, "qwen3_coder", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = "--alias", "tiny/qwen", "--depth", 3, "--prefill-step-size", 64
    with serving(checkpoint, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def reference(checkpoint):
    return mlx_lm.load(str(checkpoint))


def said(message):
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
    return getattr(message, "reasoning_content", None), message.content or None, calls


def streamed(server, messages, **fields):
    """Joined by the client's own accumulator."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(messages, stream=True, **fields):
        ChatCompletionChunk.model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def test_it_lists_its_model_and_loads_no_other(server, llama_folder):
    assert json.loads(server.raw(path="/health").text) == {"status": "ok"}
    assert [model.id for model in server.client.models.list()] == ["tiny/qwen"]
    assert server.client.models.retrieve("tiny/qwen").meta == {"n_ctx": 8192}
    own, other = (server.complete("Hi", max_tokens=9, model=m) for m in ("x", str(llama_folder)))
    assert (other.model, other.choices[0].text) == ("tiny/qwen", own.choices[0].text)


def test_a_chat_reply_is_mlx_lms(server, reference):
    prompt = reference[1].apply_chat_template(
        [user("Hello")], add_generation_prompt=True, enable_thinking=False
    )
    expected = run_mlx_lm(reference, 30, prompt)
    harmless = {"store": True, "metadata": {"a": "b"}, "user": "u", "n": 1, "stop": None}
    whole = server.chat("Hello", max_completion_tokens=30, **PLAIN, **harmless)
    ChatCompletion.model_validate(whole.to_dict())
    usage = {"stream_options": {"include_usage": True}}
    for reply in (whole, streamed(server, "Hello", max_tokens=30, **PLAIN, **usage)):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 30)
    assert 0 < whole.timings["draft_n_accepted"] < whole.timings["draft_n"]
    assert whole.timings["predicted_n"] == 30 and whole.timings["predicted_per_second"] > 0


def test_a_completion_has_mlx_lms_text_and_log_probabilities(server, reference):
    expected = run_mlx_lm(reference, 12, "Sphinx")
    (choice,) = server.complete("Sphinx", max_tokens=12, logprobs=2).choices
    assert choice.text == "".join(choice.logprobs.tokens) == expected.text
    assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs.max(1), abs=1e-3)
    seconds = [min(top.values()) for top in choice.logprobs.top_logprobs]
    assert seconds == pytest.approx([sorted(row)[-2] for row in expected.logprobs], abs=1e-3)
    chunks = server.complete([list(b"Sphinx")], max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    (stopped,) = server.complete(["Sphinx"], max_tokens=12, stop=expected.text[5:8]).choices
    assert (stopped.text, stopped.finish_reason) == (
        expected.text.split(expected.text[5:8])[0],
        "stop",
    )


def test_a_model_that_cannot_fill_a_gap_says_so(server):
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle tokens"):
        server.complete("a", suffix="b")
    assert server.raw({"input_prefix": "a", "input_suffix": ""}, "/infill").status == 400


def test_a_completion_keeps_its_first_space(server):
    assert server.complete(say("  x = 1")).choices[0].text == "  x = 1"


def test_chat_log_probabilities_spell_the_reply(server):
    fields = {"logprobs": True, "top_logprobs": 3, **PLAIN}
    for reply in (server.chat(say("é🦊"), **fields), streamed(server, say("é🦊"), **fields)):
        entries = reply.choices[0].logprobs.content
        assert bytes(b for entry in entries for b in entry.bytes).decode() == "é🦊"
        assert reply.choices[0].message.content == "é🦊"
        assert [top.logprob for top in entries[0].top_logprobs] == [0, -9999, -9999]


@pytest.mark.parametrize("kind", ["presence", "frequency", "repetition"])
def test_penalties_over_a_window_are_mlx_lms(server, reference, kind):
    fields = {f"{kind}_penalty": 1.9, f"{kind}_context_size": 25}
    processors = mlx_lm.sample_utils.make_logits_processors(**fields)
    prompt = run_mlx_lm(reference, 20, "a").text
    expected = run_mlx_lm(reference, 20, prompt + "a", logits_processors=processors).text
    reply = server.complete(prompt + "a", max_tokens=20, extra_body=fields)
    assert reply.choices[0].text == expected != run_mlx_lm(reference, 20, prompt + "a").text


@pytest.mark.parametrize("kind", ["presence", "frequency"])
def test_openais_penalties_count_the_whole_reply_and_none_of_the_prompt(server, reference, kind):
    prompt = run_mlx_lm(reference, 20, "a").text + "a"

    def by_openais_formula(tokens, logits):
        counts = np.bincount(np.array(tokens)[len(prompt) :], minlength=logits.shape[-1])
        return logits - 2 * mx.array(counts if kind == "frequency" else counts > 0)

    expected = run_mlx_lm(reference, 60, prompt, logits_processors=[by_openais_formula]).text
    reply = server.complete(prompt, max_tokens=60, **{f"{kind}_penalty": 2})
    assert reply.choices[0].text == expected and reply.timings["draft_n_accepted"] > 0


def test_a_seed_repeats_a_reply_and_nothing_else_does(server):
    seeds = [1, 2, 3, None, None, 2**32 - 1, 2**32 - 1, 1]
    texts = [
        server.complete("a", max_tokens=30, temperature=1.5, seed=s).choices[0].text for s in seeds
    ]
    assert texts[0] == texts[-1] and len(set(texts)) == 7


def test_reasoning_content_and_calls_come_apart_streamed_or_not(server):
    call = "<tool_call>\n<function=read>\n</function>\n</tool_call>"
    order = say(f"Let me look.\n</think>\n\nReading.\n\n{call}\n{call}")
    for ask in (server.chat, lambda *a, **k: streamed(server, *a, **k)):
        (choice,) = ask(order, tools=[READ], parallel_tool_calls=True).choices
        assert said(choice.message) == ("Let me look.", "Reading.", [("read", {})] * 2)
        assert choice.finish_reason == "tool_calls"
        assert len({call.id for call in choice.message.tool_calls}) == 2
    (choice,) = server.chat(order, tools=[READ], parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_an_agents_loop_reuses_each_turn(server, reference):
    messages = [
        {"role": "system", "content": "Be an agent. " * 24},
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        user([{"type": "text", "text": say(f"Hm.\n</think>\n\n{XML_CALL}")}]),
    ]
    first = server.chat(messages, tools=[READ])
    message = first.choices[0].message
    assert said(message) == ("Hm.", None, [("read", ARGUMENTS)])
    assert message.content is None and first.usage.completion_tokens_details.reasoning_tokens == 5
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id}
    messages += [message, result | {"content": say("So.\n</think>\n\nDone.")}]
    second = server.chat(messages, tools=[READ])
    assert said(second.choices[0].message) == ("So.", "Done.", [])
    assert cached(second) >= first.usage.total_tokens - 1
    messages += [
        second.choices[0].message,
        {"role": "developer", "content": "Go on."},
        user(say("")),
    ]
    assert cached(server.chat(messages, tools=[READ])) >= first.usage.prompt_tokens - 4


def test_edits_and_other_conversations_are_warm_and_equal_to_cold(server):
    system, fields = {"role": "system", "content": "0123456789" * 30}, {"max_tokens": 12, **PLAIN}
    first = [system, user("one " * 9)]
    reply = server.chat(first, **fields)
    second = [*first, reply.choices[0].message, user("two " * 9)]
    for messages, shared in [
        ([system, user("another " * 5)], 305),
        (second, reply.usage.prompt_tokens - 6),
        ([*second[:-1], user("edited")], reply.usage.prompt_tokens + 12),
    ]:
        warm, cold = server.chat(messages, **fields), server.chat(messages, **fields, **COLD)
        assert said(warm.choices[0].message) == said(cold.choices[0].message)
        assert warm.timings["cache_n"] == cached(warm) >= shared and cached(cold) == 0


def test_echo_scores_every_token_of_a_prompt_as_mlx_lm_does(server, reference):
    text = "Sphinx of black quartz, judge my vow. " * 4
    ids = reference[1].encode(text)
    logits = reference[0](mx.array([ids]))[0]
    rows = np.array(logits - mx.logsumexp(logits, -1, keepdims=True))
    server.complete(text, max_tokens=1)  # what the prefix cache holds must be scored too
    given = {"echo": True, "logprobs": 1, "logit_bias": {"<|end|>": 99}}
    reply = server.complete([ids, ids[:100], ids[:1]], max_tokens=1, **given)
    for choice, size in zip(reply.choices, (len(ids), 100, 1), strict=True):
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert choice.text == text[:size] and scores[0] is tops[0] is None
        assert scores[1:-1] == pytest.approx(rows[range(size - 1), ids[1:size]], abs=1e-3)
        best = [max(top.values()) for top in tops[1:-1]]
        assert best == pytest.approx(rows[: size - 1].max(1), abs=1e-3)
    only = server.complete(text, max_tokens=0, echo=True, logprobs=0)
    assert only.choices[0].text == "".join(only.choices[0].logprobs.tokens) == text
    assert only.usage.completion_tokens == 0
    chunks = server.complete("Hi", max_tokens=3, echo=True, stream=True)
    plain = server.complete("Hi", max_tokens=3).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hi" + plain


def test_template_arguments_reach_the_template(server):
    def size(**fields):
        return server.chat("Hi", max_tokens=1, **fields).usage.prompt_tokens

    off = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    assert size(**off) == size(**PLAIN) == size() + 3
    assert size(extra_body={"reasoning_budget_tokens": 0}) == size(**off)
    for spelling in ({"enable_thinking": False}, {"thinking": {"type": "disabled"}}):
        assert size(extra_body=spelling) == size(**off)
    assert size(extra_body={"reasoning": {"effort": "high"}}) == size(reasoning_effort="high")
    assert size(reasoning_effort="high") == size() + len("high")


def test_a_last_assistant_message_is_continued(server):
    messages = [user(say(" there")), {"role": "assistant", "content": "Hello"}]
    assert said(server.chat(messages).choices[0].message) == (None, " there", [])


class Answer(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    note: str = pydantic.Field(min_length=20, max_length=30)
    marks: list[bool] = pydantic.Field(max_length=2)


def test_a_response_format_holds_after_the_reasoning_with_drafts_on(server):
    reply = server.client.chat.completions.parse(
        model="any",
        messages=[user("Hi")],
        response_format=Answer,
        logit_bias={str(END_THINK): 12},
        temperature=1,
        seed=1,
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)
    assert reply.choices[0].message.reasoning_content and reply.timings["draft_n_accepted"] > 0


def test_tool_choice_forces_and_forbids(server):
    other, eager = agent_models.tool("other"), {"logit_bias": {str(agent_models.CALL): 100}}
    named = {"type": "function", "function": {"name": "read"}}
    (choice,) = streamed(server, "Hi", tools=[other, READ], tool_choice=named, **PLAIN).choices
    ((name, arguments),) = said(choice.message)[2]
    assert (name, choice.finish_reason) == ("read", "tool_calls") and "path" in arguments
    for tool_choice in ("none", "auto"):
        reply = server.chat(
            "Hi", tools=[READ], tool_choice=tool_choice, max_tokens=3, **eager, **PLAIN
        )
        assert ("<tool_call>" in reply.choices[0].message.content) == (tool_choice == "auto")


def test_a_stop_string_ends_only_the_answer_which_keeps_its_indent(server):
    order = say("Question: why?\n</think>\n\n    total += 1\nQuestion: more")
    for ask in (server.chat, lambda *a, **k: streamed(server, *a, **k)):
        (choice,) = ask(order, stop=["Question:"]).choices
        assert said(choice.message) == ("Question: why?", "    total += 1\n", [])
        assert choice.finish_reason == "stop"
    assert server.chat(say("    x"), **PLAIN).choices[0].message.content == "    x"


def test_a_call_that_the_model_breaks_off_is_no_success(server):
    (choice,) = server.chat(say(XML_CALL[:47]), tools=[READ], **PLAIN).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == '{"path": "12'


@pytest.mark.parametrize("arguments", ['{"path": "12', "[1]", '{"a": NaN}', '{"a": "\\ud83c"}'])
def test_no_flaw_in_the_history_blocks_a_conversation(server, arguments):
    calls = [{"id": "a", "function": {"name": "read", "arguments": arguments}}]
    result = {"role": "tool", "content": "built \ud83c [cut] \\ud83c \U0001f98a" + say("ok")}
    messages = [user("Hi"), {"role": "assistant", "tool_calls": calls}, result]
    response = server.raw({"messages": messages, **PLAIN})
    assert json.loads(response.text)["choices"][0]["message"]["content"] == "ok"


IMAGE = [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])]
HALF = {"role": "assistant", "content": '{"a":'}
UNIQUE = {"schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("named", "fields"),
    [
        ("no vision tower", {"messages": IMAGE}),
        ("n:", {"n": 200}),
        ("modalities", {"modalities": ["audio"]}),
        ("grammar", {"grammar": 'root ::= "a"'}),
        ("messages", {"messages": []}),
        ("role", {"messages": [{"role": "narrator", "content": "a"}]}),
        ("temperature", {"temperature": "hot"}),
        ("temperature", {"temperature": -3}),
        ("top_p", {"top_p": 95}),
        ("samplers", {"samplers": ["temperature", "top_k"]}),
        ("guided_choice", {"guided_choice": ["a"]}),
        ("structured_outputs", {"structured_outputs": {"regex": "a"}}),
        ("bad_words", {"bad_words": ["a"]}),
        ("adapters", {"adapters": "some/folder"}),
        ("two different schemas", {"json_schema": {"const": 1}, "guided_json": {"const": 2}}),
        ("thinking_budget_tokens", {"thinking_budget_tokens": -2}),
        ("adaptive_target", {"adaptive_target": 0.5}),
        ("add_generation_prompt", {"add_generation_prompt": False}),
        ("enable_thinking", {"chat_template_kwargs": {"enable_thinking": "false"}}),
        ("ignore_eos", {"ignore_eos": True, "json_schema": {}}),
        ("response_format", {"messages": [user("a"), HALF], "json_schema": {}}),
        ("max_tokens", {"max_tokens": 0}),
        ("logit_bias", {"logit_bias": {"999": 1}}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tools.0.type", {"tools": [{"type": "web_search"}]}),
        ("uniqueItems", {"response_format": {"type": "json_schema", "json_schema": UNIQUE}}),
        ("chat_template", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        ("context size", {"messages": [user("a" * 8192)]}),
        ("context size", {"messages": [user("a" * 2**20)]}),
    ],
)
def test_what_cannot_be_honoured_is_named(server, named, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat("Hi", stream=True, extra_body=fields)
    assert named in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"
    assert (refusal.value.code == "context_length_exceeded") == (named == "context size")


def content(server, **fields):
    reply = server.chat("Hi", max_tokens=6, extra_body=PLAIN | fields)
    return reply.choices[0].message.content


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(("stop", "seed", "tools", "tool_choice", "n", "logit_bias", "grammar")),
        {"logit_bias": [], "stop": [None, ""], "response_format": {}, "function_call": "none"},
        {"top_n_sigma": 0, "xtc_threshold": 1, "xtc_probability": 1},
        {"top_k": 2**53, "n_predict": 2**53, "samplers": "edskypmxt", "bad_words": []},
        {"temperature": 99, "top_p": 0},
        {"samplers": ["min_p", "temperature"], "temperature": 9, "min_p": 1, "repeat_penalty": 9},
    ],
)
def test_what_is_greedy_in_llama_cpp_is_greedy_here(server, fields):
    assert content(server, **fields) == content(server)


def test_a_bias_may_come_in_any_of_llama_cpps_forms(server):
    first = content(server)[0]
    for ban in ({ord(first): False}, [[ord(first), False]], [[first, -1e9]]):
        assert first not in content(server, logit_bias=ban)
    assert content(server, logit_bias={"q": 1e9}) == "q" * 6
    assert content(server, logit_bias=[["7", 100]]) == "7" * 6


def test_a_schema_may_stand_beside_its_format_and_an_empty_one_is_an_object(server):
    beside = {"response_format": {"type": "json_object"}, "json_schema": {"const": 7}}
    eager = {"logit_bias": {"[": 100, "{": 50, "7": 50, "}": 20, "<|end|>": 80}}
    assert json.loads(content(server, **beside, **eager)) == 7
    assert content(server, guided_json='{"const": 7}', **eager) == "7"
    assert content(server, json_schema={}, **eager)[0] == "{"


def test_a_tool_without_arguments_may_be_written_with_nulls(server):
    def size(parameters, arguments):
        called = {"function": {"name": "f", "arguments": arguments}}
        messages = [user("a"), {"role": "assistant", "content": None, "tool_calls": [called]}]
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        return server.chat(messages, tools=tools, max_tokens=1).usage.prompt_tokens

    assert size({"properties": None, "required": None}, "null") == size({}, "{}")


def test_a_value_of_any_type_in_any_field_gets_no_server_error(server):
    from mlx_mtp.server.fields import OPTION_FIELDS
    from mlx_mtp.server.protocols.chat_completions import ChatFields

    brief = {"logit_bias": {"<|end|>": 100}}  # for the values that lift the limit
    for name in {*ChatFields.model_fields}.union(*OPTION_FIELDS.values()):
        for value in ("x", 10**30, -2.5, [[]], {"a": [None]}):
            response = server.raw({"messages": [user("a")], "max_tokens": 1, **brief, name: value})
            assert response.status in (200, 400), (name, value, response.text)


def test_four_clients_run_together_and_each_gets_its_own_text(server):
    def fields(seed, count):
        return {
            "max_tokens": count,
            "temperature": seed % 2,
            "seed": seed,
            "extra_body": {"ignore_eos": True},
        }

    prompts = [f"{seed}abc" * (1 + 3 * seed) for seed in range(4)]
    alone = [
        server.complete(p, **fields(seed, 20)).choices[0].text for seed, p in enumerate(prompts)
    ]
    logged = len(server.log.read_text())
    streams = [
        server.complete(p, stream=True, **fields(seed, 5000)) for seed, p in enumerate(prompts)
    ]
    for stream, expected in zip(streams, alone, strict=True):
        text = ""
        while len(text) < len(expected):
            text += next(stream).choices[0].text
        assert text.startswith(expected)
    assert "wrote" not in server.log.read_text()[logged:]  # none has ended, so none had to wait
    for stream in streams:
        stream.close()
    server.wait_for(r"(?s)(cancelled after.*){4}", logged)


def test_sixteen_clients_of_which_a_third_hang_up(server):
    def ask(index, leaves=False):
        prompt = f"{index:02}abc" * (1, 4, 12)[index % 3]
        fields = {"max_tokens": 5000 if leaves else 10, "temperature": index % 2, "seed": index}
        with server.complete(prompt, stream=True, **fields) as chunks:
            return next(chunks) and None if leaves else "".join(c.choices[0].text for c in chunks)

    leaving = [index % 3 == index // 6 for index in range(16)]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16), leaving))
    assert together == [None if leaves else ask(i) for i, leaves in enumerate(leaving)]


def test_two_hundred_requests_at_once_are_all_answered(server):
    """They all wait in the queue, behind four that take minutes."""
    bodies = [{"prompt": SLOW + letter * 8000, "stream": True} for letter in "wxyz"]
    busy = [server.send(body, "/v1/completions").getresponse() for body in bodies]
    with ThreadPoolExecutor(200) as clients:
        replies = [clients.submit(server.complete, "b", max_tokens=1) for _ in range(200)]
        while server.raw(path="/status").text.count('"waiting"') < 200:
            assert not wait(replies, 0.2).done
        for response in busy:
            response.close()
    assert len({reply.result().choices[0].text for reply in replies}) == 1


def test_a_request_with_many_choices_leaves_room_for_others(server):
    logged = len(server.log.read_text())
    body = {"prompt": "a", "stream": True, "n": 9, **ENDLESS}
    with server.send(body, "/v1/completions").getresponse():
        assert server.complete("b", max_tokens=2).usage.completion_tokens == 2
        assert server.log.read_text()[logged:].count("wrote") == 1
    server.wait_for(r"(?s)(cancelled after.*){9}", logged)


def test_a_model_that_overflows_is_the_servers_failure(server):
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.chat(OVERFLOW)
    *_, last = server.client.responses.create(model="", input=OVERFLOW, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    body = {"messages": [user(OVERFLOW)], "stream": True}
    assert '"api_error"' in server.raw(body, "/v1/messages").text


def test_a_number_beyond_a_float_comes_back_as_valid_json(server):
    def strictly(response):
        return json.loads(response.text, parse_constant=pytest.fail)

    body = '{"input": "a", "max_output_tokens": 1, "metadata": {"a": -1e999, "b": "NaN"}}'
    made = strictly(server.raw(body, "/v1/responses"))
    assert made["metadata"] == {"a": -sys.float_info.max, "b": "NaN"}
    assert strictly(server.raw(path=f"/v1/responses/{made['id']}")) == made


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(server, stream):
    alone, logged = server.complete("next", max_tokens=9), len(server.log.read_text())
    connection = server.send({"prompt": "a", "stream": stream, **ENDLESS}, "/v1/completions")
    if stream:
        with connection.getresponse() as response:
            assert response.readline().strip()
    else:
        while '"decode"' not in server.raw(path="/status").text:
            pass
    connection.close()
    assert int(server.wait_for(r"cancelled after (\d+) tokens", logged)[1]) < 1000
    assert server.complete("next", max_tokens=9).choices[0].text == alone.choices[0].text


def test_a_long_prefill_sends_keep_alives_and_outlives_its_client(server):
    prompt, logged = SLOW + "abcdefghij" * 64, len(server.log.read_text())
    connection = server.send({"prompt": prompt, "stream": True}, "/v1/completions")
    with connection.getresponse() as response:
        assert {response.readline() for _ in range(14)} == {b": keep-alive\n", b"\n"}
    connection.close()
    server.wait_for("cancelled after 0 tokens", logged)
    assert cached(server.complete(prompt, max_tokens=1)) in range(64, 640, 64)


def test_an_exception_fails_only_its_own_request(server):
    start = "a sound start " * 10
    with pytest.raises(openai.InternalServerError, match="division by zero"):
        server.complete(start + FAIL)
    with pytest.raises(openai.APIError, match="division by zero"):
        list(server.complete(start + FAIL, stream=True))
    warm, cold = (server.complete(start + "so", max_tokens=12, **more) for more in ({}, COLD))
    assert warm.choices[0].text == cold.choices[0].text and cached(warm) >= 128


def test_by_default_no_page_may_use_it(server):
    for method in ("POST", "OPTIONS"):
        response = server.raw({}, method=method, headers={"Origin": "https://page.example"})
        assert response.status == 403 and not re.search("access-control", str(response.headers))


def test_predicted_outputs(server):
    text = "Pack my box with five dozen liquor jugs, quickly."

    def counts(usage):
        details = usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    def chat(content, **fields):
        prediction = {"type": "content", "content": content}
        return server.chat(say(text), prediction=prediction, **PLAIN, **fields)

    alone, exact = server.chat(say(text), **PLAIN), chat(text)
    assert exact.choices[0].message.content == alone.choices[0].message.content == text
    assert exact.usage.total_tokens == alone.usage.total_tokens
    assert (counts(alone.usage), counts(exact.usage)) == ((0, 0), (len(text), 0))
    assert exact.timings["draft_n_accepted"] > 30 > alone.timings["draft_n_accepted"]
    parts = [{"type": "text", "text": part} for part in (text[:17] + "777", text[21:])]
    *_, last = chat(parts, n=2, stream=True, stream_options={"include_usage": True})
    assert counts(last.usage) == (2 * (len(text) - 4), 2 * 3)
    for bad in (5, [{"type": "image_url"}], "a" * 1_000_001):
        with pytest.raises(openai.BadRequestError, match="prediction"):
            chat(bad)
