"""The families that mlx-lm lacks, against transformers and mlx-vlm."""

import gc
import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import block_drafters
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny
import torch
import vlm_families
from agent_models import READ
from command import mlx_mtp
from mlx.utils import tree_flatten
from mlx_vlm.models import cache as vlm_caches
from mlx_vlm.models.deepseek_v4 import encoding_dsv4 as encoding
from mlx_vlm.speculative.drafters.mtp_split import get_mtp_splitter
from mlx_vlm.utils import get_model_and_args, load_model, update_module_configs
from scripted import run, stream, text
from tokenizers import Tokenizer
from vlm_families import CONFIGS, MAIN, with_config

from mlx_mtp import MTPError, PrefixCache, batch_generate, load
from mlx_mtp.cache import arrays_of
from mlx_mtp.chat import Arguments, CallStart, Reply
from mlx_mtp.chat.template import Template
from mlx_mtp.engine import MemoryBudget
from mlx_mtp.inspecting import inspect
from mlx_mtp.loading.memory import weight_bytes
from mlx_mtp.models import Target
from mlx_mtp.sampling import Sampler

PROMPT = [*text(0, 20), tiny.END, *text(1, 14)]  # n-grams restart at the end token
TOLERANCE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """By name: the folder, transformers' model, and ours with its tokenizer."""

    @cache
    def make(name):
        reference = vlm_families.write(folder := tmp_path_factory.mktemp(name), name)
        return folder, reference, load(folder)

    return make


def their_pass(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens]))


def mlx_vlms(folder):
    """Its language model, less the shortcut by which it approximates DeepSeek-V4's indexer."""
    model = load_model(folder).language_model
    for module in model.modules():
        module.index_block = 0
    return model


def assert_is_their_text(result, reference, prompt=PROMPT):
    logits = their_pass(reference, prompt + result.tokens).logits[0, len(prompt) - 1 : -1]
    np.testing.assert_allclose(result.logprobs, logits.log_softmax(-1), **TOLERANCE)


def guessing(tokens):
    """A drafter that knows the text to come, and errs at a random place."""
    draw = random.Random(0)

    def draft(seen, depth):
        right = tokens[len(seen) :][: draw.randint(0, depth)]
        return (right + [7] * depth)[:depth]

    return draft


@pytest.fixture
def draft_logits(monkeypatch):
    """Those of each draft of the next generation."""
    seen, sample = [], Sampler.draft_token_from

    def spy(self, logits, *others):
        seen.append(logits)
        return sample(self, logits, *others)

    monkeypatch.setattr(Sampler, "draft_token_from", spy)
    return seen


@pytest.mark.parametrize("name", CONFIGS)
def test_the_text_is_transformers_however_it_is_cut_and_drafted(family, name):
    _, reference, loaded = family(name)
    prompt = text(2, 121) if name == "deepseek_v4" else PROMPT  # a pool of 128 fills in the reply
    plain = run(loaded, 14, prompt, depth=0, prefill_step_size=59 if name in MAIN else 13)
    assert_is_their_text(plain, reference, prompt)
    # Over eight tokens, mlx-vlm takes a pass for a prompt.
    for depth in (4, 9) if name in MAIN else (3,):
        drafted = run(loaded, 14, prompt, depth=depth, drafter=guessing(prompt + plain.tokens))
        assert drafted.mixed and drafted.tokens == plain.tokens
        np.testing.assert_allclose(drafted.logprobs, plain.logprobs, **TOLERANCE)
    assert run(loaded, 4, prompt).tokens == plain.tokens[:4]


@pytest.mark.parametrize(
    "name, part",
    [
        ("qwen4_exp", "ple.value_proj.weight"),
        ("qwen4_exp", "indexer.index_qk_proj.weight"),
        ("qwen4_exp", "block_inject_weight.weight"),
        ("deepseek_v4", "0.attn.compressor.wkv.weight"),
        ("deepseek_v4", "1.attn.compressor.wkv.weight"),
        ("deepseek_v4", "indexer.wq_b.weight"),
        ("deepseek_v4", "tid2eid"),
        ("glm5_next", "indexer.wq_b.weight"),
        ("glm5_next", "f_b_proj.weight"),
        ("glm5_next", "attn_hc.fn"),
    ],
)
def test_each_part_moves_the_logits_far_more_than_the_tolerance(family, name, part):
    (model, _), tokens = family(name)[2], mx.array([text(2, 140 if "1." in part else 30)])
    own = [(key, w) for key, w in tree_flatten(model.parameters()) if key.endswith(part)]
    before = model(tokens)
    model.load_weights([(key, w[::-1]) for key, w in own], strict=False)
    after = model(tokens)
    model.load_weights(own, strict=False)
    assert mx.abs(after - before).max() > 100 * TOLERANCE["atol"]


