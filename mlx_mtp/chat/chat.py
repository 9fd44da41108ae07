"""One conversation, turn by turn."""

from collections.abc import Generator
from contextlib import closing

from ..engine import Response
from ..presets import Preset
from .engine import Engine
from .events import Reasoning, Text
from .reply import Reply, keeps_leading_space, take_stops
from .template import Message


class Chat:
    def __init__(self, engine: Engine, preset: Preset, system: str | None) -> None:
        self._engine, self._preset = engine, preset
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._last: Response | None = None

    def reset(self) -> None:
        self._turns.clear()

    def undo(self) -> None:
        del self._turns[-2:]

    def summary(self) -> str:
        return summary(self._last) if self._last else ""

    def say(self, text: str) -> Generator[Reasoning | Text, None, None]:
        """A reply that is cut short stays in the conversation. A refused message does not."""
        engine, message = self._engine, {"role": "user", "content": text}
        messages = [*self._opening, *self._turns, message]
        prompt = engine.template.chat(messages, [], self._preset.template_kwargs)
        keywords = engine.admit(prompt, self._preset, {})
        keywords["keep_leading_space"] = keeps_leading_space(engine.tokenizer)
        reply = Reply(engine.tokenizer, prompt.thinking, stops=take_stops(keywords))
        answer = {"role": "assistant", "content": ""}
        self._turns += [message, answer]
        with closing(engine.generate(prompt, keywords)) as responses:
            for response in responses:
                self._last = response
                for event in reply.add(response.text, response.finish_reason):
                    assert isinstance(event, Reasoning | Text)  # no tool was offered
                    field = "content" if isinstance(event, Text) else "reasoning_content"
                    answer[field] = answer.get(field, "") + event.text
                    yield event
                if reply.ended:
                    break


def summary(last: Response) -> str:
    return (
        f"read {last.prompt_tokens} tokens ({last.cached_tokens} cached), wrote "
        f"{last.generation_tokens} at {last.generation_tps:.1f}/s, kept {last.stats.accepted} of "
        f"{last.stats.drafted} drafts"
    )
