"""Who may use the server, how much they may send, and how a refusal is answered."""

import asyncio
import ipaddress
import logging
import os
import re
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from . import page
from .failures import STOPPING, Failure
from .protocols import Messages, Protocol
from .protocols.base import Json, dumps

log = logging.getLogger(__name__)

MAX_BODY = 16 * 2**20  # bytes: about four million tokens of text
MAX_BODY_WITH_IMAGES = 64 * 2**20


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Collection[str] = ()  # of web pages, in lower case
    hosts: Collection[str] = ()  # names of this machine other than localhost, in lower case


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        failure = _foreign_host(headers, access) or _foreign_page(scope, headers, access)
        if scope["path"] not in ("/health", *page.FILES):  # the page asks for the key itself
            failure = failure or _wrong_key(headers, access)
        await (refusal(scope, failure) if failure else app)(scope, receive, send)

    if not access.origins:
        return checked
    # Outside the checks, since a browser's preflight carries no key.
    return CORSMiddleware(
        checked, access.origins, ["GET", "POST", "DELETE"], ["*"], allow_private_network=True
    )


def _foreign_host(headers: Headers, access: Access) -> Failure | None:
    """A page can point its own DNS name at this machine, and would then be of the same origin."""
    name = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        if name not in ("localhost", *access.hosts):
            cure = "use its address, or start it with --allow-host and that name"
            return Failure(403, f"this server is not known as {name!r}; {cure}", "host_not_allowed")
    return None


def _foreign_page(scope: Scope, headers: Headers, access: Access) -> Failure | None:
    """CORS only hides an answer from a page. This keeps the request from running at all."""
    origin, own = headers.get("origin"), f"{scope['scheme']}://{headers.get('host', '').lower()}"
    if origin in (None, own, *access.origins) or "*" in access.origins:
        return None
    message = f"pages from {origin!r} may not use this server; start it with --allow-origin"
    return Failure(403, message, "origin_not_allowed")


def _wrong_key(headers: Headers, access: Access) -> Failure | None:
    if access.api_key is None:
        return None
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Some clients send a placeholder in one header beside the key in the other.
    given = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    key = os.fsencode(access.api_key)
    if any(secrets.compare_digest(each.encode("latin-1"), key) for each in given):
        return None
    message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return Failure(401, message, "invalid_api_key")


async def read_body(request: Request, sees_images: bool) -> bytes:
    """Of any declared type, as `curl -d` calls JSON a form. A page's form has an `Origin`."""
    limit = MAX_BODY_WITH_IMAGES if sees_images else MAX_BODY
    too_large = Failure(413, f"the body is over {limit >> 20} MiB; shorten it")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise Failure(400, "the body was cut short; send it again") from None
    except asyncio.CancelledError:  # the server has stopped waiting for its clients
        raise Failure(*STOPPING) from None
    return bytes(body)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(body), status, headers, "application/json")


def log_failure(scope: Scope, failure: Failure) -> None:
    method, path = scope["method"], scope["path"]
    if failure.status != 499:  # the model's thread logs what a client left behind
        said = f"{method} {path[:200]}: {failure.status}, {str(failure)[:1000]}"
        log.warning("%s %s", time.strftime("%X"), said.encode("unicode_escape").decode())


def refusal(scope: Scope, failure: Failure) -> Response:
    """Logs the failure, and words it as the client's protocol does."""
    log_failure(scope, failure)
    anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(
        scope=scope
    )
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    body = (Messages if anthropic else Protocol).error_body(failure)
    return json_response(body, failure.status, headers.get(failure.status))