@pytest.mark.parametrize("name", MAIN)
def test_the_head_drafts_as_mlx_vlms_does(family, name, draft_logits):
    folder, _, loaded = family(name)
    result = run(loaded, 9, PROMPT, prefill_step_size=16)
    stock, head = mlx_vlms(folder), get_mtp_splitter(name).load(folder)
    # In one pass, which is the one way in which mlx-vlm's DeepSeek-V4 pools as it should.
    tokens = mx.array([PROMPT + result.tokens])
    hidden = stock(tokens, cache=stock.make_cache(), return_hidden=True).hidden_states[-1]
    cycles = [cycle for cycle in result.stats.trace if cycle.drafts][:4]
    for cycle in cycles:
        head.reset(stock)
        end = len(PROMPT) + cycle.position
        following, states = tokens[:, 1:end], hidden[:, : end - 1]
        for draft in cycle.drafts:
            out, states = head._forward_tokens(following, states, mx.int32)
            following, states = mx.array([[draft]]), states[:, -1:]
            np.testing.assert_allclose(draft_logits.pop(0), stock.lm_head(out[:, -1]), **TOLERANCE)
    assert len(cycles) == 4


@pytest.mark.parametrize("name", MAIN)
def test_a_head_that_mlx_vlm_has_split_off_drafts_the_same(family, name, tmp_path):
    folder, _, loaded = family(name)
    get_mtp_splitter(name).split(str(folder), str(tmp_path))
    assert run(load(folder, head=tmp_path), 4).drafts == run(loaded, 4).drafts


def test_deepseeks_own_dspark_drafts_as_mlx_vlms_does(family, tmp_path, draft_logits):
    folder = vlm_families.with_dspark(family("deepseek_v4")[0], tmp_path / "model")
    result = run(load(folder), 8, PROMPT, drafter="block", depth=4, tree=False)
    assert_is_their_text(result, family("deepseek_v4")[1])
    config = json.loads((folder / "config.json").read_text())
    splitter = get_mtp_splitter(source_config=config)
    stock, block = mlx_vlms(folder), splitter.load(folder)
    tokens = mx.array([PROMPT + result.tokens])
    taps = stock(tokens, cache=stock.make_cache(), capture_layer_ids=[0, 2]).hidden_states
    cycle = next(cycle for cycle in result.stats.trace if cycle.drafts)
    end, drafts = len(PROMPT) + cycle.position - 1, iter(cycle.drafts)

    def compare(logits):
        np.testing.assert_allclose(draft_logits.pop(0), logits, **TOLERANCE)
        return mx.array([next(drafts)])

    window = mx.concatenate(taps, axis=-1)[:, end - config["sliding_window"] : end]
    block.draft_block(tokens[0, end].item(), window, block.reset(stock), 5, compare)
    split = splitter.split(str(folder), str(tmp_path / "split"))
    named = load(family("deepseek_v4")[0], draft_model=split)
    assert run(named, 8, PROMPT, drafter="block", depth=4, tree=False).drafts == result.drafts


@pytest.mark.parametrize("name", ["qwen4_exp", "glm5_next"])
def test_a_block_drafter_reads_the_mean_of_the_streams(family, name, tmp_path):
    folder, reference, (model, _) = family(name)
    embedding, output = model.model.embed_tokens.weight, model.lm_head.weight
    drafter = block_drafters.Reference("dflash2", embedding, output)
    loaded, streams = load(folder, draft_model=drafter.write(tmp_path)), []
    result = run(loaded, 7, PROMPT, drafter="block", depth=5, tree=False)
    layers = reference.model.language_model.layers[:2]
    hooks = [layer.register_forward_hook(lambda *call: streams.append(call[2])) for layer in layers]
    assert_is_their_text(result, reference)
    for hook in hooks:
        hook.remove()
    tokens = PROMPT + result.tokens
    means = [mx.array(out[0].reshape(len(tokens), 4, -1).mean(1).numpy()) for out in streams]
    cycle = next(cycle for cycle in result.stats.trace if cycle.drafts)
    last = mx.array([len(PROMPT) + cycle.position - 1])
    expected = drafter.drafts(mx.array(tokens), means, last, mx.array([cycle.drafts]))
    assert expected.tolist() == [cycle.drafts]


