"""Images give transformers' tokens, whatever drafts, batches, chunks and caches are in use."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import CancelledError
from threading import Event
from unittest.mock import Mock

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_vision
from batches import Batch
from command import mlx_mtp as command
from scripted import held_bytes
from tiny_vision import IMAGE, picture

import mlx_mtp
from mlx_mtp import background
from mlx_mtp.chat import Engine, Prompt
from mlx_mtp.engine import Options
from mlx_mtp.models import Target
from mlx_mtp.presets import Preset
from mlx_mtp.vision import place_images, tower_of

IMAGES = [picture(0), picture(1, (20, 90))]
BOTH = pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])


def asking(tokenizer, *parts):
    """A prompt with an image for each None."""
    content = [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]
    return mlx_mtp.encode_chat(tokenizer, [{"role": "user", "content": content}])


def run(model, tokenizer, prompt, images, **keywords):
    keywords = {"max_tokens": 12, "depth": 0} | keywords
    return list(mlx_mtp.stream_generate(model, tokenizer, prompt, images=images, **keywords))


def logprobs(responses):
    return np.array(mx.stack([response.logprobs for response in responses]))


def assert_same(responses, expected):
    assert [r.token for r in responses] == [r.token for r in expected]
    np.testing.assert_allclose(logprobs(responses), logprobs(expected), atol=1e-3)


@pytest.fixture
def encoded(monkeypatch):
    """Call it with a model, to get the list of the images that its tower encodes."""

    def watch(model):
        tower, seen = tower_of(Target(model)), []
        encode = tower.encode
        monkeypatch.setattr(tower, "encode", lambda *given: seen.append(given) or encode(*given))
        return seen

    return watch


@pytest.mark.parametrize("name", tiny_vision.NAMES)
def test_the_prompt_and_the_logits_are_those_of_transformers(seeing, name):
    folder, model, tokenizer = seeing(name)
    prompt = asking(tokenizer, "Is", None, "like", None, "?")
    responses = run(model, tokenizer, prompt, IMAGES)
    reply = [response.token for response in responses]
    ids, expected = tiny_vision.transformers_logprobs(folder, prompt, IMAGES, reply)
    assert place_images(Target(model), prompt, IMAGES)[0] == ids
    assert reply == expected.argmax(-1).tolist()
    np.testing.assert_allclose(logprobs(responses), expected, atol=1e-3)
    other = run(model, tokenizer, prompt, [picture(2), IMAGES[1]], max_tokens=1)
    assert abs(logprobs(other)[0] - expected[0]).max() > 1e-2


@BOTH
def test_drafts_chunks_and_slices_change_nothing(seeing, encoded, monkeypatch, name):
    _, model, tokenizer = seeing(name)
    prompt = asking(tokenizer, "Is", None, None, "?")
    plain, seen = run(model, tokenizer, prompt, IMAGES, max_tokens=30), encoded(model)
    monkeypatch.setattr("mlx_mtp.vision.slices.slice_rows", lambda cost: 50)
    drafted = run(model, tokenizer, prompt, IMAGES, max_tokens=30, depth=3, prefill_step_size=11)
    assert_same(drafted, plain)
    assert any(response.from_draft for response in drafted) and len(seen) == 2


@BOTH
def test_a_batch_of_images_and_text_gives_each_its_own_text(seeing, name):
    _, model, tokenizer = seeing(name)
    one, two = (asking(tokenizer, "The same long opening", *[None] * n, "?") for n in (1, 2))
    prompts, images = [one, tiny.PROMPT, one, two], [IMAGES[:1], None, [picture(2)], IMAGES]
    together = mlx_mtp.batch_generate(
        model, tokenizer, prompts, max_tokens=12, images=images, depth=2, return_logprobs=True
    )
    for index, (prompt, own) in enumerate(zip(prompts, images, strict=True)):
        alone = run(model, tokenizer, prompt, own)
        assert together.texts[index] == "".join(response.text for response in alone)
        np.testing.assert_allclose(together.logprobs[index], logprobs(alone).max(-1), atol=1e-3)


def test_an_image_that_cannot_be_encoded_fails_no_other_request(seeing, monkeypatch):
    _, model, tokenizer = seeing("qwen3_5")
    monkeypatch.setattr(tower_of(Target(model)), "encode", Mock(side_effect=MemoryError))
    batch = Batch((model, tokenizer))
    good, bad = batch.add(tiny.PROMPT), batch.add(asking(tokenizer, None, "?"), images=IMAGES[:1])
    batch.finish()
    assert [*batch.errors] == [bad]
    assert_same(batch.responses[good], run(model, tokenizer, tiny.PROMPT, None))


def test_the_batch_goes_on_during_an_encoding_which_ends_with_its_request(seeing, monkeypatch):
    _, model, tokenizer = seeing("qwen3_5")
    tower, closed, futures = tower_of(Target(model)), Event(), set()
    monkeypatch.setattr(tower, "encode", lambda *a: closed.wait() and type(tower).encode(tower, *a))
    batch = Batch((model, tokenizer))
    left, other = batch.add(asking(tokenizer, None), images=IMAGES[:1]), batch.add(tiny.PROMPT)
    while not other.finished:
        batch.step()
        futures |= background.unfinished
    left.close()
    closed.set()
    assert [type(future.exception()) for future in futures] == [CancelledError]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gemma4_unified"])
def test_the_estimate_of_memory_covers_the_tower(seeing, monkeypatch, name):
    _, model, tokenizer = seeing(name)
    tower = tower_of(Target(model))
    monkeypatch.setattr(tower, "_size", {"shortest_edge": 1, "longest_edge": 10**6}, raising=False)
    ids, images = place_images(Target(model), asking(tokenizer, None), [picture(0, (128, 128))])
    images.load()
    before = held_bytes()
    mx.reset_peak_memory()
    mx.eval(tower.encode(images.spans[0].image, Target(model)))
    peak, engine = mx.get_peak_memory() - before, Engine(model, tokenizer, 0)
    assert peak < images.activation_bytes(0) < 8 * peak
    options = Options(prefill_step_size=1)
    engine.memory.free = engine.memory.kv_bytes(len(ids), options) + peak
    with pytest.raises(mlx_mtp.MTPError, match="of memory"):
        engine.admit(Prompt(ids, images=images), Preset(), {"prefill_step_size": 1})


@BOTH
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_prefix_cache_tells_images_apart(seeing, encoded, tmp_path, name, on_disk):
    _, model, tokenizer = seeing(name)
    memory = mlx_mtp.PrefixCache()

    def turn(prompt, image):
        cache = mlx_mtp.PrefixCache(0, tmp_path) if on_disk else memory
        expected, seen = run(model, tokenizer, prompt, [image]), encoded(model)
        responses = run(model, tokenizer, prompt, [image], prefix_cache=cache, depth=2)
        cache.flush()
        assert_same(responses, expected)
        return [response.token for response in responses], responses[-1].cached_tokens, len(seen)

    first = asking(tokenizer, None, "What is in this picture, and where?")
    reply, cached, encodings = turn(first, picture(0))
    assert (cached, encodings) == (0, 1)
    assert turn([*first, *reply, *b"And why?"], picture(0))[2] == 0
    assert turn(asking(tokenizer, None, "Another question"), picture(0))[2] == 0
    _, cached, encodings = turn(first, picture(1))
    assert cached <= first.index(IMAGE) + 1 and encodings == 1


def test_a_cache_on_disk_is_not_used_for_another_tower(seeing, tmp_path):
    folder, model, tokenizer = seeing("qwen3_5")
    copy = shutil.copytree(folder, tmp_path / "copy")
    settings = json.loads((copy / "preprocessor_config.json").read_text())
    (copy / "preprocessor_config.json").write_text(json.dumps(settings | {"image_std": [1] * 3}))
    prompt, cached = asking(tokenizer, None, "What?"), []
    for own in (model, mlx_mtp.load(folder)[0], mlx_mtp.load(copy)[0]):
        cache = mlx_mtp.PrefixCache(0, tmp_path / "cache")
        cached.append(run(own, tokenizer, prompt, IMAGES[:1], prefix_cache=cache)[-1].cached_tokens)
        cache.flush()
    assert cached[0] == cached[2] == 0 < cached[1]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_edge"])
def test_convert_keeps_the_tower(seeing, tmp_path, name):
    folder, model, tokenizer = seeing(name)
    assert command("convert", "--model", folder, "--mlx-path", tmp_path / "once").status == 0
    prompt = asking(tokenizer, None, "What?")
    expected = run(model, tokenizer, prompt, IMAGES[:1])
    assert_same(run(*mlx_mtp.load(tmp_path / "once"), prompt, IMAGES[:1]), expected)
    assert mlx_lm.generate(*mlx_lm.load(str(tmp_path / "once")), tiny.PROMPT, max_tokens=2)


def test_a_tower_that_mlx_vlm_has_quantised_is_read(seeing, tmp_path):
    folder, _, tokenizer = seeing("gemma4_edge")
    small = tmp_path / "small"
    assert command("convert", "--model", folder, "--mlx-path", small, "-q").status == 0
    prompt = asking(tokenizer, None, "What?")
    file, layer = small / "model-vision.safetensors", "embed_vision.embedding_projection"
    mx.eval(tensors := mx.load(str(file)))
    parts = mx.quantize(tensors[f"{layer}.weight"], 64, 4)
    mx.save_safetensors(str(file), tensors | {f"{layer}.weight": mx.dequantize(*parts, 64, 4)})
    expected = run(*mlx_mtp.load(small), prompt, IMAGES[:1])
    names = f"{layer}.weight", f"{layer}.scales", f"{layer}.biases"
    mx.save_safetensors(str(file), tensors | dict(zip(names, parts, strict=True)))
    assert_same(run(*mlx_mtp.load(small), prompt, IMAGES[:1]), expected)


def test_generate_takes_image_files(seeing, tmp_path):
    folder, model, tokenizer = seeing("qwen3_5")
    files = tmp_path / "one.png", tmp_path / "two.PNG"
    for image, file in zip(IMAGES, files, strict=True):
        image.save(file)
    flags = "--model", folder, "-p", "Alike?", "-m", 12, "--temp", 0
    result = command("generate", *flags, "--image", files[0], "--image", files[1])
    expected = run(model, tokenizer, asking(tokenizer, None, None, "Alike?"), IMAGES)
    assert result.out.strip() == "".join(response.text for response in expected)
    assert f"{expected[-1].prompt_tokens} tokens" in result.err
    absent = command("generate", "--model", tmp_path, "--image", tmp_path / "no.png")
    absent.assert_refused("no.png", "name an image")  # before the model is looked at


def test_text_imports_no_library_for_images(seeing):
    script = (
        "import sys, mlx_mtp; mlx_mtp.generate(*mlx_mtp.load(sys.argv[1]), 'Hi', max_tokens=2);"
        "print([m for m in sys.modules if m.startswith(('mlx_vlm', 'mlx_mtp.vision.qwen'))])"
    )
    script = f"import sys; sys.modules['torch'] = None; {script}"  # which takes seconds to import
    printed = subprocess.check_output([sys.executable, "-c", script, seeing("qwen3_5")[0]])
    assert printed.strip() == b"[]"
