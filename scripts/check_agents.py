"""Runs the real Codex and OpenCode against `serve`, until each has written a file.

    npm install --prefix /tmp/agents @openai/codex opencode-ai
    python -m scripts.check_agents --codex PATH --opencode PATH

The checkpoint is tiny and scripted, so this checks the protocols and not a model. Each agent gets
an empty home folder, and its update checks, telemetry and model lists are off. The server is its
proxy too, so a request for any other host ends in the server's log.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

CODEX = """
model = "local"
model_provider = "mlx"
model_context_window = 131072
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.mlx]
name = "mlx_mtp"
base_url = "{url}/v1"
wire_api = "responses"
"""
OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
OPENCODE_PACKAGES = ("@ai-sdk/openai-compatible", "@ai-sdk/anthropic", "@ai-sdk/openai")
THINKING = "I will write it.\n</think>\n\n"


def codex(
    program: str, home: Path, url: str, target: Path, text: str
) -> tuple[list[str], dict[str, str], str]:
    """The command, its environment, and the call that the model is to make."""
    from agent_models import written

    (home / "config.toml").write_text(CODEX.format(url=url))
    call = written("qwen3_coder", "exec_command", {"cmd": f"printf %s '{text}' > {target}"})
    command = [program, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    return command, {"CODEX_HOME": str(home)}, call


def opencode(
    package: str, program: str, home: Path, url: str, target: Path, text: str
) -> tuple[list[str], dict[str, str], str]:
    from agent_models import written

    models = {"local": {"limit": {"context": 131072, "output": 8192}}}
    provider = {"npm": package, "options": {"baseURL": f"{url}/v1", "apiKey": "none"}}
    config = {"provider": {"mlx": provider | {"models": models}}, "model": "mlx/local"}
    config |= {"share": "disabled", "autoupdate": False}
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF}
    environment |= {"npm_config_offline": "true", "npm_config_registry": url}  # for its plugins
    environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
    call = written("qwen3_coder", "write", {"filePath": str(target), "content": text})
    return [program, "run", "--pure", "--title", "check"], environment, call


def shortened(folder: Path) -> str:
    """The checkpoint's template, cut down: agents' prompts would be 40,000 of its tokens."""
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    template = template.replace("tools | tojson", "tools | map(attribute='function.name') | join")
    return template.replace("'' + m.content", "m.content[-1500:]")


@click.command()
@click.option("--codex", "codex_program", metavar="PATH")
@click.option("--opencode", "opencode_program", metavar="PATH")
def main(codex_program: str | None, opencode_program: str | None) -> None:
    import agent_models
    import tiny
    from served import say, serving

    agents = {"Codex": partial(codex, codex_program)} if codex_program else {}
    for package in OPENCODE_PACKAGES if opencode_program else ():
        agents[f"OpenCode with {package}"] = partial(opencode, package, opencode_program)
    if not agents:
        raise click.UsageError("name an agent with --codex or --opencode")
    # The model obeys the last order in its prompt, so the file's text is what ends the loop.
    text, failed = f'END = "</parameter>"\n    {say(THINKING + "All done.")}\n', False
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()
        agent_models.write(folder, "qwen3_coder", tiny.write_llama, max_position_embeddings=2**17)
        flags = "--alias", "local", "--chat-template-kwargs", '{"enable_thinking": true}'
        flags += "--chat-template", shortened(folder)
        with serving(folder, *flags) as server:
            url = f"http://127.0.0.1:{server.port}"
            for index, (name, prepare) in enumerate(agents.items()):
                (project := (home := Path(scratch, f"home{index}")) / "project").mkdir(parents=True)
                target, logged = project / "made.txt", len(server.log.read_text())
                command, environment, call = prepare(home, url, target, text)
                environment |= {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(project)}
                environment |= {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
                run = subprocess.run(
                    [*command, say(THINKING + call)],
                    cwd=project,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=300,
                )
                right = target.exists() and target.read_text() == text and "All done." in run.stdout
                click.echo(f"{name}: {'wrote the file and finished' if right else 'FAILED'}")
                click.echo(server.log.read_text()[logged:])
                if not right:
                    click.echo(run.stdout + run.stderr, err=True)
                    failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
