"""A reply splits the same way wherever its text is cut."""

import json
import random
from types import SimpleNamespace

import pytest
from agent_models import ARGUMENTS, READ, XML_CALL
from mlx_lm.tool_parsers import mistral, qwen3_coder

from mlx_mtp.chat import Reply, ToolStyle

THINKER = SimpleNamespace(think_start="<think>", think_end="</think>")
BROKEN = "<tool_call>\nno function\n</tool_call>"


def split(text, size, thinking, parser=qwen3_coder, tools=(READ,)):
    style = ToolStyle(parser.tool_call_start, parser.tool_call_end, parser.parse_tool_call)
    reply, starts = Reply(THINKER, thinking, style, tools), range(0, len(text), size)
    pieces = [p for start in starts for p in reply.add(text[start : start + size])]
    pieces += reply.add("", last=True)
    texts = (
        "".join(p.text for p in pieces if p.kind == k) for k in ("reasoning_content", "content")
    )
    return *texts, [json.loads(piece.call.arguments) for piece in pieces if piece.call]


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        (f"last words</think>{XML_CALL}", True, ("last words", "", [ARGUMENTS])),
        (f"\na < b\n</think>\n\nSo:\n\n{XML_CALL}\n", True, ("a < b", "So:", [ARGUMENTS])),
        (f"never closed\n{XML_CALL}", True, ("never closed", "", [ARGUMENTS])),
        ("cut short </thi", True, ("cut short </thi", "", [])),
        ("\n<think>\nown\n</think>\n\nyes ", False, ("own", "yes ", [])),
        ("  a <think> tag </think>\n", False, ("", "  a <think> tag </think>\n", [])),
        ("<thin", False, ("", "<thin", [])),
        (BROKEN, False, ("", BROKEN, [])),
        (XML_CALL[:-12], False, ("", XML_CALL[:-12], [])),
    ],
)
def test_a_reply_in_rounds_of_any_size(text, thinking, expected):
    for size in (*range(1, 25), len(text)):
        assert split(text, size, thinking) == expected


def test_random_replies_do_not_depend_on_their_rounds():
    draw = random.Random(0)
    parts = ["<think>", "</think>", "<tool_call>", "</tool_call>", XML_CALL, "<", "\n", " ", "a"]
    for _ in range(300):
        text, thinking = "".join(draw.choices(parts, k=7)), draw.random() < 0.5
        assert split(text, draw.randint(1, 9), thinking) == split(text, len(text), thinking)


def test_without_tools_a_call_is_text():
    assert split(XML_CALL, 3, False, tools=()) == ("", XML_CALL, [])


def test_a_style_without_an_end_runs_to_the_end():
    assert split('Ok [TOOL_CALLS]read[ARGS]{"path": "a"}', 2, False, mistral) == (
        "",
        "Ok",
        [{"path": "a"}],
    )
