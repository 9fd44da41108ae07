"""Each protocol parses a body into a neutral request, and writes the outputs of its reply."""

from .base import Protocol
from .chat_completions import ChatCompletions
from .completions import Completions
from .infill import Infill
from .messages import Messages
from .responses import Responses, Store

__all__ = ["ChatCompletions", "Completions", "Infill", "Messages", "Protocol", "Responses", "Store"]
