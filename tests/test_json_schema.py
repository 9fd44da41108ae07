"""A schema, from Python, the commands and presets."""

import json

import agent_models
import jsonschema
import pytest
import tiny
from command import mlx_mtp as command
from scripted import run

import mlx_mtp

SCHEMA = {
    "type": "object",
    "properties": {"a long key": {"type": "boolean"}, "name": {"type": "string", "maxLength": 4}},
    "required": ["a long key", "name"],
    "additionalProperties": False,
}


def test_the_reply_fits_and_what_is_forced_is_drafted(loaded):
    given = {"json_schema": SCHEMA, "temp": 2, "seed": 1, "drafter": "auto"}
    ours = run(loaded, 99, depth="auto", **given)
    jsonschema.validate(json.loads(ours.text), SCHEMA)
    forced = [cycle for cycle in ours.stats.trace if cycle.drafter == "grammar"]
    assert sum(cycle.accepted for cycle in forced) >= len("long key")
    assert ours.text == run(loaded, 99, depth=0, **given).text
    assert mlx_mtp.batch_generate(*loaded, [tiny.PROMPT] * 2, **given).texts == [ours.text] * 2


def test_it_starts_after_the_reasoning_that_a_prompt_opens(tmp_path):
    loaded = mlx_mtp.load(agent_models.write(tmp_path, "qwen3_coder", tiny.write_llama))
    given = {"json_schema": {"const": 7}, "logit_bias": {agent_models.END_THINK: 99}}
    assert mlx_mtp.generate(*loaded, "Hi", **given) == "7"
    assert mlx_mtp.generate(*loaded, "Hi<think>\n", **given).replace("\n", "") == "</think>7"


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_the_commands_take_it_as_a_flag_a_file_or_a_key(llama_folder, tmp_path, name):
    def said(*flags):
        return command(name, "--model", llama_folder, *flags, stdin=b"hello")

    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), "utf-8-sig")
    (presets := tmp_path / "presets.ini").write_text(f"j = {json.dumps(SCHEMA)}")
    text = said("--json-schema", json.dumps(SCHEMA)).out
    jsonschema.validate(json.loads(text), SCHEMA)
    assert text == said("-jf", file).out == said("--models-preset", presets).out
    said("--json-schema", "[1]").assert_refused("--json-schema is [1]", "an object")
    said("-jf", presets).assert_refused("presets.ini is", "JSON Schema")
    said("-j", '{"type": "array", "uniqueItems": true}').assert_refused("uniqueItems", "take it")
