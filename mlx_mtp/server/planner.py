"""Turns a request into generations, or refuses it. None of this waits for the model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Lock
from typing import Any

from ..cache import PrefixCache
from ..chat import Engine, Prompt, Reply, Tool, keeps_leading_space, take_stops
from ..chat.engine import ENDLESS
from ..errors import MTPError
from ..files import readable_size
from ..grammar.constraint import Constraint, Vocabulary
from ..grammar.json_schema import fits
from ..presets import Preset
from ..tokenizing import encode_prediction
from ..vision import PromptImages
from .call_grammar import STYLES, CallGrammar
from .failures import bad_field
from .fields import Parameters
from .infill import Gap, Infill, LineLimits
from .parameters import request_keywords
from .request import ChatRequest, CompletionRequest

SCORED_CHUNK = 128  # tokens of a prompt whose logits are held at once


@dataclass
class Plan:
    """The generation of one choice."""

    choice: int
    model: str
    prompt: Prompt
    keywords: dict[str, Any]
    top_logprobs: int | None
    reply: Reply | None  # None for a plain completion
    end_ids: Collection[int] = ()  # besides the model's own
    line_limits: LineLimits | None = None
    truncated: bool = False  # whether the prompt was cut to fit
    echo: str | None = None  # the prompt's text, if it is to be sent back
    only_echo: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    return_stats: bool = False


class Planner:
    """`presets` are one model's names. The first answers a request that has none of them."""

    def __init__(
        self, engine: Engine, presets: dict[str, Preset], thinking_budget: int = -1
    ) -> None:
        self.engine, self.presets = engine, presets
        self.vocabulary = Vocabulary(engine.tokenizer, engine.vocab_size)
        self._thinking_budget = thinking_budget
        self._has_tower, self._tower_lock = False, Lock()

    def preset(self, name: str | None) -> Preset:
        return self.presets.get(name or "") or next(iter(self.presets.values()))

    def plan(self, request: ChatRequest | CompletionRequest) -> list[Plan]:
        if request.schema is None:
            request.schema = self.preset(request.parameters.model).options.get("json_schema")
        plans = self._chat(request) if isinstance(request, ChatRequest) else self._text(request)
        for plan in plans:
            del plan.keywords["json_schema"]  # its constraint has it, beside any tools
            plan.return_stats = request.parameters.return_stats
        for plan in plans if request.parameters.stream else ():
            plan.return_progress = request.parameters.return_progress
            plan.timings_per_token = request.parameters.timings_per_token
        return plans

    def prompt(self, request: ChatRequest) -> Prompt:
        # Tools that may not be called stay in the prompt, which keeps its prefix.
        kwargs = self._template_kwargs(request)
        return self.engine.prompt(request.messages, request.tools, kwargs)

    def check_ids(self, name: str, ids: list[int]) -> list[int]:
        if not all(0 <= token < self.engine.vocab_size for token in ids):
            raise bad_field(
                name, f"a token id is out of range; send ids below {self.engine.vocab_size}"
            )
        return ids

    def _text(self, request: CompletionRequest) -> list[Plan]:
        engine, parameters = self.engine, request.parameters
        preset, plans = self.preset(parameters.model), list[Plan]()
        ends = self._infill.end_ids if isinstance(request.prompts[0], Gap) else set()
        given = request_keywords(engine, parameters, preset, [*ends] * parameters.ignore_eos)
        given["keep_leading_space"] = True
        lark = (
            None if request.schema is None else self._grammar(parameters).for_json(request.schema)
        )
        for text in request.prompts:
            prompt, truncated = self._text_prompt(text, request.add_bos, preset, given)
            keywords = engine.admit(prompt, preset, given)
            constraint = (
                partial(Constraint, self.vocabulary, len(prompt.ids), False, lark) if lark else None
            )
            for own in _for_each_choice(keywords, request.choices, constraint):
                limits = LineLimits(parameters.n_indent, parameters.t_max_predict_ms)
                plan = Plan(len(plans), preset.name, prompt, own, request.top_logprobs, None)
                if request.echo:
                    plan.echo = text if isinstance(text, str) else engine.tokenizer.decode(text)
                    plan.only_echo = request.echo == "only"
                if request.echo and request.top_logprobs is not None:  # each token must be read
                    step = min(own["prefill_step_size"], SCORED_CHUNK)
                    own |= {"prefix_cache": PrefixCache(0), "prefill_step_size": step}
                plans.append(replace(plan, end_ids=ends, line_limits=limits, truncated=truncated))
        return plans

    def _text_prompt(
        self, text: str | list[int] | Gap, add_bos: bool, preset: Preset, given: dict[str, Any]
    ) -> tuple[Prompt, bool]:
        template, room = self.engine.template, None
        if isinstance(text, str):
            return Prompt(template.raw(text) if add_bos else template.encode(text)), False
        if isinstance(text, list):
            return Prompt(self.check_ids("prompt", text)), False
        if isinstance(text.prefix, list):
            self.check_ids("prompt", text.prefix)
        if text.files is not None:  # an editor sends all that it has, and counts on a cut
            size, reply = self.engine.context_size(preset) or ENDLESS, given.get("max_tokens", -1)
            room = size - (reply if 0 < reply < size // 4 else size // 4)
        return self._infill.prompt(text, add_bos, room)

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self.engine)

    def _chat(self, request: ChatRequest) -> list[Plan]:
        engine, parameters, choice = self.engine, request.parameters, request.tool_choice
        preset, style = self.preset(parameters.model), engine.template.tool_style
        if request.begun and request.schema is not None:
            raise bad_field("response_format", "it needs a whole reply; drop the last message")
        tools, prompt = _callable(request), self.prompt(request)
        opener = engine.template.encode(style.start) if request.tools and not tools else []
        given = request_keywords(engine, parameters, preset, opener if len(opener) == 1 else [])
        given["prediction"] = encode_prediction(engine.tokenizer, request.prediction)
        if prompt.images:
            self._load_tower(prompt.images)
        keywords = engine.admit(prompt, preset, given)
        keywords["keep_leading_space"] = bool(request.begun) or keeps_leading_space(
            engine.tokenizer
        )
        # A model that was not trained on its style of call tends to repeat one for ever.
        parallel = engine.template.takes_tools if choice.parallel is None else choice.parallel
        functions = (tool["function"] for tool in tools)
        strict = {each["name"]: each["parameters"] for each in functions if each.get("strict")}
        narrowed, lark = 0 < len(tools) < len(request.tools), None
        enforces_calls = choice.required or narrowed or (strict and style.name in STYLES)
        if enforces_calls or request.schema is not None:
            grammar = self._grammar(parameters)
            lark = grammar.lark(request.schema, tools, choice.required, parallel)
            strict = {name: strict[name] for name in strict.keys() - grammar.enforced}
        make_reply = partial(
            Reply,
            engine.tokenizer,
            prompt.thinking,
            style,
            tools,
            stops=take_stops(keywords),
            parallel_calls=parallel,
            calls_in_reasoning=lark is None,
            is_valid=lambda name, arguments: name not in strict or fits(strict[name], arguments),
        )
        each = _for_each_choice(keywords, request.choices, self._constraint(request, prompt, lark))
        return [
            Plan(index, preset.name, prompt, own, request.top_logprobs, make_reply())
            for index, own in enumerate(each)
        ]

    def _load_tower(self, images: PromptImages) -> None:
        """From the first image on, the tower counts among the model's weights."""
        with self._tower_lock:
            if not self._has_tower:
                if (size := images.tower.weight_bytes) >= self.engine.memory.free:
                    cure = "leave out the images, or raise --memory-limit"
                    raise MTPError(f"the vision tower needs {readable_size(size)} more; {cure}")
                images.load()
                self.engine.memory.free -= size
                self._has_tower = True

    def _template_kwargs(self, request: ChatRequest) -> dict[str, Any]:
        preset = self.preset(request.parameters.model)
        off = {"enable_thinking": False} if self._budget(request) == 0 else {}
        return request.template_defaults | preset.template_kwargs | off | request.template_kwargs

    def _budget(self, request: ChatRequest) -> int:
        return self._thinking_budget if request.thinking_budget is None else request.thinking_budget

    def _constraint(
        self, request: ChatRequest, prompt: Prompt, lark: str | None
    ) -> Callable[[], Constraint] | None:
        may_think = self.engine.tokenizer.has_thinking and not request.begun
        may_think = may_think and bool(self._template_kwargs(request).get("enable_thinking", True))
        budget = self._budget(request) if may_think or prompt.thinking else -1
        if lark is None and budget < 0:
            return None
        return partial(
            Constraint, self.vocabulary, len(prompt.ids), prompt.thinking, lark, may_think, budget
        )

    def _grammar(self, parameters: Parameters) -> CallGrammar:
        if parameters.ignore_eos:
            raise bad_field("ignore_eos", "JSON and enforced calls must end; leave it out")
        style, thinks = self.engine.template.tool_style, self.engine.tokenizer.has_thinking
        return CallGrammar(self.vocabulary.special, style, thinks)


def _for_each_choice(
    keywords: dict[str, Any], count: int, make_constraint: Callable[[], Constraint] | None
) -> list[dict[str, Any]]:
    """A choice is the reply that the request would get alone, with its seed plus the index."""
    return [
        keywords
        | {"seed": keywords["seed"] + index}
        | ({"logits_processors": [make_constraint()]} if make_constraint else {})
        for index in range(count)
    ]


def _callable(request: ChatRequest) -> list[Tool]:
    names, offered = request.tool_choice.names, {t["function"]["name"]: t for t in request.tools}
    names = [*offered] if names is None else [*dict.fromkeys(names)]
    if not offered.keys() >= set(names) or (request.tool_choice.required and not names):
        raise bad_field("tool_choice", "it asks for a tool that is not offered; add it to tools")
    return [offered[name] for name in names]
