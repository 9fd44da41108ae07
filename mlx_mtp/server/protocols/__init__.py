"""Each protocol parses a body into a neutral request, and writes the outputs of its reply."""

from .base import Protocol
from .chat_completions import ChatCompletions
from .completions import Completions
from .messages import Messages
from .responses import Responses, Store

__all__ = ["ChatCompletions", "Completions", "Messages", "Protocol", "Responses", "Store"]
