"""The HTTP routes, and how a request passes through them."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import prometheus_client
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kvext.errors import CacheFullError, InputError
from kvext.scheduling.stepper import Progress, poster_to
from kvext.server.admission import Admission
from kvext.server.answers import Answer, Endpoint, Json
from kvext.server.bodies import Body, ChatBody, CompletionBody
from kvext.server.chats import ChatCompletion
from kvext.server.completions import Completion
from kvext.server.metrics import Metrics
from kvext.server.refusals import Refusal
from kvext.server.service import Service

MOST_BODY_BYTES = 4 << 20
Events = asyncio.Queue[Progress | Exception]


class Api:
    """Builds the ASGI application. Its methods run on the HTTP thread."""

    def __init__(
        self, service: Service, admission: Admission, metrics: Metrics, key: str | None
    ) -> None:
        self._service = service
        self._admission = admission
        self._metrics = metrics
        self._key = key
        self._created = int(time.time())

    def app(self) -> Starlette:
        chat = partial(self._generate, ChatBody, ChatCompletion)
        complete = partial(self._generate, CompletionBody, Completion)
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._report_metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", complete, methods=["POST"]),
        ]
        errors = Refusal, InputError, CacheFullError, HTTPException, ClientDisconnect, Exception
        return Starlette(
            routes=routes,
            middleware=[Middleware(self._guarded)],
            exception_handlers=dict.fromkeys(errors, self._refuse),
        )

    def _guarded(self, app: ASGIApp) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            answer = app
            if self._key and scope["path"] != "/health":
                request = Request(scope)
                scheme, _, given = request.headers.get("authorization", "").partition(" ")
                is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
                if not (is_right and scheme.lower() == "bearer"):
                    refusal = Refusal(401, "the API key is missing or wrong", "invalid_api_key")
                    answer = await self._refuse(request, refusal)
            await answer(scope, receive, send)

        return guard

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=499)  # Nobody is left to read it.
        if isinstance(error, HTTPException):
            asked = f"{request.method} {request.scope['path']:.200}"
            error = Refusal(error.status_code, f"{error.detail}: {asked}")
        refusal = Refusal.of(error)
        self._metrics.note_error(refusal.status)
        return JSONResponse(refusal.body(), refusal.status)

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _report_metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        def card(name: str) -> Json:
            return {"id": name, "object": "model", "created": self._created, "owned_by": "kvext"}

        name = request.path_params.get("name")
        if name:
            return JSONResponse(card(self._service.name(name)))
        return JSONResponse({"object": "list", "data": list(map(card, self._service.models))})

    async def _generate(
        self, kind: type[Body], route: Callable[[Service, Any], Endpoint], request: Request
    ) -> ASGIApp:
        def prepare(text: bytes) -> tuple[Endpoint, Answer]:
            try:
                body = kind.parse(text)
                endpoint = route(self._service, body)
            except RecursionError:
                raise InputError("the body is nested too deeply") from None
            name = self._service.name(body.model)
            return endpoint, Answer(endpoint, name, body.stream_options.include_usage)

        # Templates, encoding and grammars take long enough to hold up other requests' streams.
        endpoint, answer = await run_in_threadpool(prepare, await _body(request))
        return partial(self._respond, endpoint, answer)

    async def _respond(
        self, endpoint: Endpoint, answer: Answer, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Run the request, and send its answer.

        The queue of events has no size limit, so a client that reads slowly never stalls a step.
        """
        events = Events()
        submission = endpoint.submission
        self._admission.submit(submission, poster_to(events))
        watcher = asyncio.create_task(_watch(receive, events))
        try:
            response: Response
            if submission.streams:
                first = await _next(events)  # Until then, an error can still set the status.
                watcher.cancel()
                response = EventSourceResponse(self._chunks(answer, first, events), sep="\n")
            else:
                while not answer.is_complete:
                    answer.note(await _next(events))
                response = await run_in_threadpool(lambda: JSONResponse(answer.whole()))
            await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._admission.cancel(submission)

    async def _chunks(
        self, answer: Answer, progress: Progress, events: Events
    ) -> AsyncIterator[str]:
        try:
            while True:
                for chunk in answer.chunks(progress):
                    yield json.dumps(chunk)
                if answer.is_complete:
                    break
                progress = await _next(events)
        except Exception as error:
            refusal = Refusal.of(error)
            self._metrics.note_error(refusal.status)
            yield json.dumps(refusal.body())
            if refusal is not error:
                raise  # so that it is logged
        yield "[DONE]"


async def _body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for part in request.stream():
        body += part
        _check_size(len(body))  # A chunked body declares no length.
    return bytes(body)


def _check_size(n_bytes: int) -> None:
    if n_bytes > MOST_BODY_BYTES:
        raise Refusal(413, f"the body is over the limit of {MOST_BODY_BYTES} bytes")


async def _watch(receive: Receive, events: Events) -> None:
    await receive()  # Once the body has been read, only a disconnect can come.
    events.put_nowait(ClientDisconnect())


async def _next(events: Events) -> Progress:
    event = await events.get()
    if isinstance(event, Exception):
        raise event
    return event
