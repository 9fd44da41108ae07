"""Runs the manual's commands and Python. Tiny models stand in for the ones that it names."""

import json
import re
import shlex
import shutil
import weakref
from pathlib import Path

import pytest
import tiny_gguf
import tiny_vision
from command import mlx_mtp
from served import serving

from mlx_mtp.cli import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMAND = re.compile(r"^(?: {4}|\$ )?(?:mlx_mtp|scripts/run) ([a-z]+(?: .*)?)$", re.MULTILINE)
# Added to a command, so that it ends in seconds.
QUICK = {
    "compare": "--engines mlx_mtp --depths 1 --prompts short --tokens 4 --runs 1",
    "doctor": "--model M",
    "generate": "-m 8",
    "train": "--tokens 64 --context 32 --batch-size 2 --epochs 1",
    "verify": "-m 8",
}


def text_of(page):
    """With continued lines joined."""
    return page.read_text().replace("\\\n", "")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def commands(page):
    indented = re.findall(r"^ {4}\S.*", text_of(page), re.MULTILINE)
    code = "\n".join([*indented, *blocks(page, "(?:sh|console)")])
    lines = (re.sub(r"\[(--\S+)\]", r"\1", line) for line in COMMAND.findall(code))
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def desk(hub, llama_folder, qwen_folder, tmp_path, monkeypatch):
    """A folder, and a Hub, with everything that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r"[\w-]+/[A-Z][\w.-]+", " ".join(map(Path.read_text, PAGES))):
        hub.repos[name] = qwen_folder if "Qwen" in name else llama_folder
    hub.repos["mlx-community/Qwen3.5-9B-4bit"], _ = tiny_vision.write(tmp_path / "sees", "qwen3_5")
    for name in ("before.png", "after.png"):
        tiny_vision.picture().save(name)
    for name in ("M", "PATH", "my-model"):
        shutil.copytree(qwen_folder, name)
    Path("presets.ini").write_text(blocks(ROOT / "docs/presets.md", "ini")[0])
    gguf = tiny_gguf.write(tmp_path / "Qwen3.6-27B-Q4_K_M.gguf", *tiny_gguf.converted(qwen_folder))
    hub.repos["unsloth/Qwen3.6-27B-MTP-GGUF"] = gguf.parent


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_the_commands_run(page, desk, monkeypatch):
    for name, *flags in commands(page):
        monkeypatch.setenv("MLX_MTP_CHECK", str(int(name == "tune")))
        assert name in cli.commands
        if name == "serve":
            serve(flags)
        else:
            result = mlx_mtp(name, *flags, *QUICK.get(name, "").split(), stdin=b"/quit\n")
            assert result.status == 0, (name, flags, result.err)


def serve(flags):
    request = re.search(r"-d '(.*)'", (ROOT / "docs/server.md").read_text())[1]
    with serving("M", *flags, "--model", "M", "--port", 0) as server:
        answer = server.raw(json.loads(request) | {"max_tokens": 4})
        assert json.loads(answer.text)["choices"][0]["message"]["content"]


def test_the_python_runs(desk, capsys):
    """In one namespace, since a page may go on from the API's first example."""
    names = {"prompts": ["Hello there", "Hello there again"]}
    for page in ("README", "docs/api", "docs/presets", "docs/distributed", "docs/images"):
        for block in blocks(ROOT / f"{page}.md", "python"):
            exec(block, names)
    assert names["text"] and names["cache"].nbytes and capsys.readouterr().out


def test_the_guides_python_runs_and_the_notebooks_frees_its_model(desk):
    exec(*blocks(ROOT / "docs/guides/speed-up.md", "python"), {})
    *working, freeing = blocks(ROOT / "docs/guides/notebook.md", "python")
    names = {}
    for block in working:
        exec(block, names)
    weights = weakref.ref(names["model"].layers[0].mlp.down_proj.weight)
    exec(freeing, names)
    assert weights() is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles}
