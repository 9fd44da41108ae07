"""Image parts, sent by the real `openai` and `anthropic` clients."""

import base64
import json
import socket

import anthropic
import openai
import pytest
from served import serving
from tiny_vision import IMAGE, picture, saved

import mlx_mtp
from mlx_mtp.models import Target
from mlx_mtp.vision import place_images

PNG = saved(picture())
QUESTION = {"type": "text", "text": "What is this?"}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


def encoded(data):
    return base64.b64encode(data).decode()


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def inline(data):
    return url_part(f"data:image/png;base64,{encoded(data)}")


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}


def user(*parts):
    return {"role": "user", "content": [*parts]}


@pytest.fixture(scope="module")
def server(seeing):
    with serving(seeing("qwen3_5")[0]) as running:
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{running.port}"
        running.claude = anthropic.Anthropic(base_url=url, api_key="a", http_client=direct)
        yield running


def chat(server, *messages):
    return server.chat([*messages], max_tokens=10, **GREEDY)


def test_each_protocol_gives_the_text_of_the_api(server, seeing):
    _, model, tokenizer = seeing("qwen3_5")
    prompt = mlx_mtp.encode_chat(tokenizer, [user({"type": "image"}, QUESTION)])
    expected = mlx_mtp.generate(model, tokenizer, prompt, images=[PNG], max_tokens=10)
    tokens = len(place_images(Target(model), prompt, [PNG])[0])

    reply = chat(server, user(inline(PNG), QUESTION))
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected, tokens)
    image = {"type": "input_image", "image_url": inline(PNG)["image_url"]["url"]}
    items = [user(image, QUESTION | {"type": "input_text"})]
    response = server.client.responses.create(input=items, max_output_tokens=10, **GREEDY)
    assert response.output_text == expected
    messages = [user(block(PNG), QUESTION)]
    with server.claude.messages.stream(messages=messages, max_tokens=10, **GREEDY) as stream:
        assert stream.get_final_text() == expected
    assert server.claude.messages.count_tokens(model="a", messages=messages).input_tokens == tokens
    assert json.loads(server.raw(path="/props").text)["modalities"]["vision"]


def test_a_screenshot_from_a_tool_is_seen_and_then_cached(server):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}

    def usage(content, *more):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        messages = [user(QUESTION), {"role": "assistant", "content": [call]}, user(result), *more]
        own = server.claude.messages.create(messages=messages, max_tokens=2, **GREEDY).usage
        return own.input_tokens + own.cache_read_input_tokens, own.cache_read_input_tokens

    (blind, _), (seen, _) = usage([]), usage([block(PNG)])
    assert seen - blind == 2 + 4 * 7  # the brackets, and 56 by 33 pixels in squares of 8
    more = {"role": "assistant", "content": "A"}, user(QUESTION)
    assert usage([block(PNG)], *more)[1] > seen - 20 > usage([block(saved(picture(1)))], *more)[1]


def test_a_flawed_image_in_the_history_becomes_a_note(server):
    def reply(*parts):
        call = {"id": "a", "function": {"name": "look"}}
        turns = user(*parts), {"role": "assistant", "tool_calls": [call]}
        made = chat(server, *turns, {"role": "tool", "content": [*parts, inline(PNG)]})
        return made.usage.prompt_tokens, made.choices[0].message.content

    expected = reply({"type": "text", "text": "\n[image left out: the model cannot read it]\n"})
    for data in (PNG[:-200], b"<svg/>", saved(picture(size=(1920, 4)))):
        assert reply(inline(data)) == expected


def test_images_move_with_their_results(server):
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    turns = user(QUESTION), {"role": "assistant", "tool_calls": calls}
    results = [
        {"role": "tool", "tool_call_id": name, "content": [inline(data)]}
        for name, data in (("a", PNG), ("b", saved(picture(1))))
    ]
    chat(server, *turns, *results)
    usage = chat(server, *turns, *results[::-1]).usage
    assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 20


def test_base64_may_be_wrapped_unpadded_and_large(server):
    expected = chat(server, user(inline(PNG), QUESTION)).choices[0].message.content
    safe = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    for text in (safe, base64.encodebytes(PNG).decode(), encoded(PNG + bytes(13 * 2**20))):
        part = {"type": "image_url", "image_url": f"DATA:image/jpeg;base64,{text}"}
        assert chat(server, user(part, QUESTION)).choices[0].message.content == expected


def test_a_message_cannot_spell_an_image(server):
    spelt = {"type": "text", "text": f"<|spare_{IMAGE}|>"}
    assert chat(server, user(inline(PNG), spelt)).choices[0].message.content


def test_no_url_is_fetched_and_no_file_is_opened(server, tmp_path):
    (file := tmp_path / "picture.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", str(file), file.as_uri()):
            with pytest.raises(openai.BadRequestError, match="no URL or file is opened"):
                chat(server, user(url_part(url)))
            image = {"type": "image", "source": {"type": "url", "url": url}}
            with pytest.raises(anthropic.BadRequestError, match="no URL or file is opened"):
                server.claude.messages.create(messages=[user(image)], max_tokens=1, **GREEDY)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_bad_image_gets_a_400(server):
    for message, words in [
        (user(inline(PNG), inline(PNG[:-200])), "image 2 is damaged"),
        (user(url_part("data:image/png;base64,é")), "base64 is damaged"),
        ({"role": "system", "content": [inline(PNG)]}, "put it in a user's message"),
        (user(*[inline(PNG)] * 200), "exceeds the available context size"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            chat(server, message)
