"""Turns a request into a generation, or refuses it. None of this waits for the model."""

from dataclasses import dataclass
from typing import Any

from ..chat import Engine, Prompt, Reply, Tool, keeps_leading_space, take_stops
from ..presets import Preset
from .chat_fields import ChatFields
from .constraint import Constraint, Vocabulary
from .failures import Failure, bad_field
from .fields import Common, TextFields, read_fields
from .grammar import STYLES, Grammar
from .parameters import request_keywords, request_schema


@dataclass
class Plan:
    fields: Common
    model: str
    prompt: Prompt
    keywords: dict[str, Any]
    top_logprobs: int | None
    reply: Reply | None = None  # None for a plain completion


class Planner:
    """`presets` are the model names. The first answers a request that names none."""

    def __init__(self, engine: Engine, presets: dict[str, Preset]) -> None:
        self.engine, self.presets, self.vocabulary = engine, presets, Vocabulary(engine)

    def preset(self, name: str | None) -> Preset:
        # With one there is nothing to mistake, and clients of llama-server send any name.
        if not name or len(self.presets) == 1:
            return next(iter(self.presets.values()))
        if name not in self.presets:
            message = f"there is no model {name[:100]!r}; use one of {', '.join(self.presets)}"
            raise Failure(404, message, "model_not_found", "model")
        return self.presets[name]

    def text(self, body: bytes) -> Plan:
        fields = read_fields(TextFields, body)
        preset, prompt = (
            self.preset(fields.model),
            Prompt(self._ids(fields.prompt, fields.add_special_tokens)),
        )
        keywords = self.engine.admit(prompt, preset, request_keywords(self.engine, fields, preset))
        keywords["keep_leading_space"] = True
        if (schema := request_schema(fields)) is not None:
            keywords |= self._constrained(fields, None, schema, [], False, False)
        return Plan(fields, preset.name, prompt, keywords, fields.logprobs)

    def chat(self, body: bytes) -> Plan:
        fields, engine = read_fields(ChatFields, body), self.engine
        preset, style = self.preset(fields.model), engine.template.tool_style
        offered = [tool.model_dump(exclude_none=True) for tool in fields.tools]
        tools, forced = _chosen(offered, fields.tool_choice)
        kwargs = preset.template_kwargs | fields.template_kwargs
        prompt = engine.template.chat([turn.message for turn in fields.messages], offered, kwargs)
        # Tools that may not be called stay in the prompt, which keeps its prefix.
        opener = engine.template.encode(style.start) if offered and not tools else []
        given = request_keywords(engine, fields, preset, opener if len(opener) == 1 else [])
        keywords, schema = engine.admit(prompt, preset, given), request_schema(fields)
        if fields.begun and schema is not None:
            raise bad_field("response_format", "it needs a whole reply; drop the last message")
        if fields.begun is None and not fields.add_generation_prompt:
            raise bad_field("add_generation_prompt", "there is no reply to continue; leave it out")
        # A model that was not trained on its style of call tends to repeat one for ever.
        usual, wish = engine.template.takes_tools, fields.parallel_tool_calls
        parallel = (usual if wish is None else wish) and isinstance(fields.tool_choice, str)
        strict = style.name in STYLES and any(tool["function"].get("strict") for tool in tools)
        if bound := forced or strict or schema is not None:
            thinks = prompt.thinking or (False if kwargs.get("enable_thinking", True) else None)
            keywords |= self._constrained(fields, thinks, schema, tools, forced, parallel)
        keywords["keep_leading_space"] = bool(fields.begun) or keeps_leading_space(engine.tokenizer)
        reply = Reply(
            engine.tokenizer,
            prompt.thinking,
            style,
            tools,
            stops=take_stops(keywords),
            parallel_calls=parallel,
            calls_in_reasoning=not bound,
        )
        top = fields.top_logprobs if fields.logprobs else None
        return Plan(fields, preset.name, prompt, keywords, top, reply)

    def _constrained(
        self, fields: Common, prompt_thinks: bool | None, *wanted: Any
    ) -> dict[str, Any]:
        """`wanted` are the arguments of `Grammar.lark`."""
        if fields.ignore_eos:
            raise bad_field("ignore_eos", "JSON and enforced calls must end; leave it out")
        lark = Grammar(self.vocabulary.special, self.engine.template.tool_style).lark(*wanted)
        return {"logits_processors": [Constraint(self.vocabulary, lark, prompt_thinks)]}

    def _ids(self, prompt: Any, with_bos: bool) -> list[int]:
        match prompt:
            case [str() | list() as only]:
                prompt = only
        if isinstance(prompt, str):
            template = self.engine.template
            return template.raw(prompt) if with_bos else template.encode(prompt)
        size = self.engine.vocab_size
        if isinstance(prompt, list) and all(type(t) is int and 0 <= t < size for t in prompt):
            return prompt
        raise bad_field("prompt", f"send one text, or one list of token ids below {size}")


def _chosen(tools: list[Tool], choice: Any) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], False
    if choice != "required":
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    if not tools:
        raise bad_field("tool_choice", "it asks for a tool that is not offered; add it to tools")
    return tools, True
