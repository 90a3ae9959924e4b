"""Writes one line for each request, with its numbers and none of its text."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvext.server.exchange import Exchange

_LOGGER = logging.getLogger("kvext.requests")
_NO_ANSWER = 499  # the usual status for a client that left before it was answered


def logged(app: ASGIApp) -> ASGIApp:
    """Wrap an application. It may put the request's `Exchange` in the scope's `state`."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        status = _NO_ANSWER

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, send_and_note)
        finally:
            path = quote(scope["path"][:100])  # so that it cannot start a line of its own
            seconds = time.monotonic() - start
            line = f"{scope['client'][0]} {scope['method']:.10} {path} {status} {seconds:.2f}s"
            exchange = scope["state"].get("exchange")
            _LOGGER.info("%s", f"{line} {_summary(exchange)}" if exchange else line)

    return run


def _summary(exchange: Exchange) -> str:
    usage = exchange.usage()
    summary = f"model={exchange.model} prompt={usage.n_prompt}"
    if not exchange.is_complete:
        return f"{summary} unfinished"
    return f"{summary} cached={usage.n_cached} new={usage.n_new}"
