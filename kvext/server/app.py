"""The HTTP routes, and how a request passes through them."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kvext.errors import CacheFullError, InputError
from kvext.server.admission import Admission
from kvext.server.answering import Answering, JsonAnswer
from kvext.server.body_reading import BodyReader
from kvext.server.chats import ChatCompletion
from kvext.server.completions import Completion
from kvext.server.exchange import Exchange, Json
from kvext.server.guards import Guards
from kvext.server.messages import MessageExchange, count_tokens
from kvext.server.metrics import Metrics
from kvext.server.refusals import Refusal
from kvext.server.request_images import ImageProgress
from kvext.server.request_log import logged
from kvext.server.responses import ResponseExchange
from kvext.server.service import Client, Service

_EXCHANGES = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": ResponseExchange,
    "/v1/messages": MessageExchange,
}
T = TypeVar("T")
# A reader checks a request's body, and encodes its prompt.
Reader = Callable[[Service, Client, bytes], T]


class Api:
    """Builds the ASGI application. Its methods run on the HTTP thread."""

    def __init__(
        self, service: Service, admission: Admission, metrics: Metrics, guards: Guards
    ) -> None:
        self._service = service
        self._admission = admission
        self._metrics = metrics
        self._guards = guards
        self._created = int(time.time())
        self._bodies = BodyReader(service.core.vision.takes_images)

    def app(self) -> ASGIApp:
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._report_metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
        ]
        for path, reader in _EXCHANGES.items():
            routes.append(Route(path, partial(self._generate, reader), methods=["POST"]))
        errors = Refusal, InputError, CacheFullError, HTTPException, ClientDisconnect, Exception
        app: ASGIApp = Starlette(
            routes=routes, exception_handlers=dict.fromkeys(errors, self._refuse)
        )

        # A request meets these wrappers in reverse order: the check of its site, CORS, and then the
        # check of its key. CORS must come before the key, which a browser's preflight lacks.
        app = self._guarded(app, self._identify)
        app = CORSMiddleware(
            app,
            allow_origins=self._guards.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
        return logged(self._guarded(app, lambda request: self._guards.check_site(request.headers)))

    def _guarded(self, app: ASGIApp, check: Callable[[Request], None]) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope)
            answer = app
            try:
                check(request)
            except Refusal as refusal:
                answer = await self._refuse(request, refusal)
            await answer(scope, receive, send)

        return guard

    def _identify(self, request: Request) -> None:
        if request.scope["path"] != "/health":
            request.state.client = self._guards.client(request.headers)

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=499)  # Nobody is left to read it.
        if isinstance(error, HTTPException):
            asked = f"{request.method} {request.scope['path']:.200}"
            error = Refusal(error.status_code, f"{error.detail}: {asked}")
        refusal = Refusal.of(error)
        self._metrics.note_error(refusal.status)
        body = refusal.for_anthropic() if _is_anthropic(request) else refusal.for_openai()
        return JsonAnswer(body, refusal.status)

    async def _health(self, request: Request) -> Response:
        return JsonAnswer({"status": "ok"})

    async def _report_metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        def card(name: str) -> Json:
            length = self._service.models[name].max_length
            if _is_anthropic(request):
                created = datetime.fromtimestamp(self._created, UTC).isoformat()
                own = {"display_name": name, "created_at": created, "lifecycle": "active"}
                return {"id": name, "type": "model", **own, "max_input_tokens": length}
            return {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "kvext",
                # OpenAI's API has no field for the context's length. Clients look for these two.
                "max_model_len": length,
                "context_length": length,
            }

        name = request.path_params.get("name")
        if name:
            return JsonAnswer(card(self._service.name(name)))
        cards = list(map(card, self._service.models))
        return JsonAnswer({"object": "list", "data": cards, "has_more": False})

    async def _count_tokens(self, request: Request) -> Response:
        with self._admission.places():
            async with self._reading(count_tokens, request) as count:
                return JsonAnswer(count)

    async def _generate(self, reader: Reader[Exchange], request: Request) -> ASGIApp:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            with self._admission.places() as submit:
                async with self._reading(reader, request) as exchange:
                    request.state.exchange = exchange
                    response = await Answering(exchange, self._metrics).response(submit, receive)
                    await response(scope, receive, send)

        return answer

    def _reading(self, reader: Reader[T], request: Request) -> AbstractAsyncContextManager[T]:
        def read(images: ImageProgress, body: bytes) -> T:
            return reader(replace(self._service, images=images), request.state.client, body)

        return self._bodies.reading(request, read)


def _is_anthropic(request: Request) -> bool:
    return (
        request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    )
