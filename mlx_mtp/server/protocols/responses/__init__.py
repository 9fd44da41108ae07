"""OpenAI's Responses: `POST /v1/responses`."""

from .output import Responses
from .store import Store

__all__ = ["Responses", "Store"]
