"""The memory that requests take, against the estimate and the limit."""

import agent_models
import families
import mlx.core as mx
import pytest
import tiny
from agent_models import user
from scripted import held_bytes, text

from mlx_mtp import load
from mlx_mtp.chat import Engine, Prompt
from mlx_mtp.engine import Options
from mlx_mtp.models import resident_bytes
from mlx_mtp.presets import Preset


def answer(engine, ids, **given):
    prompt = Prompt(ids)
    keywords = engine.admit(prompt, Preset(), {"depth": 3, "max_tokens": 2} | given)
    return list(engine.generate(prompt, keywords))[-1], Options.of(keywords)


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4", "deepseek_v3"])
def test_the_estimate_covers_the_peak(name):
    engine = Engine(*families.loaded(name), 2**30)
    before = held_bytes()
    mx.reset_peak_memory()
    _, options = answer(engine, text(0, 300), prefill_step_size=100)
    peak = mx.get_peak_memory() - before
    estimate = engine.memory.kv_bytes(302, options) + engine.memory.activation_bytes(
        300, 300, options
    )
    assert peak < estimate < 5 * peak


def test_the_prefix_cache_makes_way_for_a_request_but_not_its_own_prefix(qwen):
    engine = Engine(*qwen, 2**30, resident_bytes(qwen[0]) + 5_000_000)
    for seed in range(6):
        answer(engine, text(seed, 20))
    full = engine.cache.nbytes
    _, options = answer(engine, text(9, 700))
    assert options.prefill_step_size < 700 and engine.cache.nbytes < full
    assert answer(engine, text(9, 710))[0].cached_tokens >= 699


@pytest.mark.parametrize("given", [{}, {"max_tokens": 2**31 - 1}])
def test_a_reply_without_a_limit_gets_the_memory_that_is_left(qwen, given):
    engine = Engine(*qwen, 0, resident_bytes(qwen[0]) + 2_000_000)
    assert 100 < engine.admit(Prompt([1]), Preset(), given)["max_tokens"] < 2_000_000 / 1024


def test_a_conversation_whose_reasoning_is_dropped_is_held_once_without_snapshots_too(tmp_path):
    engine = Engine(*load(agent_models.write(tmp_path, "qwen3_coder", tiny.write_llama)), 2**30)
    messages = [user("Sphinx of black quartz")]
    for _ in range(3):
        prompt = engine.template.chat(messages, [], {})
        list(engine.generate(prompt, engine.admit(prompt, Preset(), {"max_tokens": 2})))
        messages += [{"role": "assistant", "content": "Yes?"}, user("Judge my vow")]
    assert len(engine.cache._prefixes) == 1


def test_a_template_without_a_system_role_gets_it_in_the_first_message(llama_folder):
    template = "{% for m in messages %}{{ m.content if m.role != 'system' else 1 / 0 }}{% endfor %}"
    engine = Engine(*load(llama_folder, {"chat_template": template}), 0)
    prompt = engine.template.chat([{"role": "system", "content": "Rules."}, user("Hi")], [], {})
    assert engine.tokenizer.decode(prompt.ids) == "Rules.\n\nHi"


def test_memory_is_steady_once_the_cache_is_full(qwen):
    engine, held = Engine(*qwen, 1_000_000), {}
    for seed in range(40):
        answer(engine, text(seed % 7, 20) + text(seed, 20))
        if seed in (11, 39):
            held[seed] = held_bytes() - engine.cache.nbytes
    assert held[39] - held[11] < 20_000 < engine.cache.nbytes
