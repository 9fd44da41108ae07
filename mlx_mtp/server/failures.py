"""Every failure, in the shape of OpenAI's errors."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ..engine import TooLong
from ..errors import MTPError, first_line

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": error | {"param": self.param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))


def bad_field(name: str, message: str) -> Failure:
    return Failure(400, f"{name}: {message}", param=name)


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, MTPError):
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        return Failure(400, str(error), code)
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models or GET /health"
        return Failure(error.status_code, f"{error.detail}; use {routes}")
    log.error("A request failed.", exc_info=error)
    return Failure(500, f"the request failed ({first_line(error)}); the server's log has more")
