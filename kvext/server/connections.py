"""Drops the connections of clients that stall, for which uvicorn has no timeouts."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# The seconds in which a client must send a whole request, or read some of an answer that waits.
STALL_TIMEOUT = 30.0


class Connection(H11Protocol):
    """Speaks HTTP with one client, and aborts if the client keeps it waiting."""

    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses the writing
        self._time_reading()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_reading()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.conn.their_state is h11.SEND_BODY:  # A request was waiting behind this one.
            self._time_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_writing(self.transport.get_write_buffer_size() + 1)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in self._read_timer, self._write_timer:
            if timer:
                timer.cancel()

    def _time_reading(self) -> None:
        """Start the timer at a request's first byte, and stop it at its last."""
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            if not self._read_timer:
                self._read_timer = self.loop.call_later(STALL_TIMEOUT, self.transport.abort)
        elif self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _time_writing(self, n_unsent_before: int) -> None:
        """Look again later if the client has read anything since the last look, or else abort."""
        n_unsent = self.transport.get_write_buffer_size()
        if n_unsent < n_unsent_before:
            self._write_timer = self.loop.call_later(STALL_TIMEOUT, self._time_writing, n_unsent)
        else:
            self.transport.abort()