@pytest.mark.parametrize("name", MAIN)
def test_a_prefix_on_disk_gives_the_same_text_and_drafts(family, name, tmp_path):
    (folder, _, loaded), store = family(name), PrefixCache(path=tmp_path)
    first = run(loaded, 4, PROMPT, prefix_cache=store)
    store.flush()
    later = load(folder)
    for prompt in ([*PROMPT, *first.tokens, 65, 66], [*PROMPT[:-1], 70, 71]):
        warm, cold = (
            run(later, 3, prompt, prefix_cache=PrefixCache(path=tmp_path)),
            run(loaded, 3, prompt),
        )
        assert warm.last.cached_tokens >= len(PROMPT) - 1 and warm.drafts == cold.drafts
        np.testing.assert_allclose(warm.logprobs, cold.logprobs, **TOLERANCE)


@pytest.mark.parametrize("name", MAIN)
def test_a_stop_among_accepted_drafts_leaves_the_callers_cache_there(family, name):
    _, reference, loaded = family(name)
    tokens, caches = run(loaded, 8, PROMPT, depth=0).tokens, loaded[0].make_cache()

    def knowing(seen, depth):
        return (PROMPT + tokens)[len(seen) :][:depth]

    responses = stream(loaded, 8, PROMPT, depth=6, drafter=knowing, prompt_cache=caches)
    read = [next(responses).token for _ in range(3)]
    responses.close()
    result = run(loaded, 3, [65, 66], prompt_cache=caches)
    assert_is_their_text(result, reference, [*PROMPT, *read, 65, 66])


def test_the_servers_engine_may_be_made_on_one_thread_and_run_on_another(family):
    loaded = load(family("deepseek_v4")[0])
    MemoryBudget(Target(loaded[0]), None, 0, 0)  # a pass that is never run
    with ThreadPoolExecutor() as pool:
        assert len(pool.submit(run, loaded, 3, PROMPT[:5]).result().tokens) == 3


def saved_by_mlx_vlm(folder, config, prepare=lambda model: None):
    package, _ = get_model_and_args(config)
    args = package.ModelConfig.from_dict(dict(config))
    mx.random.seed(0)
    model = package.Model(update_module_configs(args, package, config, ["text", "vision"]))
    prepare(model)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return model.eval()


@pytest.mark.parametrize("bits", [None, 4])
def test_the_ngram_table_stays_on_disk(tmp_path, bits):
    config = json.loads(json.dumps({"model_type": "qwen4_exp"} | CONFIGS["qwen4_exp"]))
    config["text_config"]["ngram_vocab_size_base"] = 20_000
    packing = {"bits": bits, "group_size": 32}
    config |= {"quantization": packing} if bits else {}
    stock = saved_by_mlx_vlm(
        tmp_path, config, lambda m: bits and nn.quantize(m.language_model, **packing)
    )
    tokens = mx.array([PROMPT])
    expected = np.array(
        stock.language_model(tokens, cache=stock.language_model.make_cache()).logits
    )
    table = weight_bytes(stock.layers[0].ple.ple_embedding.ngram_embedding)
    rest = weight_bytes(stock.language_model) - table
    del stock
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model, _ = load(tmp_path, head=False)
    # Metal rounds each buffer of over a page up to whole pages, which shows in so small a model.
    rounding = 16384 * len(tree_flatten(model.parameters())) * mx.metal.is_available()
    assert mx.get_peak_memory() - before <= 1.1 * rest + rounding and rest < table
    np.testing.assert_allclose(model(tokens), expected, **TOLERANCE)
    assert rest < inspect(str(tmp_path))["memory_weights"] < rest + table / 4


@pytest.mark.parametrize("name", MAIN)
def test_inspect_tells_the_memory_from_headers_alone(family, name, hub):
    folder, _, (model, _) = family(name)
    hub.repos["some/model"] = folder
    small, large = (inspect("some/model", context=tokens) for tokens in (256, 512))
    assert hub.sent < large["head"]["bytes"]
    assert large["mtp_supported"] and large["head"]["place"] == "checkpoint" and large["fits"]
    caches, sizes = model.make_cache(), []
    for _ in range(3):
        model(mx.array([text(0, 256)]), caches)
        sizes.append(sum(array.nbytes for array in arrays_of(caches)))
    growth = large["memory_kv_cache"] - small["memory_kv_cache"]
    assert sizes[2] - sizes[1] <= growth <= 2.5 * (sizes[2] - sizes[1])


