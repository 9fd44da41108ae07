"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..presets import Preset
from .failures import Failure, as_failure
from .guard import read_body
from .planner import Plan
from .wire import Wire, event
from .worker import Job, Worker

KEEP_ALIVE = 2.0  # seconds of silence, in the queue, a prefill or a long tool call
GATHER = 0.03  # seconds between writes: each takes Python's lock from the model's thread


def make_app(worker: Worker) -> Starlette:
    planner, started = worker.planner, int(time.time())

    def described(preset: Preset) -> dict[str, Any]:
        known = {"id": preset.name, "object": "model", "created": started, "owned_by": "mlx_mtp"}
        return known | {"meta": {"n_ctx": planner.engine.context_size(preset)}}

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> JSONResponse:
        return JSONResponse({"object": "list", "data": [*map(described, planner.presets.values())]})

    async def model(request: Request) -> JSONResponse:
        return JSONResponse(described(planner.preset(request.path_params["name"])))

    async def refuse(request: Request, error: Exception) -> JSONResponse:
        return as_failure(error).response

    # Without /v1, llama-server answers this one in a shape of its own.
    routes = [Route("/v1/completions", _Completion(worker, planner.text), methods=["POST"])]
    for base in ("/v1", ""):  # llama-server has both
        routes += [
            Route(f"{base}/health", health),
            Route(f"{base}/models", models),
            Route(f"{base}/models/{{name:path}}", model),
            Route(f"{base}/chat/completions", _Completion(worker, planner.chat), methods=["POST"]),
        ]
    return Starlette(routes=routes, exception_handlers={Failure: refuse, HTTPException: refuse})


class _Completion:
    """Plain ASGI, since a client may leave at any moment, whether or not it asked for a stream."""

    def __init__(self, worker: Worker, make_plan: Callable[[bytes], Plan]) -> None:
        self._worker, self._make_plan = worker, make_plan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive))
        with self._worker.job() as job:
            watcher = asyncio.create_task(_watch(receive, job))
            try:
                plan = await self._worker.start(job, self._make_plan, body)
                if plan.fields.stream:
                    return await _stream(job, Wire(plan), send)
                await job.wait(None)
                response = JSONResponse(Wire(plan).whole(job.take()))
            except Exception as error:
                response = as_failure(error).response
            finally:
                watcher.cancel()
        return await response(scope, receive, send)


async def _watch(receive: Receive, job: Job) -> None:
    await receive()  # after the body, only a disconnection can come
    job.fail(Failure(499, "the client left"))


async def _stream(job: Job, wire: Wire, send: Send) -> None:
    async def write(text: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    written = time.monotonic()
    while True:
        await job.wait(written + KEEP_ALIVE - time.monotonic(), for_step=True)
        try:
            steps = job.take()
        except Failure as failure:
            return await write(event(failure.body), more=False)
        text = "".join(event(chunk) for step in steps for chunk in wire.chunks(step))
        if steps and steps[-1].ending:
            return await write(text + "data: [DONE]\n\n", more=False)
        if text or time.monotonic() >= written + KEEP_ALIVE:
            await write(text or ": keep-alive\n\n")
            written = time.monotonic()
        await job.wait(GATHER)
