"""Images in messages. A message lists them under `images`, and its text has a mark for each.

So its content stays text while messages are escaped, merged and moved, and becomes a list of parts
only for the template.
"""

import secrets
from typing import Any

Message = dict[str, Any]  # as templates take it: the content is text, a call's arguments a dict

IMAGE_MARK = f"{secrets.randbits(64):020}"  # no text can know it in advance
LEFT_OUT = "[{} left out: the model cannot read it]"


def with_notes(messages: list[Message], usable: list[bool]) -> list[Message]:
    """Each image that is not `usable` becomes a note, since a client sends its history again.

    Those that the user has sent since the last reply stay, to be refused.
    """
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    noted, verdicts = list[Message](), iter(usable)
    for index, message in enumerate(messages):
        is_new = message["role"] == "user" and index > (replies[-1] if replies else -1)
        (content, *texts), kept = message["content"].split(IMAGE_MARK), []
        for image, text in zip(message.get("images", ()), texts, strict=True):
            if stays := next(verdicts) or is_new:
                kept.append(image)
            content += (IMAGE_MARK if stays else f"\n{LEFT_OUT.format('image')}\n") + text
        noted.append(message | {"content": content, "images": kept})
    return noted


def take_images(messages: list[Message]) -> tuple[list[Message], list[bytes]]:
    images = [image for message in messages for image in message.get("images", ())]
    return [{k: v for k, v in message.items() if k != "images"} for message in messages], images


def in_parts(message: Message) -> Message:
    """As transformers' templates take a message with images."""
    parts = []
    for text in message["content"].split(IMAGE_MARK):
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return message | {"content": parts[1:]}
