"""Tiny checkpoints with the markers and template styles of the models that agents use."""

import json

import tiny

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>"]
MARKERS += ['<|"|>', "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
THINK, END_THINK, CALL = range(tiny.OTHER_END + 1, tiny.OTHER_END + 4)

# As in Qwen3.5's: one system message, arguments as a mapping, and reasoning that the prompt opens
# and that is dropped once the user has spoken again.
_TEMPLATE = (
    "{% set last = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role not in ('user', 'assistant', 'tool') + ('system',) * loop.first %}"
    "{{ raise_exception('misplaced ' + m.role) }}{% endif %}"
    "<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.user %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ '' + m.content }}"
    "{% for c in m.tool_calls %}{% set tool_call = c.function %}CALL{% endfor %}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\nOPENING{{ reasoning_effort }}{% endif %}"
)
_EACH = "{% for k, v in tool_call.arguments.items() %}"
_CALLS = {
    "qwen3_coder": "<tool_call>\n<function={{ tool_call.name }}>\n"
    + _EACH
    + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "json_tools": '<tool_call>\n{"name": "{{ tool_call.name }}", '
    '"arguments": {{ tool_call.arguments | tojson }}}\n</tool_call>',
    "glm47": "<tool_call>{{ tool_call.name }}"
    + _EACH
    + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    "gemma4": "<|tool_call>call:{{ tool_call.name }}{{ tool_call.arguments }}<tool_call|>",
}
STYLES = list(_CALLS)


def write(folder, style, write_model=tiny.write_qwen, **config):
    write_model(folder, **config)
    vocabulary = (folder / "tokenizer.json").read_text()
    for token, marker in enumerate(MARKERS, THINK):
        vocabulary = vocabulary.replace(f'"<|spare_{token}|>"', json.dumps(marker))
    (folder / "tokenizer.json").write_text(vocabulary)
    opening = "<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}"
    template = _TEMPLATE.replace("CALL", _CALLS[style])
    template = template.replace("OPENING", opening if style == "qwen3_coder" else "")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": template}))
    return folder


def tool(name, /, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(content):
    return {"role": "user", "content": content}


READ = tool(
    "read",
    ["path"],
    path={"type": "string", "maxLength": 8},
    lines={"anyOf": [{"type": "integer", "minimum": 0, "maximum": 99}, {"type": "null"}]},
)
READ["function"]["parameters"]["additionalProperties"] = False
XML_CALL = (
    "<tool_call>\n<function=read>\n<parameter=path>\n12\n</parameter>\n"
    "<parameter=lines>\n3\n</parameter>\n</function>\n</tool_call>"
)
JSON_CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "12", "lines": 3}}\n</tool_call>'
ARGUMENTS = {"path": "12", "lines": 3}


def written(style, name, arguments):
    """A call as the family's published templates write it."""
    if style == "json_tools":
        return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"
    if style == "gemma4":
        return f"<|tool_call>call:{name}{_as_gemma(arguments)}<tool_call|>"
    bare = {k: v if isinstance(v, str) else _json(v) for k, v in arguments.items()}
    if style == "glm47":
        tags = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in bare.items())
        return f"<tool_call>{name}{''.join(tags)}</tool_call>"
    tags = (f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in bare.items())
    return f"<tool_call>\n<function={name}>\n{''.join(tags)}</function>\n</tool_call>"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_as_gemma(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)
