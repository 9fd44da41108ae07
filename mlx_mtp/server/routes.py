"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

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
from .protocols import ChatCompletions, Completions, Messages, Protocol, Responses, Store
from .protocols.base import Json
from .queries import Catalog, Query, count_tokens, detokenize, tokenize
from .status import status
from .worker import Worker

KEEP_ALIVE = 2.0  # seconds of silence, in the queue, a prefill or text that is held back
GATHER = 0.03  # seconds between writes: each takes Python's lock from the model's thread

Parse = Callable[[bytes], Protocol]
Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(worker: Worker) -> Starlette:
    catalog, store = Catalog(worker.pool), Store()
    responses = partial(Responses, store)

    def get(answer: Callable[..., Json]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return json_response(answer(**request.path_params))

        return endpoint

    def post(read: Callable[[bytes], Query]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            try:
                body = await read_body(request, worker.pool.may_see_images)
                with worker.job(generates=False) as job:
                    name, answer = await worker.prepare(job, partial(read, body))
                    model = await worker.acquire(job, name)
                    found = await worker.prepare(job, lambda: answer(model.require().planner))
                return json_response(found)
            except Exception as error:
                return await refuse(request, error)

        return endpoint

    async def markdown(request: Request) -> Response:
        text = await read_body(request, sees_images=False)
        return json_response(await asyncio.to_thread(page.parse_markdown, text))

    async def props(request: Request) -> Response:
        return json_response(catalog.props(request.query_params.get("model")))

    async def metrics(request: Request) -> Response:
        return Response(worker.metrics.render(status(worker)), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return refusal(request.scope, as_failure(error))

    # Without /v1, llama-server answers the first in a shape of its own, and has no others.
    posts = {
        "/v1/completions": _Generation(worker, Completions),
        "/v1/messages": _Generation(worker, Messages),
        "/v1/messages/count_tokens": post(partial(count_tokens, Messages)),
        "/v1/responses/input_tokens": post(partial(count_tokens, responses)),
        "/page/markdown": markdown,
        "/tokenize": post(tokenize),
        "/detokenize": post(detokenize),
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
    routes = [Route(path, app, methods=["POST"]) for path, app in posts.items()]  # type: ignore[arg-type]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    routes += [Route("/v1/responses/{name}", get(store.delete), methods=["DELETE"])]
    routes += page.routes()
    return Starlette(routes=routes, exception_handlers={Failure: refuse, HTTPException: refuse})


async def _out_of_scope(request: Request) -> Response:
    message = "this server only generates text; use another one for embeddings and reranking"
    raise Failure(501, message, "not_supported")


class _Generation:
    """Plain ASGI, since a client may leave at any moment, whether or not it asked for a stream."""

    def __init__(self, worker: Worker, parse: Parse) -> None:
        self._worker, self._parse = worker, parse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker = self._worker
        body = await read_body(Request(scope, receive), worker.pool.may_see_images)
        with worker.job() as job:
            watcher = asyncio.create_task(_watch(receive, job))
            try:
                protocol = await worker.prepare(job, partial(self._parse, body))
                request = protocol.request
                model = await worker.acquire(job, request.parameters.model)
                plans = await worker.prepare(job, lambda: model.require().planner.plan(request))
                worker.start(job, model, plans)
                protocol.begin(plans)
                if protocol.stream:
                    return await _stream(job, protocol, scope, send)
                await job.wait(None)
                for output in job.take():
                    protocol.add(output)
                response = json_response(protocol.whole())
            except Exception as error:
                response = refusal(scope, as_failure(error))
            finally:
                watcher.cancel()
        return await response(scope, receive, send)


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
