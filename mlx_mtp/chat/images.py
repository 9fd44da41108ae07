"""Images in messages. A message lists them under `images`, and its text has a mark for each.

So its content stays text while messages are escaped, merged and moved, and becomes a list of parts
only for the template.
"""

import secrets
from itertools import takewhile
from typing import Any

Message = dict[str, Any]  # as templates take it: the content is text, a call's arguments a dict

IMAGE_MARK = f"{secrets.randbits(64):020}"  # no text can know it in advance
LEFT_OUT = "[{} left out: the model cannot read it]"


def asks_about_image(messages: list[Message]) -> bool:
    """Whether the user has sent one since the last reply."""
    newest = takewhile(lambda message: message["role"] != "assistant", reversed(messages))
    return any(message["role"] == "user" and "images" in message for message in newest)


def take_images(messages: list[Message]) -> tuple[list[Message], list[bytes]]:
    images = [image for message in messages for image in message.get("images", ())]
    return [{k: v for k, v in message.items() if k != "images"} for message in messages], images


def with_notes(messages: list[Message]) -> list[Message]:
    """For a model that cannot see. A client sends its history again, so that is not refused."""
    note = f"\n{LEFT_OUT.format('image')}\n"
    return [m | {"content": m["content"].replace(IMAGE_MARK, note)} for m in messages]


def in_parts(message: Message) -> Message:
    """As transformers' templates take a message with images."""
    if IMAGE_MARK not in message["content"]:
        return message
    parts = []
    for text in message["content"].split(IMAGE_MARK):
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return message | {"content": parts[1:]}
