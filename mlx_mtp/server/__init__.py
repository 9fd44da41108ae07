"""An HTTP server with OpenAI's and Anthropic's protocols, and llama.cpp's additions to them."""

from .guard import Access
from .pool import ModelPool, ModelSource
from .running import listen, serve

__all__ = ["Access", "ModelPool", "ModelSource", "listen", "serve"]
