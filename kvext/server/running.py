"""Starts and stops the server's two threads."""

import contextlib
import socket
import threading

import uvicorn

from kvext.server.admission import Admission
from kvext.server.app import Api
from kvext.server.connections import Connection
from kvext.server.guards import Guards
from kvext.server.metrics import Metrics
from kvext.server.service import Service

_GRACE = 5  # the seconds that replies get to finish when the server is stopped
_LAST_READ = 2  # the seconds that clients then get to read what is left


class Server:
    """Serves HTTP on a thread of its own, and steps the model on the calling thread."""

    def __init__(self, service: Service, listener: socket.socket, guards: Guards) -> None:
        metrics = Metrics()
        self._listener = listener
        self._admission = Admission(service, metrics)
        config = uvicorn.Config(
            Api(service, self._admission, metrics, guards).app(),
            http=Connection,
            log_level="warning",
            lifespan="off",
            ws="none",
            # Clients drop idle connections sooner, so none reuses one just as we close it.
            timeout_keep_alive=75,
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until `stop` is called. Call this on the thread that loaded the model.

        OpenMP starts a set of workers for each thread that computes, and it slows down once the
        workers outnumber the cores.
        """
        thread = threading.Thread(target=self._serve, name="kvext-http", daemon=True)
        thread.start()
        try:
            self._admission.run()
        finally:
            self._http.should_exit = True
            thread.join(_LAST_READ)
            while thread.is_alive():
                self._abort_connections()
                thread.join(0.1)

    def stop(self) -> None:
        """Stop, from any thread or a signal's handler. A second call ends the replies at once."""
        self._admission.stop(0 if self._http.should_exit else _GRACE)
        self._http.should_exit = True

    def _abort_connections(self) -> None:
        for connection in list(self._http.server_state.connections):
            with contextlib.suppress(RuntimeError):  # The event loop has just closed.
                connection.loop.call_soon_threadsafe(connection.transport.abort)

    def _serve(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._admission.stop(0)
