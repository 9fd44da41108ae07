"""An option that is declared in one place arrives everywhere."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from command import mlx_mtp as command

import mlx_mtp

ROOT = Path(__file__).parents[1]
ZEST = """    zest: int = option(
        0, number(0, 99, whole=True), "Made up.", also="-z gusto",
        llama="--verve -vv verve", means=lambda halves: halves // 2)
"""


def arrivals(folder):
    """Runs in the changed package. What each way in gives a request, or says."""
    from mlx_mtp import server
    from mlx_mtp.bench.engines.mlx_settings import serving, this_install
    from mlx_mtp.bench.sweep import calls
    from mlx_mtp.bench.sweep.matrix_file import read_matrix
    from mlx_mtp.engine import Request
    from mlx_mtp.server import protocols

    seen, got, start, pools = [], {}, Request.start, []
    Request.start = lambda request, *more: seen.append(request.options) or start(request, *more)

    def last():
        return [seen[-1].zest, seen[-1].tree]

    mlx_mtp.generate(*mlx_mtp.load(folder), "Hi", max_tokens=1, zest=1, tree=True)
    got["python"] = last()
    Path("p.ini").write_text("[ours]\nzest = 4\ntree = on\n[theirs]\nLLAMA_ARG_VERVE = 10\n")
    for line in (
        "generate --zest 2 --no-tree",
        "chat -z 3 --tree",
        "generate --models-preset p.ini --preset ours",
        "generate --models-preset p.ini --preset theirs",
        "generate -vv 12",
    ):
        assert command(*line.split(), "--model", folder, "-m", 1, stdin=b"Hi").status == 0
        got[line] = last()
    got["bad flag"] = command("generate", "-z", 100).err.partition("; see")[0]
    got["help"] = "Made up. [default: 0]" in command("serve", "--help").out

    Path("m.yml").write_text("zest: 7\ntree: off")
    (preset,) = read_matrix(Path("m.yml"), folder, {}).presets
    words = serving(this_install(), preset.options, None).command
    server.serve = lambda listener, pool, *others: pools.append(pool)
    command(*words[words.index("serve") :], "--model", folder, "--port", 0)
    got["matrix"] = last()
    calls.plan = lambda matrix, occasion: sys.exit(got.update(compare=matrix.presets[0].options))
    command("compare", "--zest", 8, "--tree")

    planner, said = pools[0].models[0].loaded.planner, [{"role": "user", "content": "Hi"}]
    for name, fields in {
        "ChatCompletions": {"messages": said, "zest": 9, "tree": True},
        "Completions": {"prompt": "Hi", "verve": 20},
        "Messages": {"messages": said, "gusto": 11, "tree": True},
        "Responses": {"input": "Hi", "zest": 12, "tree": True},
    }.items():
        store = [protocols.Store()] if name == "Responses" else []
        body = json.dumps(fields | {"max_tokens": 1}).encode()
        (plan,) = planner.plan(getattr(protocols, name)(*store, body).request)
        list(planner.engine.generate(plan.prompt, plan.keywords))
        got[name] = last()
    return got


def test_a_made_up_option_arrives_everywhere(llama_folder, tmp_path):
    for part in ("mlx_mtp", "metal", "cuda"):
        shutil.copytree(ROOT / part, tmp_path / part)
    declared = tmp_path / "mlx_mtp/options.py"
    declared.write_text(declared.read_text().replace("    # fmt: on", f"{ZEST}    # fmt: on"))
    script = f"""import json, sys
sys.path += {[str(ROOT / "tests"), str(ROOT / "tests/support")]}
sys.modules["torch"] = None
from mlx_mtp.cli import main
assert "mlx.core" not in sys.modules and "numpy" not in sys.modules, "--help would be slow"
import test_options
print(json.dumps(test_options.arrivals({str(llama_folder)!r})))"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert json.loads(printed) == {
        "python": [1, True],
        "generate --zest 2 --no-tree": [2, False],
        "chat -z 3 --tree": [3, True],
        "generate --models-preset p.ini --preset ours": [4, True],
        "generate --models-preset p.ini --preset theirs": [5, None],
        "generate -vv 12": [6, None],
        "bad flag": "error: --zest is 100; use a whole number from 0 to 99",
        "help": True,
        "matrix": [7, False],
        "compare": {"zest": 8, "tree": True},
        "ChatCompletions": [9, True],
        "Completions": [10, False],  # the server's flag is the default
        "Messages": [11, True],
        "Responses": [12, True],
    }
