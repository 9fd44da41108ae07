"""What `serve` and `chat` share: messages in, and reasoning, content and tool calls out."""

from .chat import Chat, summary
from .engine import Engine, split_keywords
from .reply import Piece, Reply
from .room import TooLong
from .template import Message, Prompt, Template
from .tools import Call, Tool, ToolStyle, plain_schema

__all__ = [
    "Call",
    "Chat",
    "Engine",
    "Message",
    "Piece",
    "Prompt",
    "Reply",
    "Template",
    "TooLong",
    "Tool",
    "ToolStyle",
    "plain_schema",
    "split_keywords",
    "summary",
]
