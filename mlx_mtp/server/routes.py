"""The routes."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from . import page
from .failures import Failure, as_failure
from .guard import json_response, log_failure, read_body, refusal
from .job import Job
from .protocols import ChatCompletions, Completions, Infill, Messages, Protocol, Responses, Store
from .protocols.base import Json
from .queries import Catalog, count_tokens, detokenize, tokenize
from .status import status
from .worker import Worker

KEEP_ALIVE = 2.0  # seconds of silence, in the queue, a prefill or text that is held back
PATIENCE = 2.0  # seconds for which a stream's headers wait, so that a refusal can have its status
GATHER = 0.03  # seconds between writes: each takes Python's lock from the model's thread

Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(worker: Worker) -> Starlette:
    catalog, store = Catalog(worker.pool), Store()
    responses = partial(Responses, store)

    def get(answer: Callable[..., Json]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return json_response(answer(**request.path_params))

        return endpoint

    async def markdown(request: Request) -> Response:
        text = await read_body(request, sees_images=False)
        return json_response(await worker.plan(partial(page.parse_markdown, text)))

    async def props(request: Request) -> Response:
        return json_response(catalog.props(request.query_params.get("model")))

    async def metrics(request: Request) -> Response:
        return Response(worker.metrics.render(status(worker)), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return refusal(request.scope, as_failure(error))

    # Without /v1, llama-server answers the first in a shape of its own, and has no others.
    posts: dict[str, Any] = {
        "/v1/completions": _Generation(worker, Completions),
        "/v1/messages": _Generation(worker, Messages),
        "/v1/messages/count_tokens": _Query(worker, partial(count_tokens, Messages)),
        "/v1/responses/input_tokens": _Query(worker, partial(count_tokens, responses)),
        "/page/markdown": markdown,
        "/infill": _Generation(worker, Infill),
        "/tokenize": _Query(worker, tokenize),
        "/detokenize": _Query(worker, detokenize),
    }
    gets = {"/props": props, "/metrics": metrics, "/status": get(partial(status, worker))}
    gets["/v1/responses/{name}"] = get(store.retrieve)
    for base in ("/v1", ""):  # llama-server has both
        posts[f"{base}/chat/completions"] = _Generation(worker, ChatCompletions)
        posts[f"{base}/responses"] = _Generation(worker, responses)
        for name in ("embedding", "embeddings", "rerank", "reranking"):
            posts[f"{base}/{name}"] = _out_of_scope
        gets[f"{base}/health"] = get(lambda: {"status": "ok"})
        gets[f"{base}/models"] = get(catalog.models)
        gets[f"{base}/models/{{name:path}}"] = get(catalog.model)
    routes = [Route(path, app, methods=["POST"]) for path, app in posts.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    routes += [Route("/v1/responses/{name}", get(store.delete), methods=["DELETE"])]
    routes += page.routes()
    handlers = dict.fromkeys((Failure, HTTPException, Exception), refuse)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _out_of_scope(request: Request) -> Response:
    message = "this server only generates text; use another one for embeddings and reranking"
    raise Failure(501, message, "not_supported")


class _Post(ABC):
    """Plain ASGI, since a client may leave at any moment, whether or not it asked for a stream."""

    generates = False

    def __init__(self, worker: Worker, parse: Callable[[bytes], Any]) -> None:
        self.worker, self.parse = worker, parse

    @abstractmethod
    async def answer(self, job: Job, body: bytes, scope: Scope, send: Send) -> Json | None:
        """The reply, unless it has been streamed."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive), self.worker.pool.may_see_images)
        # A stopping server cancels what is still being sent to a client that does not read.
        with suppress(asyncio.CancelledError), self.worker.job(len(body), self.generates) as job:
            watcher = asyncio.create_task(_watch(receive, job))
            try:
                reply = await self.answer(job, body, scope, send)
                response = None if reply is None else json_response(reply)
            except Exception as error:
                response = refusal(scope, as_failure(error))
            finally:
                watcher.cancel()
                job.close()
            if response:
                await response(scope, receive, send)


class _Query(_Post):
    async def answer(self, job: Job, body: bytes, scope: Scope, send: Send) -> Json:
        name, query = await job.unless_failed(self.worker.plan(partial(self.parse, body)))
        model = await self.worker.acquire(job, name)
        return await job.unless_failed(self.worker.plan(lambda: query(model.require().planner)))


class _Generation(_Post):
    generates = True

    async def answer(self, job: Job, body: bytes, scope: Scope, send: Send) -> Json | None:
        protocol: Protocol = await job.unless_failed(self.worker.plan(partial(self.parse, body)))
        await job.unless_failed(self._start(job, protocol), PATIENCE if protocol.stream else None)
        if protocol.stream:
            await _stream(job, protocol, scope, send)
            return None
        ended = False
        while not ended:
            await job.wait(KEEP_ALIVE)
            ended = job.ended
            for output in job.take():
                protocol.add(output)
        return protocol.whole()

    async def _start(self, job: Job, protocol: Protocol) -> None:
        model = await self.worker.acquire(job, protocol.request.parameters.model)
        plans = await self.worker.plan(lambda: model.require().planner.plan(protocol.request))
        self.worker.start(job, model, plans)
        protocol.begin(plans)


async def _watch(receive: Receive, job: Job) -> None:
    await receive()  # after the body, only a disconnection can come
    job.fail(Failure(499, "the client left"))


async def _stream(job: Job, protocol: Protocol, scope: Scope, send: Send) -> None:
    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    written = time.monotonic()
    while True:
        ended = job.ended  # read first, so that no output can come after those that are taken
        try:
            for output in (outputs := job.take()):
                protocol.add(output)
        except Exception as error:
            log_failure(scope, failure := as_failure(error))
            protocol.fail(failure)
            ended = True
        if not (text := protocol.take()) and time.monotonic() >= written + KEEP_ALIVE:
            protocol.keep_alive()
            text = protocol.take()
        if text or ended:
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": not ended}
            )
            written = time.monotonic()
        if ended:
            return
        if outputs:
            await job.wait(GATHER)
        await job.wait(written + KEEP_ALIVE - time.monotonic(), for_output=True)
