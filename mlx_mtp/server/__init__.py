"""An HTTP server with OpenAI's and Anthropic's protocols, and llama.cpp's additions to them."""

from .guard import Access
from .running import listen, serve

__all__ = ["Access", "listen", "serve"]
