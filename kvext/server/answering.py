"""Runs a request that has been checked, and sends its answer, whole or as a stream."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvext.scheduling.stepper import Post, Progress, Submission, poster_to
from kvext.server.exchange import Event, Exchange, Json
from kvext.server.metrics import Metrics
from kvext.server.refusals import Refusal

PING_INTERVAL = 5.0  # seconds
_COMMENT = ServerSentEvent(comment="ping", sep="\n")


class JsonAnswer(Response):
    """Sends JSON, and returns only once the client has taken it."""

    media_type = "application/json"

    def render(self, content: Json) -> bytes:
        return json.dumps(content).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        # uvicorn waits for a slow reader before a send, and not after it.
        await send({"type": "http.response.body"})


class Answering:
    """Passes one request's progress from the stepping thread to its exchange."""

    def __init__(self, exchange: Exchange, metrics: Metrics) -> None:
        self._exchange = exchange
        self._metrics = metrics
        # This has no size limit, so a client that reads slowly never stalls a step.
        self._queue = asyncio.Queue[Progress | Exception]()

    async def response(
        self, submit: Callable[[Submission, Post], None], receive: Receive
    ) -> Response:
        """Submit the request. Return a stream at once, and any other answer when it is complete."""
        exchange = self._exchange
        submit(exchange.submission, poster_to(self._queue))
        if exchange.submission.streams:
            ping = _encoded(exchange.ping) if exchange.ping else _COMMENT
            return EventSourceResponse(
                self._stream(), ping=PING_INTERVAL, ping_message_factory=lambda: ping, sep="\n"
            )
        watcher = asyncio.create_task(self._watch(receive))
        try:
            while not exchange.is_complete:
                await self._next()
        finally:
            watcher.cancel()
        return await run_in_threadpool(lambda: JsonAnswer(exchange.whole()))

    async def _stream(self) -> AsyncIterator[bytes]:
        exchange = self._exchange
        try:
            yield _joined(exchange.opening())
            while not exchange.is_complete:
                yield _joined(exchange.events(await self._next()))
        except Exception as error:
            refusal = Refusal.of(error)
            if refusal is not error and refusal.status >= 500:
                logging.getLogger("kvext").exception("a stream failed")
            self._metrics.note_error(refusal.status)
            yield _joined(exchange.failure(refusal))

    async def _watch(self, receive: Receive) -> None:
        await receive()  # Once the body has been read, only a disconnect can come.
        self._queue.put_nowait(ClientDisconnect())

    async def _next(self) -> Progress:
        if not self._queue.empty():  # Then `get` would not let other requests run.
            await asyncio.sleep(0)
        progress = await self._queue.get()
        if isinstance(progress, Exception):
            raise progress
        self._exchange.note(progress)
        return progress


def _encoded(event: Event) -> ServerSentEvent:
    data = event.data if isinstance(event.data, str) else json.dumps(event.data)
    return ServerSentEvent(data, event=event.name, sep="\n")


def _joined(events: list[Event]) -> bytes:
    return b"".join(_encoded(event).encode() for event in events)
