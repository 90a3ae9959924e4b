"""Receives requests' bodies within limits on their size, and has them read on other threads."""

import re
from collections.abc import Callable
from typing import TypeVar

import anyio
from starlette.requests import Request

from kvext.errors import InputError
from kvext.server.refusals import Refusal

MOST_BODY_BYTES = 4 << 20  # without its images
MOST_BYTES_WITH_IMAGES = 32 << 20
MOST_HELD_BYTES = 1 << 30  # of all bodies that are being received or read, beyond 4 MiB of each
_LARGE_BODY_BYTES = 256 << 10
# A JSON string that is a file in base64, bare or as a data: URL.
_FILE = re.compile(rb'"(?:data:[^",]{0,200}+,)?[A-Za-z0-9+/=\\]{1024,}+"')
T = TypeVar("T")


class BodyReader:
    """Keeps slow reading away from the HTTP thread, and from requests that are quick to read."""

    def __init__(self, takes_images: bool) -> None:
        self._takes_images = takes_images
        self._most_bytes = MOST_BYTES_WITH_IMAGES if takes_images else MOST_BODY_BYTES
        self._n_held_bytes = 0  # Only the HTTP thread uses this.
        # Encoding takes 100 times a text's size, so large bodies are read one at a time. They have
        # their own thread, so that small ones need not wait for them.
        self._large_readers = anyio.CapacityLimiter(1)
        self._small_readers = anyio.CapacityLimiter(16)
        # These may wait for seconds, because a model encodes one image at a time.
        self._image_readers = anyio.CapacityLimiter(4)

    async def read(self, request: Request, reader: Callable[[bytes], T]) -> T:
        """Receive the body, and call `reader` with it on another thread, while streams go on."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        n_held = 0
        try:
            async for part in request.stream():
                body += part
                self._check_size(len(body))  # A chunked body declares no length.
                n_new = max(len(body) - MOST_BODY_BYTES, 0) - n_held
                n_held += n_new
                self._n_held_bytes += n_new
                if n_new and self._n_held_bytes > MOST_HELD_BYTES:
                    message = "the server is holding too many large bodies: try again later"
                    raise Refusal(429, message, "rate_limit_exceeded")
            readers = self._readers_for(body)
            return await anyio.to_thread.run_sync(_read, reader, body, limiter=readers)
        finally:
            self._n_held_bytes -= n_held

    def _readers_for(self, body: bytearray) -> anyio.CapacityLimiter:
        if self._takes_images and b"base64" in body:
            return self._image_readers
        return self._large_readers if len(body) > _LARGE_BODY_BYTES else self._small_readers

    def _check_size(self, n_bytes: int) -> None:
        if n_bytes > self._most_bytes:
            raise Refusal(413, f"the body is over the limit of {self._most_bytes} bytes")


def _read(reader: Callable[[bytes], T], body: bytearray) -> T:
    if len(body) > MOST_BODY_BYTES and len(_FILE.sub(b"", body)) > MOST_BODY_BYTES:
        raise Refusal(
            413, f"without its images, the body is over the limit of {MOST_BODY_BYTES} bytes"
        )
    try:
        return reader(bytes(body))
    except RecursionError:
        raise InputError("the body is nested too deeply") from None
