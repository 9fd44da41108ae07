"""Training's parts, each against an answer that was reached another way."""

import json
import random
from itertools import islice

import families
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
import tiny
from command import mlx_mtp as command
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache

from mlx_mtp.bench.prompts import PROMPTS
from mlx_mtp.checkpoints import read_head
from mlx_mtp.kernels import Kernels, TailCache
from mlx_mtp.models import Target, put_on_kernels
from mlx_mtp.training import prompts, trainer
from mlx_mtp.training.dataset import Dataset, Sample, write_batch
from mlx_mtp.training.generation import IN_PROMPT, generate_batch
from mlx_mtp.training.optimiser import MATRIX_RATE, Muon
from mlx_mtp.training.student import student
from mlx_mtp.training.unroll import unroll

STARTS = [range(20), range(5, 15), range(8, 11)]


def sample_of(target, tokens):
    tokens = mx.array(tokens, mx.uint32)
    return Sample(tokens, tokens, target(tokens, target.fresh_caches())[1][0])


def test_batched_answers_hold_the_states_and_tokens_of_mlx_lm(loaded, stock, tmp_path):
    asks = iter([tiny.PROMPT[: 3 + n % 7] for n in range(99)])
    steps = list(
        generate_batch(Target(loaded[0]), asks, set(range(65, 75)), 3, 40, random.Random(0))
    )
    write_batch(Dataset(tmp_path).next_file(), steps)
    restarts = 0
    for index, ref in enumerate(Dataset(tmp_path).refs()):
        sample = ref.read()
        assert sample.tokens[: 3 + index].tolist() == tiny.PROMPT[: 3 + index]
        logits, answered = stock[0](sample.tokens[None])[0], sample.labels != IN_PROMPT
        assert mx.allclose(Target(loaded[0]).logits(sample.states), logits, atol=1e-3)
        assert ((logits.argmax(-1) == sample.labels) == answered).all()
        restarts += int((answered[:-1] & ~answered[1:]).sum())
    assert restarts, "no answer ended"


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe", "deepseek_v3"])
def test_chained_steps_are_those_of_decoding(name):
    target = Target(families.loaded(name)[0])
    head, decoding = student(target, read_head(families.folders(name)[1])), target.attachment.head
    earlier, sample = sample_of(target, tiny.PROMPT[24:]), sample_of(target, tiny.PROMPT[:24])
    steps = list(unroll(head, target.embed, sample, STARTS, [earlier]))

    cache, start = KVCache(), 9
    decoding(target.embed(earlier.tokens[1:]), earlier.states[None, :-1], cache)
    embeddings = target.embed(sample.tokens[1 : start + 2])
    state, tail = decoding(embeddings, sample.states[None, : start + 1], cache)[:, -1:], None
    for step, (positions, states) in enumerate(steps):
        if step:
            tail = tail or TailCache(cache)
            state = decoding(target.embed(sample.tokens[start + step + 1][None]), state, tail)
        assert mx.allclose(states[start + step + 1 - positions.start], state[0, 0], atol=1e-3)


def test_the_gradient_is_that_of_the_loss_on_stock_operations(loaded, folder):
    target, vocab = Target(loaded[0]), mx.arange(30, 130)
    sample, (ours, theirs) = (
        sample_of(target, tiny.PROMPT),
        (student(target, read_head(folder)) for _ in "ab"),
    )
    del ours["copy_rows"], theirs["copy_rows"]  # test_copying.py has the gradient with them
    put_on_kernels(theirs, Kernels(), target.attachment.family, ours=True)
    matrix = target.output_layer.weight[vocab]

    def loss():
        total = 0
        for positions, states in unroll(theirs, target.embed, sample, STARTS):
            shares = mx.softmax(sample.states[positions] @ matrix.T, axis=-1)
            total += nn.losses.cross_entropy(states @ matrix.T, shares).sum()
        return total / len(sample.tokens)

    objective = trainer.Trainer(target, ours, vocab).objective
    found = dict(tree_flatten(nn.value_and_grad(ours, objective)(sample, STARTS, ())[1]))
    for name, expected in tree_flatten(nn.value_and_grad(theirs, loss)()[1]):
        assert mx.abs(found[name] - expected).max() <= 1e-3 * mx.abs(expected).max(), name


@pytest.mark.parametrize("shape", [(24, 70), (70, 24)])
def test_muon_takes_the_step_of_mlx(llama, shape):
    weight, gradient = ({"w": mx.random.normal(shape, key=mx.random.key(n))} for n in range(2))
    ours, theirs = Muon(llama[0].mtp.kernels), optim.Muon(MATRIX_RATE, 0.9, weight_decay=0)
    steps = [o.apply_gradients(gradient, weight)["w"] - weight["w"] for o in (ours, theirs)]
    assert mx.allclose(*steps, atol=1e-6)


def test_built_in_prompts_vary_and_none_is_a_benchmarks(llama):
    texts = {
        llama[1].decode(ids) for ids in islice(prompts.built_in(llama[1], random.Random(0)), 500)
    }
    assert len(texts) > 400 and not any("{" in text for text in texts)
    for subject in (
        "ring buffer",
        "cron",
        "by customer",
        "the photos",
        "ferry",
        "violin",
        "harbour",
    ):
        assert subject in str(PROMPTS) and subject not in str(prompts.SLOTS)


CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
LINES = [
    {"messages": [*CHAT, {"role": "Assistant", "content": "Hello"}]},
    {"prompt": "Why é?", "completion": "Because"},
    {"Text": "Once upon"},
]


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n"), ("\n", "\r")])
def test_the_users_prompts_in_each_form(llama, tmp_path, mark, end):
    tokenizer, files = llama[1], [tmp_path / "train.JSONL", tmp_path / "asks.txt"]
    texts = [json.dumps(line, ensure_ascii=False) for line in LINES], ["Why é?"]
    for file, lines in zip(files, texts, strict=True):
        file.write_bytes((mark + end.join(lines)).encode())
    asked = [{"role": "user", "content": "Why é?"}]
    chat, ask = (
        tokenizer.apply_chat_template(m, add_generation_prompt=True) for m in (CHAT, asked)
    )
    expected = [ask, tokenizer.encode("Once upon"), ask, chat]
    assert list(islice(prompts.from_files(tokenizer, files, skip=1), 4)) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": ', "line 3 is not JSON"),
        (b"[" * 100_000, "line 3 is not JSON"),
        (b'{"question": "Why?"}', "line 3 holds no prompt"),
        (b'{"messages": [{"role": "assistant", "content": "Hi"}]}', "line 3 holds no prompt"),
        (b'{"messages": ["Hi"]}', "line 3 holds no prompt"),
        (b'{"text": "caf\xe9"}', "line 3 is not UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_before_any_work(tmp_path, line, cause):
    (data := tmp_path / "train.jsonl").write_bytes(b'{"text": "Fine"}\n\n' + line)
    result = command("train", "--model", "absent", "--out", tmp_path / "head", "--data", data)
    result.assert_refused(f"{data}, {cause}", ";")
    assert list(tmp_path.iterdir()) == [data]
