"""Parses a reply's Markdown for the page, which has no parser and builds elements from this tree.

A node is an element, `{tag, attributes, children}`, or a text, `{text, start}`. `start` is where
the text stands in the reply, so that the page can mark the drafted parts of it.
"""

import re
from itertools import accumulate
from typing import Any

import pyromark

from ..protocols.base import Json

# Past either limit, the text is one paragraph with no formatting.
MAX_BYTES = 2**20  # about 250,000 tokens
MAX_DEPTH = 64  # of elements in elements

_OPTIONS = pyromark.Options.ENABLE_TABLES | pyromark.Options.ENABLE_STRIKETHROUGH
_TAGS = {
    "Paragraph": "p",
    "HtmlBlock": "p",  # HTML is shown as the text that it is
    "BlockQuote": "blockquote",
    "CodeBlock": "pre",
    "List": "ul",
    "Item": "li",
    "Table": "table",
    "TableHead": "tr",
    "TableRow": "tr",
    "TableCell": "td",
    "Emphasis": "em",
    "Strong": "strong",
    "Strikethrough": "del",
    "Code": "code",
    "Rule": "hr",
}


def parse_markdown(body: bytes) -> Json:
    """Each block has the `start` of its first line, from which the rest can be parsed again."""
    text = body.decode(errors="replace")
    if len(source := text.encode()) > MAX_BYTES:
        return _unformatted(text)
    # The parser counts bytes of UTF-8, and JavaScript counts units of UTF-16.
    units = [0, *accumulate(0 if 0x80 <= byte < 0xC0 else 1 + (byte >= 0xF0) for byte in source)]
    blocks: list[Json] = []
    open_lists = [blocks]  # the children of each element that has yet to end
    events: Any = pyromark.events_with_range(text, options=_OPTIONS)
    for event, span in events:
        (kind, value), start = _variant(event), span["start"]
        if kind == "End":
            open_lists.pop()
            continue
        if kind in ("Start", "Rule"):
            node = _element(*_variant(value or kind))
        else:
            shown = value or "\n"  # only a line break has no text
            start += max(0, source[start : span["end"]].find(shown.encode()))  # past a backtick
            node = {"text": shown, "start": units[start]}
            if kind == "Code":
                node = _element(kind) | {"children": [node]}
        if len(open_lists) == 1:
            node["start"] = units[source.rfind(b"\n", 0, start) + 1]
        open_lists[-1].append(node)
        if kind == "Start":
            open_lists.append(node["children"])
        if len(open_lists) > MAX_DEPTH:
            return _unformatted(text)
    return {"blocks": blocks}


def _unformatted(text: str) -> Json:
    whole = {"start": 0, "children": [{"text": text, "start": 0}]}
    return {"blocks": [_element("Paragraph") | whole]}


def _variant(event: Any) -> tuple[str, Any]:
    """pyromark writes a Rust enum as its name, or as `{name: value}`."""
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


def _element(kind: str, value: Any = None) -> Json:
    tag, attributes = _TAGS.get(kind, "span"), {}
    if kind == "Heading":
        tag = value["level"].lower()
    elif kind == "List" and value is not None:
        tag, attributes = "ol", {"start": value}
    elif kind in ("Link", "Image") and re.match("https?://", value["dest_url"], re.IGNORECASE):
        # An image is a link too, since loading it would tell another site about the chat.
        url = value["dest_url"]
        tag, attributes = "a", {"href": url, "title": url, "target": "_blank", "rel": "noreferrer"}
    return {"tag": tag, "attributes": attributes, "children": []}
