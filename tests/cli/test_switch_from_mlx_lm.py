"""What runs with mlx-lm runs here: its names, its keywords and its flags."""

import inspect
import shlex

import mlx.nn as nn
import mlx_lm
import pytest
from command import mlx_mtp as command
from other_families import write_other
from scripted import run, run_mlx_lm

import mlx_mtp
from mlx_mtp.cli import cli


def test_every_export_is_there_with_its_arguments():
    assert set(mlx_lm.__all__) <= set(mlx_mtp.__all__)
    assert mlx_mtp.__version__ in command("--version").out
    for name in set(mlx_lm.__all__) - {"__version__"}:
        theirs, ours = (
            [
                (p.name, p.default)
                for p in inspect.signature(getattr(module, name)).parameters.values()
                if p.kind != p.VAR_KEYWORD
            ]
            for module in (mlx_lm, mlx_mtp)
        )
        assert ours[: len(theirs)] == theirs


def test_convert_takes_a_function_that_chooses_the_layers(llama_folder, tmp_path):
    mlx_mtp.convert(
        llama_folder, str(tmp_path / "out"), True, quant_predicate=lambda path, _: "mlp" in path
    )
    layer = mlx_lm.load(str(tmp_path / "out"))[0].layers[0]
    assert isinstance(layer.mlp.up_proj, nn.QuantizedLinear)
    assert isinstance(layer.self_attn.q_proj, nn.Linear)
    assert (tmp_path / "out/mtp.safetensors").exists()


def test_a_keyword_without_effect_gets_one_warning(llama_folder, caplog):
    loaded = mlx_mtp.load(llama_folder)
    expected = run_mlx_lm(loaded, 20, max_kv_size=8).tokens
    assert [run(loaded, 20, max_kv_size=8).tokens for _ in range(2)] == [expected] * 2
    assert caplog.text.count("max_kv_size has no effect") == 1


def test_a_depth_on_a_model_that_cannot_draft_gets_a_warning(tmp_path, caplog):
    loaded = mlx_mtp.load(write_other(tmp_path, "mamba"))
    texts = (m.generate(*loaded, "Hi", max_tokens=9, num_draft_tokens=3) for m in (mlx_lm, mlx_mtp))
    assert len(set(texts)) == 1 and "cannot be rolled back" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "generate --max-kv-size 8",
        "generate --use-default-chat-template",
        "generate --system-prompt Hi --ignore-chat-template",
        "chat --max-kv-size 8",
        "chat --pipeline",
    ],
)
def test_a_flag_without_effect_gets_one_warning(llama_folder, line):
    result = command(*line.split(), "--model", llama_folder, "-m", 4, stdin=b"One\nTwo\n")
    (warning,) = (said for said in result.err.splitlines() if "no effect" in said)
    assert result.status == 0 and warning.startswith(f"warning: {line.split()[1]}")


@pytest.mark.parametrize("name", cli.commands)
def test_help_has_defaults_and_an_example_that_parses(name):
    text = command(name, "--help").out
    assert "[default: " in text or name == "inspect"
    _, called, *arguments = shlex.split(text.partition("Example:")[2])
    assert called == name and cli.commands[name].make_context(name, arguments).params
