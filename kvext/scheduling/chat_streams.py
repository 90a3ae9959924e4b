"""Waits for a chat's reply, whole or piece by piece, on a thread or in an event loop.

A stream's `__iter__` returns a Python generator that only the loop holds. So leaving the loop
cancels the reply, even while the stream itself is kept for its `reply`.
"""

import asyncio
import contextlib
import os
import queue
from collections.abc import AsyncIterator, Callable, Iterator

from kvext.errors import TerminatedError
from kvext.scheduling.background import Background
from kvext.scheduling.chat_calls import ChatCall, ChatReply
from kvext.scheduling.stepper import Progress, poster_to

# On Windows, Ctrl-C cannot interrupt a wait on a queue, so a thread never waits long at a time.
_LONGEST_WAIT = 0.2  # seconds


class _Reading:
    """Runs one call in the background, and yields its content to one reader."""

    def __init__(self, background: Background, call: ChatCall | None) -> None:
        self._background = background
        # An asynchronous stream has no call until it is first read. `async_pieces` then makes one.
        self.call = call
        self._has_reader = False
        self._is_cancelled = False

    def pieces(self) -> Iterator[str]:
        assert self.call
        if not self._takes_reader():
            return
        events: queue.SimpleQueue[Progress | Exception] = queue.SimpleQueue()
        process = os.getpid()
        try:
            self._background.submit(self.call.submission, events.put)
            while self._is_running:
                if os.getpid() != process:
                    raise TerminatedError("a forked process cannot go on with its parent's stream")
                with contextlib.suppress(queue.Empty):
                    if text := self._content(events.get(timeout=_LONGEST_WAIT)):
                        yield text
        finally:
            self.cancel()

    async def async_pieces(self, prepare: Callable[[], ChatCall]) -> AsyncIterator[str]:
        if not self._takes_reader():
            return
        self.call = await asyncio.to_thread(prepare)
        events = asyncio.Queue[Progress | Exception]()
        try:
            self._background.submit(self.call.submission, poster_to(events))
            while self._is_running:
                if text := self._content(await events.get()):
                    yield text
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.call and not self.call.stop_reason:
            self._background.cancel(self.call.submission)

    def reply(self) -> ChatReply:
        return self.call.reply() if self.call else ChatReply("", "", [], [], None, 0)

    @property
    def _is_running(self) -> bool:
        return not (self._is_cancelled or (self.call and self.call.stop_reason))

    def _takes_reader(self) -> bool:
        """Note that a loop has started, and return whether the reply is still running.

        Raise if an earlier loop started on this stream and did not reach the reply's end.
        """
        if self._has_reader and not (self.call and self.call.stop_reason):
            raise TerminatedError("a stream serves one loop, and leaving that loop cancels it")
        self._has_reader = True
        return self._is_running

    def _content(self, event: Progress | Exception) -> str:
        assert self.call
        return "" if self._is_cancelled else self.call.add(event)


class ChatStream:
    """Yields a reply's content as it is generated."""

    def __init__(self, background: Background, call: ChatCall) -> None:
        self._reading = _Reading(background, call)
        self._kept: Iterator[str] | None = None  # for a caller who uses `next`

    @property
    def reply(self) -> ChatReply:
        """The reply, as far as it has been read."""
        return self._reading.reply()

    def __iter__(self) -> Iterator[str]:
        pieces = self._kept or self._reading.pieces()
        self._kept = None  # Only the loop may hold it, so that leaving the loop cancels the reply.
        return pieces

    def __next__(self) -> str:
        self._kept = iter(self)
        return next(self._kept)

    def close(self) -> None:
        """Cancel the reply, and end any loop over it. Any thread may call this."""
        self._reading.cancel()


class AsyncChatStream:
    """Yields a reply's content as it is generated, without blocking the event loop."""

    def __init__(self, background: Background, prepare: Callable[[], ChatCall]) -> None:
        self._reading = _Reading(background, None)
        self._prepare = prepare
        self._kept: AsyncIterator[str] | None = None  # for a caller who uses `anext`

    @property
    def reply(self) -> ChatReply:
        """The reply, as far as it has been read."""
        return self._reading.reply()

    def __aiter__(self) -> AsyncIterator[str]:
        pieces = self._kept or self._reading.async_pieces(self._prepare)
        self._kept = None  # Only the loop may hold it, so that leaving the loop cancels the reply.
        return pieces

    async def __anext__(self) -> str:
        self._kept = aiter(self)
        return await anext(self._kept)

    async def aclose(self) -> None:
        """Cancel the reply, and end any loop over it."""
        self._reading.cancel()
