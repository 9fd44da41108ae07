"""A GGUF's ids and end tokens, against llama.cpp's."""

import json
import random
import re
import subprocess
from itertools import pairwise

import pytest
import tiny
import tiny_gguf
from gguf import TokenType
from scripted import run
from tokenizers import Tokenizer

import mlx_mtp
from mlx_mtp.checkpoints import read_gguf
from mlx_mtp.checkpoints.gguf.tokenizer import end_tokens, write_tokenizer

pytestmark = tiny_gguf.needs_llama_cpp

WORDS = "Sphinx it's 12345 café ΩЖ 东京 かな 한글 ქართ कि ,.! (a) _b \uff01 “q” ½ 🙂 $x"
PIECES = [*WORDS.split(), " ", " ", "  ", "\n", "\r\n", "\t"]


def llama_tokenize(path, text):
    command = ["llama-tokenize", "-m", path, "--ids", "--no-escape", "--stdin"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout), done.stderr.decode(errors="replace")


def with_tokens(folder, path, tokens, kinds=(), **values):
    kinds = [dict(kinds).get(token, 3 if token.startswith("<|") else 1) for token in tokens]
    values |= {"tokens": tokens, "token_type": kinds}
    general = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return tiny_gguf.write(path, *tiny_gguf.converted(folder), general)


@pytest.mark.parametrize(
    "split", ["deepseek-llm", "deepseek-coder", "deepseek-v3", "glm4", "smollm"]
)
def test_text_is_split_as_in_llama_cpp(split, llama_folder, tmp_path):
    """Any two bytes of the text can merge, so a split in another place gives other ids."""
    draw, tokens = random.Random(0), tiny_gguf.vocabulary()[:-1]
    text = "".join(draw.choices(PIECES, k=1500))
    pairs = sorted({(tokens[a], tokens[b]) for a, b in pairwise(text.encode())})
    draw.shuffle(pairs)
    tokens += map("".join, pairs)
    merges = list(map(" ".join, pairs))
    path = with_tokens(llama_folder, tmp_path / "m.gguf", tokens, pre=split, merges=merges)
    write_tokenizer(read_gguf(path), tmp_path)
    ours = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert ours.encode(text).ids == llama_tokenize(path, text)[0]


@pytest.mark.parametrize(
    "extra, values",
    [
        (["</s>", "<EOT>", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>", "<|im_start|>"], {}),
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|fim_prefix|>"], {}),
        (["<|fim_pad|>", "<|own_pad|>"], {"fim_pad_token_id": 260}),
        (["<|return|>", "<|call|>"], {"eos_token_id": 259}),
    ],
)
def test_the_end_tokens_are_llama_cpps(extra, values, llama_folder, tmp_path):
    tokens, kinds = tiny_gguf.vocabulary(*extra), dict.fromkeys(extra, 3)
    path = with_tokens(llama_folder, tmp_path / "m.gguf", tokens, kinds, **values)
    theirs = re.findall(r"EOG token += (\d+)", llama_tokenize(path, "a")[1])
    assert set(end_tokens(read_gguf(path))) == set(map(int, theirs))


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.NORMAL, TokenType.USER_DEFINED])
def test_only_a_control_token_spelt_as_html_ends_a_reply(kind, llama, llama_folder, tmp_path):
    reply, tokens = run(llama, 6).tokens, tiny_gguf.vocabulary()
    tokens[reply[3]] = "</s>"
    path = with_tokens(llama_folder, tmp_path / "m.gguf", tokens, {"</s>": int(kind)})
    text = mlx_mtp.generate(*mlx_mtp.load(path), tiny.PROMPT, max_tokens=6)
    whole = bytes(reply).decode().replace(chr(reply[3]), "</s>")
    assert text == (whole.partition("</s>")[0] if kind == TokenType.CONTROL else whole)
