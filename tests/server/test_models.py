"""A server with several models, and what it shows of its work."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import mlx_lm
import openai
import pytest
import tiny
import tiny_gguf
from agent_models import user
from command import mlx_mtp
from prometheus_client.parser import text_string_to_metric_families
from scripted import run_mlx_lm
from served import HOLD, SLOW, serving

from mlx_mtp.checkpoints import list_models, model_bytes

PROMPT = "Sphinx of black quartz"
BIG = ["big/a", "big/b", "big/c"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, llama_folder, qwen_folder):
    root = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(BIG):
        (root / name).mkdir(parents=True)
        own = {"intermediate_size": 2**13, "max_position_embeddings": 2**20}
        with patch.object(tiny, "MLP_WIDTH", 2**13):
            tiny.write_llama(root / name, head=False, seed=seed, **own)
    (root / "maker/tiny-GGUF").mkdir(parents=True)
    tiny_gguf.write(root / "maker/tiny-GGUF/tiny-F32.gguf", *tiny_gguf.converted(qwen_folder))
    weights = next(shutil.copytree(llama_folder, root / "broken").glob("model*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:100])
    (root / "presets.ini").write_text(f"[*]\nn = 12\n[own]\nmodel = {llama_folder}\n")
    return root


@pytest.fixture(scope="module")
def server(root):
    limit = 1 + int(2.6 * model_bytes(root / BIG[0])) // 2**20
    flags = "--models-dir", root, "--models-preset", root / "presets.ini", "--memory-limit", limit
    others = "--models-max", 3, "--cache-dir", root / ".cache"
    with serving(root, *flags, "--prefill-step-size", 16, *others, model=False) as running:
        yield running


def status(server):
    return json.loads(server.raw(path="/status").text)


def loaded(server, among=BIG):
    models = server.client.models.list()
    return [m.id for m in models if m.status["value"] == "loaded" and m.id in among]


def text(server, name):
    return server.complete(PROMPT, model=name).choices[0].text


def test_nothing_loads_before_it_is_used_and_only_what_is_listed(server, root, llama_folder):
    names = [model.id for model in server.client.models.list()]
    assert names == ["own", *BIG, "broken", "maker/tiny-GGUF"]
    assert json.loads(server.raw(path="/props?model=big/a").text)["model_alias"] == "big/a"
    for name in (str(llama_folder), str(root / "big/a"), "big/../big/a", "big"):
        with pytest.raises(openai.NotFoundError):
            text(server, name)
    assert loaded(server, names) == []


def test_each_name_is_answered_by_its_own_weights(server, root, llama_folder, qwen_folder):
    """All at once, so that some must wait for the memory of others."""
    folders = {"own": llama_folder, "maker/tiny-GGUF": qwen_folder} | {n: root / n for n in BIG}
    with ThreadPoolExecutor(len(folders)) as clients:
        texts = list(clients.map(lambda name: text(server, name), folders))
    for folder, answer in zip(folders.values(), texts, strict=True):
        stock = mlx_lm.load(folder)
        assert answer.strip() == run_mlx_lm(stock, 12, stock[1].encode(PROMPT)).text.strip()
    assert len(set(texts)) == len(texts)


def test_the_least_recently_used_model_gives_its_memory_back(server, root):
    for name in ("big/a", "big/b", "big/a", "big/c"):
        text(server, name)
    assert loaded(server) == ["big/a", "big/c"]
    memory = status(server)["memory"]
    assert memory["active"] < 1.1 * memory["weights"] + memory["prefix_cache"] < memory["limit"]
    sizes = [
        model["weights_bytes"] for model in status(server)["models"] if model["names"][0] in BIG
    ]
    assert sorted(sizes) == pytest.approx([0, *[model_bytes(root / "big/a")] * 2], rel=0.01)


def test_a_busy_model_is_not_unloaded(server):
    body = {"model": "big/a", "messages": [user(SLOW + "a" * 400)], "stream": True}
    stream = server.send(body).getresponse()
    for name in ("big/b", "big/c"):
        text(server, name)
    assert loaded(server) == ["big/a", "big/c"]
    assert stream.read().endswith(b"data: [DONE]\n\n")


def test_a_load_that_waits_for_busy_models_holds_up_none_of_their_requests(server):
    for name in BIG[:2]:
        text(server, name)
    bodies = [{"model": name, "prompt": SLOW + "a" * 800, "stream": True} for name in BIG]
    *busy, waiting = [server.send(body, "/v1/completions").getresponse() for body in bodies]
    assert text(server, "big/a") and loaded(server) == BIG[:2]
    assert [request["state"] for request in status(server)["requests"]].count("prefill") == 2
    for response in (waiting, *busy):
        response.close()


def test_a_long_prompt_waits_for_a_busy_model_and_then_takes_its_memory(server):
    text(server, "big/a")
    with pytest.raises(openai.BadRequestError, match="of memory") as refused:
        server.complete([1] * 10**5, model="big/c", max_tokens=1)
    needed, free = map(float, re.findall(r"([\d.]+) MB", str(refused.value).replace(",", ""))[:2])
    body = {"model": "big/a", "messages": [user(SLOW + "z" * 200)], "stream": True}
    busy = server.send(body).getresponse()
    long, fields = [1] * int(0.7 * 10**5 * free / needed), {"return_progress": True}
    with server.complete(long, model="big/c", stream=True, extra_body=fields) as chunks:
        next(chunks)
        assert loaded(server) == ["big/c"]
    assert busy.read().endswith(b"data: [DONE]\n\n")


def test_a_failed_load_fails_only_its_requests_and_is_tried_again(server, root, llama_folder):
    with pytest.raises(openai.InternalServerError, match=r"broken did not load: .* damaged"):
        text(server, "broken")
    expected = text(server, "own")
    shutil.copytree(llama_folder, root / "broken", dirs_exist_ok=True)
    assert server.raw({"model": "broken", "content": "a"}, "/tokenize").status == 200
    assert text(server, "broken") == expected and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("limit", ["count", "memory, and it shows early", "memory"])
def test_a_failed_load_costs_no_healthy_model(server, root, limit):
    name, healthy = ("broken", ["own", *BIG[:2]]) if limit == "count" else (BIG[2], BIG[:2])
    for other in ("maker/tiny-GGUF", "own", *BIG[:2], *healthy):
        text(server, other)
    file = root / name / ("generation_config.json" if limit == "memory" else "tokenizer.json")
    whole, logged = file.read_text() if file.exists() else "{}", len(server.log.read_text())
    file.write_text('{"top_p": 7}')
    with pytest.raises(openai.InternalServerError, match="did not load"):
        text(server, name)
    file.write_text(whole)
    assert ("Unloaded" in server.log.read_text()[logged:]) == (limit == "memory")
    while loaded(server, BIG[:2]) != BIG[:2]:
        assert limit == "memory"
    if limit == "count":
        text(server, name)
        assert loaded(server, [name, *healthy]) == [*BIG[:2], name]


def test_others_go_on_during_a_load_and_its_streams_are_kept_alive(server, root):
    for name in ("maker/tiny-GGUF", *BIG[:2], "own"):
        expected = text(server, name)
    (hold := root / "broken" / HOLD).touch()
    fields = {"model": "broken", "stream": True}
    too_long = server.send({"input": "a" * 5000, **fields}, "/v1/responses")
    events = server.client.responses.create(input="Hi", **fields)
    assert [next(events).type for _ in range(3)] == [
        "response.created",
        *["response.in_progress"] * 2,
    ]
    assert text(server, "own") == expected and not loaded(server, ["broken"])
    too_long = too_long.getresponse()
    hold.unlink()
    assert [*events][-1].response.model == "broken"
    assert too_long.status == 200 and b'"code":"context_length_exceeded"' in too_long.read()


def test_a_load_says_its_memory_drafters_and_context(server):
    text(server, "own")
    server.wait_for(r"Memory: .* of weights.*\n  own: drafts with mtp, ngram .*context of [\d,]+ ")


def test_a_prefill_is_streamed_and_logged(server):
    fields = {"model": "own", "stream": True, "extra_body": {"return_progress": True}}
    server.complete("b" * 40, model="own")
    chunks = list(server.complete("b" * 40 + SLOW + "c" * 54, **fields))
    progress = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    assert {(each["total"], each["cache"]) for each in progress} == {(100, 39)}
    assert [each["processed"] for each in progress] == [39, 55, 71, 87, 99, 100]
    server.wait_for(r"own: read 55 of 100 tokens \(55%\)")
    events = server.client.responses.create(input="Hi", **fields)
    assert any(hasattr(event, "prompt_progress") for event in events)
    plain = server.complete("d" * 40, model="own", stream=True)
    assert not any(hasattr(chunk, "prompt_progress") for chunk in plain)


def test_the_metrics_count_what_the_client_was_told(server):
    def scrape():
        families = text_string_to_metric_families(server.raw(path="/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        own = (s for s in samples if s.labels.get("model", "own") == "own")
        return {s.name.removeprefix("mlx_mtp_"): s.value for s in own}

    text(server, "own")
    before, reply = scrape(), server.complete(PROMPT, model="own", extra_body={"depth": 2})
    after = scrape()
    expected = {
        "requests_total": 1,
        "time_to_first_token_seconds_count": 1,
        "prompt_tokens_total": reply.usage.prompt_tokens,
        "prompt_cached_tokens_total": reply.timings["cache_n"],
        "generated_tokens_total": reply.usage.completion_tokens,
        "draft_tokens_total": reply.timings["draft_n"],
        "accepted_tokens_total": reply.timings["draft_n_accepted"],
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert (after["model_loaded"], after["requests_running"]) == (1, 0)


def test_embeddings_and_reranking_say_that_they_are_not_served(server):
    with pytest.raises(openai.InternalServerError, match=r"501.*only generates text"):
        server.client.embeddings.create(model="own", input="a")
    assert server.raw({"query": "a"}, "/v1/rerank").status == 501


def test_a_folder_is_listed_as_its_tools_lay_it_out(tmp_path):
    files = "one.gguf mmproj-F16.gguf mtp-one.gguf .hidden/a.gguf notes/a.txt "
    files += "split/s-00001-of-00002.gguf split/s-00002-of-00002.gguf "
    files += "lab/m-GGUF/m-Q4_K_M.gguf lab/m-GGUF/m-Q8_0.gguf lab/mlx/model.safetensors "
    for file in (files + "lab/mlx/x.gguf lab/head/model.safetensors").split():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / "lab/mlx/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "lab/head/config.json").write_text('{"model_type": "qwen3_5_mtp"}')
    assert {name: str(p.relative_to(tmp_path)) for name, p in list_models(tmp_path).items()} == {
        "lab/m-GGUF/m-Q4_K_M": "lab/m-GGUF/m-Q4_K_M.gguf",
        "lab/m-GGUF/m-Q8_0": "lab/m-GGUF/m-Q8_0.gguf",
        "lab/mlx": "lab/mlx",
        "lab/mlx/x": "lab/mlx/x.gguf",
        "one": "one.gguf",
        "split": "split/s-00001-of-00002.gguf",
    }


def test_flags_that_cannot_serve_several_models_are_refused(root, tmp_path):
    serve = "serve", "--port", 0, "--models-dir"
    mlx_mtp(*serve, tmp_path).assert_refused("holds no model", "GGUF")
    mlx_mtp(*serve, root, "--head", "h").assert_refused("--head belongs to one model", "alone")
