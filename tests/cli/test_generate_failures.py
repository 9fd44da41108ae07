"""`mlx_mtp generate`, given bad input or cut short."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
import tiny
from command import mlx_mtp


@pytest.mark.parametrize(
    "flags, cause, cure",
    [
        (["-p", ""], "the prompt is empty", "--prompt"),
        (["-p", "-"], "the prompt is empty", "--prompt"),
        (["-p", "x" * 5000], "context of 4,096", "shorten"),
        (["-p", "caf\udce9"], "not UTF-8", "UTF-8"),
        (["--system-prompt", "caf\udce9"], "not UTF-8", "UTF-8"),
        (["--depth", "-1"], "--depth is -1", "0 to 31"),
        (["--depth", "99"], "--depth is 99", "0 to 31"),
        (["-m", "0"], "--max-tokens is 0", "1 or more"),
        (["--temp", "nan"], "--temp is nan", "0 or more"),
        (["--top-p", "95"], "--top-p is 95", "0 to 1"),
        (["--logit-bias", "[1]"], "--logit-bias", "JSON object"),
        (["--logit-bias", '{"the": 1}'], "--logit-bias", "token id"),
        (["--model", "/no/such/folder"], "neither a folder", "check the path"),
        (["--model", "~no_such_user/model"], "neither a folder", "check the path"),
        (["--head", "/no/such/head"], "neither a folder", "check the path"),
        (["--adapter-path", "/no/such/folder"], "adapter_config.json", "mlx_lm.lora"),
        (["--trace", "/no/such/trace"], "not a folder", "--trace"),
        (["--prompt-cache-file", __file__], "not a prompt cache", "mlx_lm.cache_prompt"),
        (["--extra-eos-token", "STOP"], "not a token", "--stop"),
        (["--drafter", "model"], "none is given", "--draft-model"),
        (["--chat-template-config", '{"tokenize": true}'], "template failed", "change the flags"),
        (["--temprature", "1"], "No such option", "--help"),
    ],
    ids=lambda value: " ".join(value)[:30].encode(errors="replace") if type(value) is list else "",
)
def test_bad_flags(llama_folder, flags, cause, cure):
    mlx_mtp("generate", "--model", llama_folder, *flags).assert_refused(cause, cure)


@pytest.mark.parametrize(
    "file, kept, cause, cure",
    [
        ("model-00002-of-00002.safetensors", 0, "cut off", "download it again"),
        ("model-00002-of-00002.safetensors", 100, "cut off", "download it again"),
        ("model-00002-of-00002.safetensors", -1, "cut off", "download it again"),
        ("model-00002-of-00002.safetensors", None, "lacks model-00002", "download"),
        ("config.json", 50, "not JSON", "fetch it again"),
        ("config.json", None, "no config.json", "name a model's folder"),
        ("tokenizer.json", 50, "cannot load", "files are whole"),
    ],
)
def test_damaged_files(qwen_folder, tmp_path, file, kept, cause, cure):
    path = shutil.copytree(qwen_folder, tmp_path / "model") / file
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    mlx_mtp("generate", "--model", path.parent).assert_refused(cause, cure)


def test_a_head_of_another_model(llama_folder, qwen_folder):
    for model, head in ((llama_folder, qwen_folder), (qwen_folder, llama_folder)):
        result = mlx_mtp("generate", "--model", model, "--head", head)
        result.assert_refused("belongs to another model", "--head")


def test_mtp_asked_of_a_model_with_no_head(tmp_path):
    folder = tiny.write_qwen(tmp_path, head=False)
    mlx_mtp("generate", "--model", folder, "--drafter", "mtp").assert_refused("stripped", "--head")


def test_standard_input_that_is_not_utf8(llama_folder):
    result = mlx_mtp("generate", "--model", llama_folder, "-p", "-", stdin="Hi".encode("utf-16"))
    result.assert_refused("not UTF-8", "save it as UTF-8")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_quietly(llama_folder, flags):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        result = mlx_mtp("generate", "--model", llama_folder, "-m", 5, *flags, stdout=pipe)
    assert result == (128 + signal.SIGPIPE, "", "")


def start(folder, *flags, **environment):
    command = [sys.executable, "-m", "mlx_mtp", "generate", "--model", folder, *flags]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A background job ignores Ctrl-C, and would hand that down.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_ctrl_c_ends_quietly_and_keeps_the_trace(tmp_path):
    folder = tiny.write_llama(tmp_path, max_position_embeddings=10**6)
    process = start(folder, "-m", "-1", "--depth", "3", "--trace", tmp_path / "trace")
    process.stdout.read(20)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 128 + signal.SIGINT)
    assert json.loads((tmp_path / "trace").read_text().splitlines()[0])["position"] == 1


# Not skips, which CI forbids: a Mac has no such device, and compiles nothing.
if sys.platform == "linux":

    @pytest.mark.parametrize("flags", [[], ["--json"]])
    def test_a_full_disk_under_the_output(llama_folder, flags):
        with Path("/dev/full").open("w") as full:
            result = mlx_mtp("generate", "--model", llama_folder, "-m", 5, *flags, stdout=full)
        result.assert_refused("No space left", "make room")

    def test_a_full_disk_under_the_trace(llama_folder):
        result = mlx_mtp("generate", "--model", llama_folder, "-m", 5, "--trace", "/dev/full")
        assert len(result.out) == 6  # the text is not lost
        result._replace(out="").assert_refused("No space left", "--trace")


if sys.platform == "linux" and mx.default_device() == mx.cpu:

    def test_without_a_compiler_it_says_so_once_and_runs(llama_folder, tmp_path):
        environment = {"CXX": str(tmp_path / "no-compiler"), "MLX_MTP_CACHE": str(tmp_path)}
        process = start(llama_folder, "-m", "5", "--json", **environment)
        out, err = process.communicate()
        assert process.returncode == 0 and err.count("found no C++ compiler") == 1
        assert json.loads(out)["backend"] == "stock"
