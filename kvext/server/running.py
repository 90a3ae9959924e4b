"""Starts and stops the server's two threads."""

import socket
import threading

import uvicorn

from kvext.server.admission import Admission
from kvext.server.app import Api
from kvext.server.metrics import Metrics
from kvext.server.service import Service

_GRACE = 5  # the seconds that replies get to finish when the server is stopped


class Server:
    """Serves HTTP on a thread of its own, and steps the model on the calling thread."""

    def __init__(self, service: Service, listener: socket.socket, key: str | None) -> None:
        metrics = Metrics()
        self._listener = listener
        self._admission = Admission(service, metrics)
        config = uvicorn.Config(
            Api(service, self._admission, metrics, key).app(),
            log_level="warning",
            lifespan="off",
            ws="none",
            # Clients drop idle connections sooner, so none reuses one just as we close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE + 2,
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
            thread.join()

    def stop(self) -> None:
        """Stop, from any thread or a signal's handler. A second call ends the replies at once."""
        self._admission.stop(0 if self._http.should_exit else _GRACE)
        self._http.should_exit = True

    def _serve(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._admission.stop(0)
