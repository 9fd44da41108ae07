"""Every failure, with its HTTP status. Each protocol has its own shape for it."""

import logging

from starlette.exceptions import HTTPException

from ..engine import TooLong
from ..errors import ModelFault, MTPError, first_line

log = logging.getLogger(__name__)

STOPPING = 503, "the server is shutting down; try again later"


class Failure(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def bad_field(name: str, message: str) -> Failure:
    return Failure(400, f"{name}: {message}", param=name)


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, ModelFault):
        return Failure(500, str(error))
    if isinstance(error, MTPError):
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        return Failure(400, str(error), code)
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, /v1/responses, /v1/messages or /v1/completions"
        return Failure(error.status_code, f"{error.detail}; use {routes}, or GET /v1/models")
    log.error("A request failed.", exc_info=error)
    return Failure(500, f"the request failed ({first_line(error)}); the server's log has more")
