"""A text can end at any token of a cycle."""

import mlx_lm
import pytest
import tiny
from scripted import forcing, run, run_mlx_lm, scripted

import mlx_mtp


@pytest.mark.parametrize("named_first", [True, False])
@pytest.mark.parametrize("position", range(6))  # the first token, four drafts, the model's own
def test_an_end_token_at_each_place_in_a_cycle(llama, tmp_path, position, named_first):
    plain = run(llama, 12, depth=0)
    ends = [plain.tokens[position], tiny.END][:: 1 if named_first else -1]
    loaded = mlx_mtp.load(tiny.write_llama(tmp_path, eos_token_id=ends))
    with scripted(plain.tokens):
        ours = run(loaded, 12, depth=4)
    assert ours.tokens == plain.tokens[: position + 1] and ours.text == plain.text[:position]
    assert [r.finish_reason for r in ours.responses] == [None] * position + ["stop"]
    assert ours.stats.accepted == min(position, 4)


@pytest.mark.parametrize("right", [0, None])
def test_the_token_limit_is_exact(loaded, right):
    plain = run(loaded, 12, depth=0).tokens
    for count in range(1, 13):
        with scripted(plain, right):
            ours = run(loaded, count, depth=4)
        assert ours.tokens == plain[:count] and len(ours.text) == count
        assert (ours.last.generation_tokens, ours.last.finish_reason) == (count, "length")
    assert ours.stats.accepted == (0 if right == 0 else ours.stats.drafted) and ours.stats.drafted


@pytest.mark.parametrize("start, end", [(0, 1), (2, 3), (2, 5), (5, 10)])
def test_a_stop_string_is_never_shown(llama, start, end):
    plain = run(llama, depth=0)
    with scripted(plain.tokens):
        ours = run(llama, depth=6, stop=["never said", plain.text[start:end]])
    assert (ours.text, ours.last.finish_reason) == (plain.text[:start], "stop")
    assert ours.tokens == plain.tokens[:end]


@pytest.mark.parametrize(
    "said, stop, shown, reason",
    [
        ("aaab!", "aab", "a", "stop"),
        ("a<b<c", "<c>", "a<b<c", "length"),  # a false start comes out, at the very end too
        ("xabc", ["bc", "abc"], "x", "stop"),
        ("é日本", "本", "é日", "stop"),
    ],
)
def test_text_that_begins_like_a_stop_string(llama, said, stop, shown, reason):
    tokens = list(said.encode())
    with scripted(tokens):
        ours = run(llama, len(tokens), stop=stop, logits_processors=[forcing(tokens)])
    assert (ours.text, ours.last.finish_reason) == (shown, reason)


@pytest.mark.parametrize("depth", range(7))
def test_characters_split_between_cycles(llama, depth):
    text = "naïve 日本語 🦊"
    tokens = list(text.encode())
    options = {"depth": depth, "logits_processors": [forcing(tokens)]}
    with scripted(tokens):
        whole, cut = run(llama, len(tokens), **options), run(llama, len(tokens) - 2, **options)
    assert whole.text == text and bool(whole.stats.accepted) == bool(depth)
    assert cut.text == llama[1].decode(tokens[:-2]) == text[:-1] + "\ufffd"


@pytest.mark.parametrize("write", [tiny.write_llama, tiny.write_qwen])
@pytest.mark.parametrize("room", [1, 2, 5, 9])
def test_no_draft_crosses_the_context_limit(tmp_path, write, room):
    folder = write(tmp_path, max_position_embeddings=len(tiny.PROMPT) + room)
    expected = run_mlx_lm(mlx_lm.load(str(folder)), 20).tokens
    with scripted(expected):
        ours = run(mlx_mtp.load(folder), -1, depth=6)
    assert (ours.tokens, ours.last.finish_reason) == (expected[:room], "length")
    assert all(cycle.position + len(cycle.drafts) < room for cycle in ours.stats.trace)
    assert bool(ours.stats.accepted) == (room > 2)
