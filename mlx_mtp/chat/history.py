"""Puts a conversation into a shape that its chat template shows whole.

Clients send any history, and each template refuses some, or silently leaves parts out. So the
template is tried on an outline of the conversation, in which every text is a short tag. If a tag
is missing from the prompt, repairs are added, mildest first, until none is.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import count, groupby, takewhile
from typing import Any

from .images import IMAGE_MARK, Message, in_parts

History = list[Message]
Repair = Callable[[History], History]

NO_RESULT = "[no result]"
GO_ON = "Continue."  # where a template needs a user's turn, and the client sent none
_TAG = re.compile(r"tag\d+x")


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_paired_results(messages: History) -> History:
    """Each call has its own id and one result, and the results follow in the order of the calls.

    Most templates show no ids, so only that order tells the model which result is whose.
    """
    paired, taken = History(), set[str]()
    spare_ids = (f"call{number:05}" for number in count(1))
    places: list[int] = []  # of the results that the last reply still awaits
    ids: list[str | None] = []  # and of their calls, as the client gave them
    names: list[str] = []
    for message in _with_split_replies_joined(messages):
        if message["role"] == "assistant":
            places, ids, names = [], [], []
        if message["role"] != "tool":
            paired.append(message)
        elif (index := _answered(message, ids, names)) is None:
            heading = f"[result of an earlier call of {message.get('name') or 'a tool'}]"
            paired.append(_joined([said("user", heading), message], "\n"))
        else:
            place = places.pop(index)
            paired[place] = message | {"tool_call_id": paired[place]["tool_call_id"]}
            del ids[index], names[index]
        if calls := [*map(dict, message.get("tool_calls", ()))]:
            paired[-1] = message | {"tool_calls": calls}
        for call in calls:
            places.append(len(paired))
            ids.append(call.get("id") or None)
            names.append(call["function"]["name"])
            while not call.get("id") or call["id"] in taken:
                call["id"] = next(spare_ids)
            taken.add(call["id"])
            paired.append(said("tool", NO_RESULT) | {"tool_call_id": call["id"]})
    return paired


def _with_split_replies_joined(messages: History) -> Iterator[Message]:
    """Some clients send each call as a message of its own, and then all the results."""
    for role, run in _runs(messages):
        if role == "assistant" and run[-1] is not messages[-1] and _calls(run[:-1]):
            run = [_joined(run)]
        yield from run


def _answered(result: Message, ids: list[str | None], names: list[str]) -> int | None:
    """The call that has the result's id. Without ids, the first of its name, or else the first."""
    given, name = result.get("tool_call_id"), result.get("name")
    if given:
        return next((ids.index(each) for each in (given, None) if each in ids), None)
    return names.index(name) if name in names else 0 if names else None


def with_one_system(messages: History) -> History:
    """Agents open with several system messages, and most templates take one."""
    first = [*takewhile(lambda message: message["role"] == "system", messages)]
    return [_joined(first), *messages[len(first) :]] if len(first) > 1 else messages


def fitted(messages: History, render: Callable[[History], str]) -> History:
    """`messages` with the repairs that they need. `render` gives "" where the template fails."""
    outline, tags = _outline(messages)

    def is_shown(history: History) -> bool:
        return bool(prompt := render(history)) and tags <= set(_TAG.findall(prompt))

    needed, tried, shown = list[Repair](), outline, is_shown(outline)
    for repair in _REPAIRS:
        if not shown and (changed := repair(tried)) != tried:
            needed, tried, shown = [*needed, repair], changed, is_shown(changed)
    if not shown:
        return messages  # what is left out is the template's own choice, or gets its own error
    for repair in reversed(needed[:-1]):
        if is_shown(_repaired(outline, fewer := [r for r in needed if r is not repair])):
            needed = fewer
    return _repaired(messages, needed)


def _repaired(messages: History, repairs: list[Repair]) -> History:
    return reduce(lambda history, repair: repair(history), repairs, messages)


def _outline(messages: History) -> tuple[History, set[str]]:
    """The same turns, ids and images, and the tags. Templates drop reasoning on purpose."""
    tags = set[str]()

    def tag() -> str:
        tags.add(new := f"tag{len(tags)}x")
        return new

    def outlined(message: Message) -> Message:
        texts = message["content"].split(IMAGE_MARK)
        own = {"content": IMAGE_MARK.join(text.strip() and tag() for text in texts)}
        return (
            message | own | ({"reasoning_content": "a"} if "reasoning_content" in message else {})
        )

    def outlined_call(call: Message) -> Message:
        return call | {"function": {"name": tag(), "arguments": {"a": tag()}}}

    return _with_calls([*map(outlined, messages)], outlined_call), tags


