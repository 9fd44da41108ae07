"""`mlx_mtp chat`."""

import json
import re
import shlex
import shutil
import sys
from itertools import count

import mlx.core as mx
import mlx_lm
import pexpect
import pytest
from agent_models import user
from command import mlx_mtp
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import DummyInput
from scripted import run_mlx_lm

from mlx_mtp.chat import Reply

FLAGS = "-m", 8, "--system-prompt", "Answer as a sphinx would."


def expected(stock, *texts):
    messages, replies = [{"role": "system", "content": FLAGS[-1]}], []
    for text in texts:
        messages.append(user(text))
        prompt = stock[1].apply_chat_template(messages, add_generation_prompt=True)
        replies.append(run_mlx_lm(stock, 8, prompt).text)
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies


@pytest.mark.parametrize(
    "typed", [b"one\n\ntwo\\\nlines\n", b"\xef\xbb\xbfone\r\n \r\ntwo\\\r\nlines"]
)
def test_the_turns_are_mlx_lms_and_the_second_is_warm(folder, stock, typed):
    result = mlx_mtp("chat", "--model", folder, *FLAGS, stdin=typed)
    assert result.out.splitlines() == expected(stock, "one", "two\nlines")
    first, second = re.findall(r"read (\d+) tokens \((\d+) cached\)", result.err)
    assert int(first[1]) == 0 and int(second[1]) >= int(first[0])


def test_reset_undo_and_quit(folder, stock):
    typed = b"zero\n/reset\none\nwrong\n/undo\ntwo\n/quit\nnever\n"
    replies = mlx_mtp("chat", "--model", folder, *FLAGS, stdin=typed).out.splitlines()
    assert [replies[1], *replies[3:]] == expected(stock, "one", "two")


@pytest.mark.parametrize(
    ("typed", "cause", "cure"),
    [
        (b"a" * 99, "context size", "shorten"),
        (b"\xff", "UTF-8", "save"),
        (b"/rest", "not a command", "/reset"),
    ],
)
def test_a_piped_message_that_is_refused_ends_it(llama_folder, typed, cause, cure):
    mlx_mtp("chat", "--model", llama_folder, "-c", 64, stdin=typed).assert_refused(cause, cure)


def test_at_a_terminal_a_refusal_and_ctrl_c_end_only_their_turn(llama_folder, monkeypatch):
    real, calls, typed = Reply.add, count(), iter(["a" * 200, "one", None, "two", "/quit"])

    def add(*arguments, **keywords):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments, **keywords)

    def ask(editor):
        if (line := next(typed)) is None:
            raise KeyboardInterrupt
        return line

    monkeypatch.setattr(Reply, "add", add)
    monkeypatch.setattr("prompt_toolkit.PromptSession.prompt", ask)
    monkeypatch.setattr(sys.modules["mlx_mtp.cli.chat"], "_at_terminal", lambda: True)
    with create_app_session(input=DummyInput()):
        result = mlx_mtp("chat", "--model", llama_folder, "-c", 150, *FLAGS)
    assert (result.status, len(result.out.strip())) == (0, 3 + 8) and "context size" in result.err


def test_at_a_terminal_a_paste_is_one_message_and_a_slip_is_none(llama_folder, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from mlx_mtp.cli import main; main()"
    command = shlex.join(
        map(str, [sys.executable, "-c", script, "chat", "--model", llama_folder, *FLAGS])
    )
    replies = tmp_path / "replies"
    chat = pexpect.spawn("sh", ["-c", f"exec {command} >{shlex.quote(str(replies))}"], timeout=200)
    paste, up, left = "\x1b[200~one\r\rtwo\x1b[201~", "\x1b[A", "\x1b[D"
    for keys in (paste, "/rest", "/usr/bin is", f"{up}{left}{left}a\x1b\r", " /rest", "/quit"):
        chat.expect_exact("\x1b[?2004h")  # the editor asks the terminal to mark a paste
        chat.send(keys + "\r")
    chat.expect(pexpect.EOF)
    texts = "one\n\ntwo", "/usr/bin is", "/usr/bin a\nis", " /rest"
    assert replies.read_text().splitlines() == expected(mlx_lm.load(llama_folder), *texts)


HOT = {"do_sample": True, "temperature": 3, "top_k": 9}


@pytest.mark.parametrize(
    ("published", "typed", "same_as"),
    [
        (HOT, "", "--temp 3 --top-k 9"),
        (HOT, "--temp 2", "--temp 2 --top-k 9"),
        (HOT | {"do_sample": False}, "", ""),
        ({"temperature": 1.2, "top_p": None}, "", "--temp 1.2"),
        ({"do_sample": True}, "", "--temp 1"),
        ({"repetition_penalty": 9}, "", "--repetition-penalty 9 --repetition-context-size 0"),
    ],
)
def test_the_publishers_sampling_is_the_default(llama_folder, tmp_path, published, typed, same_as):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(published))
    flags = "--model", folder, "-m", 24, "--seed", 1
    result = mlx_mtp("chat", *flags, *typed.split(), stdin=b"hello")
    assert result.out == mlx_mtp("generate", *flags, *same_as.split()).out
    assert ("generation_config.json" in result.err) == bool(same_as)
    assert (result.out == mlx_mtp("generate", *flags).out) == (not same_as)


def test_the_weights_stay_wired_between_replies(llama_folder, monkeypatch):
    limits, facts = [0], mx.device_info() | {"max_recommended_working_set_size": 2**40}
    monkeypatch.setattr(mx, "device_info", lambda *_: facts)
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or limits[-2])
    assert mlx_mtp("chat", "--model", llama_folder, "-m", 2, stdin=b"one\ntwo\n").status == 0
    assert limits[-6:] == [2**40] * 5 + [0], "each reply sets the limit and restores it"
