"""A server with a key, presets and tight limits, on a model that writes its calls as JSON."""

import asyncio
import codecs
import json
import signal
import socket
import sys

import agent_models
import openai
import pytest
import tiny
from agent_models import ARGUMENTS, JSON_CALL, READ, user
from command import mlx_mtp
from served import SLOW, STUCK, say, serving

from mlx_mtp.server import ModelPool, worker
from mlx_mtp.server.failures import Failure
from mlx_mtp.server.guard import MAX_BODY

PAGE = "http://localhost:3000"
PRESETS = """
[*]
n-predict = 40
[plain]
spec-type = none
[short]
ctx-size = 64
[packed]
spec-draft-n-max = 3
cache-type-k = q8_0
cache-type-v = q8_0
"""
HELLO = {"messages": [user("Hi")], "max_tokens": 1}
BUSY = {"messages": [user(SLOW + "a" * 2000)], "stream": True, "cache_prompt": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    agent_models.write(folder, "json_tools", tiny.write_llama, max_position_embeddings=2**20)
    (folder / "presets.ini").write_text(PRESETS)
    flags = ["--models-preset", folder / "presets.ini", "--api-key", "secret", "--max-queue", 1]
    flags += ["--allow-origin", PAGE.upper() + "/", "--allow-host", "mac.example"]
    flags += ["--memory-limit", 64, "--prefill-step-size", 32, "-np", 1]
    with serving(folder, *flags, key="secret") as running:
        yield running


def refusal(response):
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and ";" in error["message"]
    return response.status


def test_each_preset_is_a_model(server):
    assert [model.id for model in server.client.models.list()] == ["plain", "short", "packed"]
    plain, short = (server.complete("a" * 50, model=name) for name in ("plain", "short"))
    assert (plain.usage.completion_tokens, plain.timings["draft_n"]) == (40, 0)
    assert (short.usage.total_tokens, short.choices[0].finish_reason) == (64, "length")
    assert plain.choices[0].text.startswith(short.choices[0].text) and short.model == "short"
    with pytest.raises(openai.NotFoundError, match="plain, short, packed"):
        server.complete("a", model="some/repo")


def test_a_quantised_cache_drafts_and_is_reused_only_as_such(server):
    prompt = "Sphinx of black quartz, judge my vow"
    server.complete(prompt, model="plain")
    cold, warm = (server.complete(prompt, model="packed") for _ in range(2))
    assert (cold.timings["cache_n"], warm.timings["cache_n"]) == (0, len(prompt) - 1)
    assert warm.choices[0].text == cold.choices[0].text and warm.timings["draft_n_accepted"] > 0


def test_a_model_may_open_its_own_reasoning_and_call_in_json(server):
    order = say(f"<think>\nHm.\n</think>\n\n{JSON_CALL}")
    message = server.chat(order, tools=[READ], max_tokens=200).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", None)
    assert json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS


def test_the_key_guards_every_route_but_health_and_the_page(server):
    for key in (None, "Bearer secre", "Bearer sécret", "secret"):
        headers = {"Authorization": key}
        assert refusal(server.raw(HELLO, headers=headers)) == 401
        for path in (
            "/v1/models",
            "/models/plain",
            "/v1/health",
            "/health/",
            "/metrics",
            "/status",
            "/x",
        ):
            assert refusal(server.raw(path=path, headers=headers)) == 401
        assert server.raw(path="/health", headers=headers).status == 200
    assert server.raw(HELLO, headers={"Authorization": None, "X-Api-Key": "secret"}).status == 200
    both = {"Authorization": "Bearer none", "X-Api-Key": "secret"}
    assert server.raw(HELLO, headers=both).status == 200


def test_only_the_allowed_page_may_use_it(server):
    asking = {"Access-Control-Request-Method": "POST", "Authorization": None}
    asking["Access-Control-Request-Headers"] = "authorization, content-type"
    for response in (
        server.raw(method="OPTIONS", headers={"Origin": PAGE, **asking}),
        server.raw(HELLO, headers={"Origin": PAGE}),
    ):
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    own = f"http://127.0.0.1:{server.port}"
    assert server.raw(HELLO, headers={"Origin": own}).status == 200
    rebound = {"Origin": "http://page.example", "Host": "page.example"}
    assert refusal(server.raw(HELLO, headers=rebound)) == 403
    for origin in ("null", own + "0", "http://localhost:3001", PAGE + ".example"):
        assert refusal(server.raw(HELLO, headers={"Origin": origin})) == 403
    for kind in ("application/x-www-form-urlencoded", "text/plain", "multipart/form-data", None):
        assert server.raw(HELLO, headers={"Content-Type": kind}).status == 200  # as from `curl -d`
        assert refusal(server.raw(HELLO, headers={"Content-Type": kind, "Origin": "null"})) == 403


def test_a_name_that_was_pointed_at_this_machine_is_refused(server):
    for host in ("page.example:80", "localhost.example", "127.0.0.1.example"):
        assert refusal(server.raw(path="/v1/models", headers={"Host": host})) == 403
    for host in ("localhost:8080", "[::1]:8080", "[::1]", "MAC.example"):
        assert server.raw(path="/v1/models", headers={"Host": host}).status == 200


def test_bodies_beyond_the_limits_are_refused(server):
    assert refusal(server.raw(b"", headers={"Content-Length": MAX_BODY + 1})) == 413
    assert (
        refusal(server.raw(iter([b" " * MAX_BODY, b" "]))) == 413
    )  # chunked, so of no stated size
    for body in (b"", b"{", b"[" * 100_000, b'{"a": NaN}', b'{"a": "\xff"}'):
        assert refusal(server.raw(body)) == 400
    assert server.raw(b"[]").status == 400
    assert refusal(server.raw(path="/v1/images")) == 404
    assert refusal(server.raw({"prompt": "a"}, "/completions")) == 404
    assert refusal(server.raw(path="/v1/completions")) == 405
    assert server.raw(codecs.BOM_UTF8 + json.dumps(HELLO).encode() + b"\r\n").status == 200


def test_a_prompt_must_fit_in_memory_but_max_tokens_reserves_nothing(server):
    with pytest.raises(openai.BadRequestError, match="MB of memory"):
        server.complete([1] * 40_000, max_tokens=1)
    assert server.complete([1] * 10, max_tokens=100_000, stop="!", logit_bias={33: 100}).choices


def test_a_full_queue_refuses_at_once_and_a_place_that_is_left_is_free(server):
    running, waiting = (server.send(BUSY).getresponse() for _ in range(2))
    assert refusal(server.raw(HELLO)) == 429 and server.raw(path="/health").status == 200
    waiting.close()
    while (next_in_line := server.send(HELLO | {"stream": True}).getresponse()).status == 429:
        pass
    assert running.readline() == b": keep-alive\n"
    running.close()
    assert next_in_line.read().endswith(b"data: [DONE]\n\n")


def test_the_queue_is_bounded_by_memory_but_one_request_always_fits(monkeypatch):
    async def fill():
        queue = worker.Worker(ModelPool([], 0, 0, 1, 1, -1), None)
        try:
            with queue.job(2**30, True), pytest.raises(Failure, match="queue's memory") as refused:
                queue.job(0, True).__enter__()
            with queue.job(2**20, True), queue.job(2**20, True):
                return refused.value.status
        finally:
            queue.join()

    monkeypatch.setattr(worker, "memory_bytes", lambda: 2**30)
    assert asyncio.run(fill()) == 429


def test_slow_planning_holds_up_nobody_and_sigterm_ends_everything_cleanly(server):
    """The last test of this server."""
    planned = server.send({"messages": [user(STUCK)]})
    server.wait_for("Held")
    assert server.raw(HELLO).status == 200
    running = server.send(BUSY).getresponse()
    halfway = server.send(b"{", headers={"Content-Length": 9})
    server.raw(path="/health")  # by its answer, the other request has arrived too
    server.process.send_signal(signal.SIGTERM)
    responses = running, planned.getresponse(), halfway.getresponse()
    assert [response.status for response in responses] == [200, 503, 503]
    assert all(b"shutting down" in response.read() for response in responses)
    assert server.process.wait() == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "cause", "cure"),
    [
        (["--kv-bits", 8, "--kv-group-size", 128], "cannot be quantised", "--kv-group-size"),
        (["--memory-limit", 1], "of memory", "--kv-bits"),
        (["--api-key", ""], "--api-key is empty", "secret"),
        (["--prompt-cache-bytes", "much"], "not a size", "4GB"),
        (["--host", ""], "--host is empty", "127.0.0.1"),
        (["--allow-origin", "page.example"], "not an origin", "http://"),
        (["--top-p", 2], "top", "1"),
        (["--preset", "fast"], "no file", "--models-preset"),
    ],
)
def test_bad_flags_are_refused_before_serving(llama_folder, flags, cause, cure):
    mlx_mtp("serve", "--model", llama_folder, "--port", 0, *flags).assert_refused(cause, cure)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    mlx_mtp("serve").assert_refused("uvicorn", '".[server]"')


def test_a_port_in_use_is_named(llama_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = mlx_mtp("serve", "--model", llama_folder, "--port", taken.getsockname()[1])
    result.assert_refused("cannot listen", "--port")


def test_an_empty_key_in_the_environment_starts_no_server(monkeypatch):
    monkeypatch.setenv("MLX_MTP_API_KEY", "")
    result = mlx_mtp("serve", "--model", "/no/such/model", "--port", 0)
    result.assert_refused("MLX_MTP_API_KEY is empty", "unset it")