def _runs(messages: Iterable[Message]) -> list[tuple[str, History]]:
    return [(role, [*run]) for role, run in groupby(messages, lambda message: message["role"])]


def _joined(run: History, between: str = "\n\n") -> Message:
    """One message, in the role of the first."""
    joined = run[0] | {"content": ""}
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in run if message.get(key)]:
            joined[key] = between.join(texts)
    for key in ("tool_calls", "images"):
        if items := [item for message in run for item in message.get(key, ())]:
            joined[key] = items
    return joined


def _calls(messages: History) -> list[Message]:
    return [call for message in messages for call in message.get("tool_calls", ())]


def _with_calls(messages: History, change: Callable[[Message], Any]) -> History:
    return [
        m | {"tool_calls": [*map(change, m["tool_calls"])]} if m.get("tool_calls") else m
        for m in messages
    ]


def _short_ids(messages: History) -> History:
    """Mistral's templates take nine letters or digits."""
    ids = {call["id"]: f"call{number:05}" for number, call in enumerate(_calls(messages), 1)}
    return [
        m | {"tool_call_id": ids[m["tool_call_id"]]} if m["role"] == "tool" else m
        for m in _with_calls(messages, lambda call: call | {"id": ids[call["id"]]})
    ]


def _arguments_as_json(messages: History) -> History:
    """Some templates take them as OpenAI's protocol has them."""

    def as_json(call: Message) -> Message:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return _with_calls(messages, as_json)


def _late_system_as_user(messages: History) -> History:
    later = (m | {"role": "user"} if m["role"] == "system" else m for m in messages[1:])
    return [messages[0], *later]


def _user_first(messages: History) -> History:
    """A compacted history may open with a call, and Qwen's templates look for a question."""
    start = int(messages[0]["role"] == "system")
    if messages[start:] and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], said("user", GO_ON), *messages[start:]]


def _images_after_results(messages: History) -> History:
    moved = History()
    for role, run in _runs(messages):
        if role == "tool" and (images := sum(m["content"].count(IMAGE_MARK) for m in run)):
            run = [m | {"content": m["content"].replace(IMAGE_MARK, "[image]")} for m in run]
            run.append(said("user", IMAGE_MARK * images))
        moved += run
    return moved


def _text_before_calls(messages: History) -> History:
    """Some templates show only the calls of a reply that has both."""
    split = History()
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            split += [said("assistant", message["content"]), said("user", GO_ON)]
            message = message | {"content": ""}
        split.append(message)
    return split


def _one_call_a_turn(messages: History) -> History:
    split, waiting = History(), History()
    for message in messages:
        if message["role"] == "tool" and split[-1]["role"] == "tool":
            split.append(said("assistant", "") | {"tool_calls": [waiting.pop(0)]})
        elif message.get("tool_calls"):
            first, *waiting = message["tool_calls"]
            message = message | {"tool_calls": [first]}
        split.append(message)
    return split


def _system_as_user(messages: History) -> History:
    if messages[0]["role"] != "system":
        return messages
    end = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [_joined(messages[:end]) | {"role": "user"}, *messages[end:]]


def _alternating(messages: History) -> History:
    """The user and the assistant take turns, and calls and results lie within the assistant's."""
    turns = History()
    spoken = (m for m in messages if m["role"] != "assistant" or m["content"] or _calls([m]))
    for role, run in _runs(spoken):
        if role == "user" and turns and turns[-1]["role"] == "tool":
            turns.append(said("assistant", "Noted."))
        turns += run if role == "tool" else [_joined(run)]
    return turns or messages


def calls_as_text(messages: History) -> History:
    """The calls and results as plain turns, in the default `ToolStyle`."""
    plain = History()
    for role, run in _runs(messages):
        if role == "tool":
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            plain.append(said("user", "\n".join(results)))
            continue
        for message in run:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in _calls([message]))
            texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, texts))})
    return plain


def _all_in_parts(messages: History) -> History:
    """The templates of some processors read only lists of parts."""
    return [*map(in_parts, messages)]


_REPAIRS: tuple[Repair, ...] = (
    _short_ids,
    _late_system_as_user,
    _user_first,
    _images_after_results,
    _alternating,
    _text_before_calls,
    _one_call_a_turn,
    _system_as_user,
    _arguments_as_json,
    calls_as_text,
    _all_in_parts,
)
