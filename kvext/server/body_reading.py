"""Receives requests' bodies within limits on their size, and has them read on other threads."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request

from kvext.errors import InputError
from kvext.server.fields import MOST_BODY_BYTES
from kvext.server.refusals import Refusal
from kvext.server.request_images import MOST_BYTES_WITH_IMAGES, ImageProgress, NewImageError

MOST_HELD_BYTES = 1 << 30  # of all requests together, not counting the first 4 MiB of each
_LARGE_BODY_BYTES = 256 << 10
T = TypeVar("T")
Reader = Callable[[ImageProgress, bytes], T]


class BodyReader:
    """Keeps slow reading away from the HTTP thread, and from requests that are quick to read."""

    def __init__(self, takes_images: bool) -> None:
        self._most_bytes = MOST_BYTES_WITH_IMAGES if takes_images else MOST_BODY_BYTES
        # Each request has its own ImageProgress, which is its key here.
        self._held_bytes: dict[ImageProgress, int] = {}
        # Encoding takes 100 times a text's size, so large bodies are read one at a time. They have
        # their own thread, so that small ones need not wait for them.
        self._large_readers = anyio.CapacityLimiter(1)
        self._small_readers = anyio.CapacityLimiter(16)
        # A request queues here again for each new image, so requests take turns at the encoder.
        self._encoder = anyio.Lock()

    @contextlib.asynccontextmanager
    async def reading(self, request: Request, reader: Reader[T]) -> AsyncIterator[T]:
        """Receive the body, and yield what `reader` makes of it on another thread.

        The request counts against `MOST_HELD_BYTES` until the block ends, because a response that
        is to be stored keeps its images.
        """
        images = ImageProgress()
        try:
            yield await self._read(request, reader, images)
        finally:
            self._held_bytes.pop(images, None)

    async def _read(self, request: Request, reader: Reader[T], images: ImageProgress) -> T:
        body = await self._receive(request, images)
        readers = self._large_readers if len(body) > _LARGE_BODY_BYTES else self._small_readers

        def read() -> T:
            try:
                return reader(images, body)
            except RecursionError:
                raise InputError("the body is nested too deeply") from None

        with contextlib.suppress(NewImageError):
            result = await anyio.to_thread.run_sync(read, limiter=readers)
            self._hold(images, images.n_bytes)
            return result

        self._hold(images, images.n_bytes)
        while not images.is_complete:
            async with self._encoder:
                if await request.is_disconnected():
                    raise ClientDisconnect
                await anyio.to_thread.run_sync(images.advance)
        return await anyio.to_thread.run_sync(read, limiter=readers)

    async def _receive(self, request: Request, images: ImageProgress) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for part in request.stream():
            body += part
            self._check_size(len(body))  # A chunked body declares no length.
            self._hold(images, len(body))
        return bytes(body)

    def _hold(self, images: ImageProgress, n_bytes: int) -> None:
        """Note that the request with these images holds at least that many bytes."""
        if n_bytes - MOST_BODY_BYTES > self._held_bytes.get(images, 0):
            self._held_bytes[images] = n_bytes - MOST_BODY_BYTES
            if sum(self._held_bytes.values()) > MOST_HELD_BYTES:
                message = "the server is holding too many large requests: try again later"
                raise Refusal(429, message, "rate_limit_exceeded")

    def _check_size(self, n_bytes: int) -> None:
        if n_bytes > self._most_bytes:
            raise Refusal(413, f"the body is over the limit of {self._most_bytes} bytes")
