"""What the protocols share."""

import base64
import json
import logging
import secrets
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from ..failures import Failure
from ..output import Output
from ..planner import Plan
from ..request import ChatRequest, CompletionRequest

log = logging.getLogger(__name__)

Json = dict[str, Any]

_PACKED = "mlx_mtp.1."
_NEAREST_NUMBERS = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}


class Protocol(ABC):
    """One exchange. A whole reply is built from the same outputs as a stream, so the two agree."""

    def __init__(self, request: ChatRequest | CompletionRequest) -> None:
        self.request, self.stream = request, request.parameters.stream
        self._unsent: list[str] = []

    @abstractmethod
    def begin(self, plans: list[Plan]) -> None: ...

    @abstractmethod
    def add(self, output: Output) -> None: ...

    @abstractmethod
    def whole(self) -> Json:
        """The reply, once its last output has been added."""

    @staticmethod
    def error_body(failure: Failure) -> Json:
        """OpenAI's shape, unless the protocol has its own."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        usual = "server_error" if failure.status >= 500 else "invalid_request_error"
        error = {"message": str(failure), "type": kinds.get(failure.status, usual)}
        return {"error": error | {"param": failure.param, "code": failure.code}}

    def fail(self, failure: Failure) -> None:
        """Ends a stream that has begun."""
        self.send(self.error_body(failure))

    def keep_alive(self) -> None:
        self._unsent.append(": keep-alive\n\n")

    def send(self, data: Json | str) -> None:
        """Queues a server-sent event, which is named after the data's `type` if it has one."""
        if self.stream:
            name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
            self._unsent.append(f"{name}data: {data if isinstance(data, str) else dumps(data)}\n\n")

    def take(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text


def dumps(data: Any) -> str:
    """In ASCII, since some clients split lines at characters such as U+2028."""
    try:
        return json.dumps(data, separators=(",", ":"), allow_nan=False)
    except ValueError:  # a client or a model wrote a number such as 1e999, and JSON has no infinity
        return dumps(json.loads(json.dumps(data), parse_constant=_NEAREST_NUMBERS.get))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def log_left_out(kinds: list[str]) -> None:
    if kinds:
        log.info("Left out the tools that only their vendor can run: %.300a", sorted(set(kinds)))


def pack_reasoning(text: str) -> str:
    """For a field that clients send back unread. It is encoded, and not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Another server's value holds nothing that this one can read."""
    with suppress(ValueError):
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""