def test_deepseek_v4_is_prompted_and_calls_tools_in_its_own_style(family, tmp_path):
    folder = shutil.copytree(family("deepseek_v4")[0], tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_tokens(["<think>", "</think>", encoding.dsml_token, encoding.USER_SP_TOKEN])
    vocabulary.save(str(folder / "tokenizer.json"))
    tokenizer = load(folder, lazy=True, head=False)[1]
    template, arguments = Template(tokenizer, None), {"path": '7 "a"\n', "limit": 3}
    question = {"role": "user", "content": "Read it."}
    prompt = template.chat([question], [READ], {})
    offer = {"role": "system", "content": "", "tools": [READ]}
    assert tokenizer.decode(prompt.ids) == encoding.encode_messages([offer, question], "thinking")

    call = {"function": {"name": READ["function"]["name"], "arguments": json.dumps(arguments)}}
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    written = encoding.encode_messages([offer, question, answer | {"wo_eos": True}], "thinking")
    reply = Reply(tokenizer, prompt.thinking, template.tool_style, [READ])
    events = [*reply.add(written.removeprefix(tokenizer.decode(prompt.ids)), "stop")]
    assert [e.name for e in events if isinstance(e, CallStart)] == [call["function"]["name"]]
    assert json.loads("".join(e.text for e in events if isinstance(e, Arguments))) == arguments


_SIZES = tiny.SHAPES | {"head_dim": 32, "rope_theta": 10_000, "tie_word_embeddings": False}
OTHERS = {
    # It remembers the positions of the last prompt that it saw.
    "glm4v": {
        "eos_token_id": tiny.END,
        "text_config": _SIZES
        | {"model_type": "glm4v_text", "rope_scaling": {"mrope_section": [2, 3, 3]}},
        "vision_config": {"model_type": "glm4v", "depth": 1, "hidden_size": 32, "num_heads": 2}
        | {"intermediate_size": 32, "patch_size": 2, "out_hidden_size": 64, "image_size": 8},
    },
    "cohere2_moe": _SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_family_takes_drafts_and_shares_a_batch(name, tmp_path):
    stock = saved_by_mlx_vlm(tmp_path, {"model_type": name} | OTHERS[name]).language_model
    loaded = load(tmp_path)
    plain = run(loaded, 12, PROMPT, depth=0, drafter="auto")
    logits = stock(mx.array([PROMPT + plain.tokens])).logits[0, len(PROMPT) - 1 : -1]
    np.testing.assert_allclose(plain.logprobs, nn.log_softmax(logits), **TOLERANCE)
    drafted = run(loaded, 12, PROMPT, drafter=guessing(PROMPT + plain.tokens))
    assert drafted.mixed and not Target(loaded[0]).has_user_code
    np.testing.assert_allclose(drafted.logprobs, plain.logprobs, **TOLERANCE)
    both = batch_generate(*loaded, [PROMPT, PROMPT[:9]], max_tokens=12, return_token_ids=True)
    assert both.token_ids[0] == plain.tokens
    assert mlx_mtp("inspect", tmp_path).status == 0


def test_a_family_whose_passes_disagree_is_refused_or_gets_no_drafts(tmp_path, monkeypatch):
    saved_by_mlx_vlm(tmp_path, {"model_type": "cohere2_moe"} | OTHERS["cohere2_moe"])
    monkeypatch.setattr(vlm_caches.KVCache, "trim", lambda self, count: 0)
    with pytest.raises(MTPError, match="cannot be rolled back"):
        run(load(tmp_path), 4, drafter="ngram")
    monkeypatch.setattr(vlm_caches.KVCache, "update_and_fetch", lambda self, *new: new)
    with pytest.raises(MTPError, match="cannot be run exactly"):
        load(tmp_path)


def test_what_cannot_be_done_is_refused_in_one_line(family, tmp_path, monkeypatch):
    folder, generate = family("deepseek_v4")[0], ("generate", "--prompt", "a", "--model")
    mlx_mtp(*generate, folder, "--kv-bits", 8).assert_refused("quantised", "leave out")
    mlx_mtp(*generate, folder, "--adapter-path", tmp_path).assert_refused("lacks", "mlx-vlm")
    mlx_mtp(*generate, folder, "--head", family("glm5_next")[0]).assert_refused("another", "--head")
    result = mlx_mtp("convert", "--hf-path", folder, "--mlx-path", tmp_path / "new")
    result.assert_refused("mlx-lm lacks", "mlx_vlm.convert")
    resaved = shutil.copytree(folder, tmp_path / "resaved")
    with_config(resaved, rope_parameters={"compress": {"rope_type": "yarn"}})
    mlx_mtp("inspect", resaved).assert_refused("rope_parameters", "name another model")
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    mlx_mtp(*generate, folder).assert_refused("deepseek_v4", 'pip install ".[vision]"')
