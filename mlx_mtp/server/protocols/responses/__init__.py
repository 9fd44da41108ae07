"""OpenAI's Responses: `POST /v1/responses`."""

from .events import Responses
from .store import Store

__all__ = ["Responses", "Store"]
