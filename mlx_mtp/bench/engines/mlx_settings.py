"""Starts the engines on MLX: `mlx_mtp serve` of this install or of another, and stock mlx-lm."""

import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ... import device, machine
from ...errors import MTPError
from ...files import fingerprint
from ...options import OPTIONS
from ..results.row import BASELINE, MLX_LM, OURS
from .child import output_of
from .server import Engine, Job, Json

# transformers imports PyTorch wherever it finds it, which would count as the server's memory.
_MAIN = 'import sys; sys.modules["torch"] = None; from mlx_mtp.cli import main; main()'
# `serve` would take what is left unsaid from the checkpoint's generation_config.json.
_NEUTRAL = {"temp": 0, "top_p": 1, "top_k": 0, "min_p": 0}
for _kind in ("repetition", "presence", "frequency"):
    _NEUTRAL |= {f"{_kind}_penalty": 0, f"{_kind}_context_size": 20}
_SOURCES = (".py", ".cpp", ".h", ".metal", ".cu", ".cuh")


class Install(NamedTuple):
    """One copy of mlx_mtp."""

    name: str
    version: str
    python: str
    path: str  # its PYTHONPATH
    fingerprint: str  # of its sources, since a checkout changes without a new version number


def this_install() -> Install:
    version = f"{OURS} {machine.version('mlx-mtp')} on MLX {machine.version('mlx')}"
    sources = _sources(Path(__file__).parents[3])
    return Install(OURS, version, sys.executable, os.pathsep.join(sys.path), sources)


def find_baseline(named: str | Path) -> Install:
    """A checkout runs on this environment's packages, and a virtual environment on its own."""
    folder = Path(named).expanduser().absolute()
    if (folder / "mlx_mtp/cli").is_dir():
        sources, git = _sources(folder), (folder / ".git").exists() and shutil.which("git")
        commit = git and output_of([git, "-C", folder, "describe", "--always", "--dirty"]).strip()
        version = f"{BASELINE}: checkout {commit or sources}"
        return Install(BASELINE, version, sys.executable, str(folder), sources)
    if site := next(folder.glob("lib/python*/site-packages/mlx_mtp-*.dist-info"), None):
        version = f"{BASELINE}: {site.stem.replace('-', ' ')}"
        return Install(BASELINE, version, str(folder / "bin/python"), "", _sources(site.parent))
    raise MTPError(
        f"{named} holds no mlx_mtp; give --baseline a checkout, or a virtual environment with it"
    )


def serving(install: Install, options: dict[str, Any], threads: int | None) -> Engine:
    """`options` are the flags of `mlx_mtp serve`, by their keywords."""
    command = [install.python, "-P", "-c", _MAIN, "serve", "--device", device.current()]
    for name, value in (_NEUTRAL | options).items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            command += [flag] if value else [f"--no{flag[1:]}"] * (name in OPTIONS)
        elif value is not None:
            command += [flag, json.dumps(value) if isinstance(value, dict) else str(value)]

    def bodies(job: Job) -> list[Json]:
        fields = {"max_tokens": job.max_tokens, "seed": job.options["seed"]}
        fields |= {"cache_prompt": False, "return_stats": True}
        return [fields | {"prompt": ids} for ids in job.prompts]

    env = _environment(install.path, threads)
    return Engine(install.name, command, env, "/v1/completions", bodies)


def stock(setup: dict[str, Any], threads: int | None) -> Engine:
    """`setup` holds the arguments of `Stock`."""
    module = f"{__package__}.stock"
    command = [sys.executable, "-P", "-m", module, device.current(), json.dumps(setup)]
    env = _environment(os.pathsep.join(sys.path), threads)
    return Engine(MLX_LM, command, env, "/", lambda job: [asdict(job)])


def _environment(path: str, threads: int | None) -> dict[str, str]:
    """With this PYTHONPATH and -P, no random.py that lies in the user's folder is imported."""
    env = os.environ | {"PYTHONPATH": path, "TRANSFORMERS_VERBOSITY": "error"}
    env.pop("MLX_MTP_API_KEY", None)
    env.setdefault("MLX_MTP_CHECK", "load")  # or an idle server would work in another's time
    return env | dict.fromkeys(("MLX_MTP_THREADS", "OMP_NUM_THREADS") * bool(threads), str(threads))


def _sources(root: Path) -> str:
    folders = ["mlx_mtp"] if device.current() == "cpu" else ["mlx_mtp", "metal", "cuda"]
    files = (file for folder in folders for file in sorted((root / folder).rglob("*.*")))
    return fingerprint(file for file in files if file.suffix in _SOURCES)
