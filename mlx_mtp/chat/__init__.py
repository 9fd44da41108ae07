"""What `serve` and `chat` share: messages in, and reasoning, content and tool calls out."""

from .chat import Chat, summary
from .engine import Engine
from .events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from .images import IMAGE_MARK, LEFT_OUT, Message
from .reply import Reply, keeps_leading_space, take_stops
from .template import Prompt, Template
from .tools import Tool, ToolStyle

__all__ = [
    "IMAGE_MARK",
    "LEFT_OUT",
    "Arguments",
    "CallEnd",
    "CallStart",
    "Chat",
    "Engine",
    "Event",
    "Message",
    "Prompt",
    "Reasoning",
    "Reply",
    "Template",
    "Text",
    "Tool",
    "ToolStyle",
    "keeps_leading_space",
    "summary",
    "take_stops",
]
