"""A server's two threads, from start to stop."""

import socket
import threading

import uvicorn

from kvext.scheduling.scheduler import Scheduler
from kvext.server.app import Api
from kvext.server.metrics import Metrics
from kvext.server.service import Service
from kvext.server.stepper import Stepper

_GRACE = 5  # seconds that replies get to finish at a stop


class Server:
    def __init__(self, service: Service, listener: socket.socket, key: str | None) -> None:
        setup, metrics = service.models[service.name(None)].setup, Metrics()
        scheduler = Scheduler(setup.runtime, setup.options.batch_size, setup.options.chunk_size)
        metrics.note_load(scheduler)
        self._listener, self._stepper = listener, Stepper(scheduler, service.most_replies, metrics)
        config = uvicorn.Config(
            Api(service, self._stepper, metrics, key).app(),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep theirs, or a reuse could meet a close
            timeout_graceful_shutdown=_GRACE + 2,
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """The model steps on the calling thread, which should be the one that loaded it: OpenMP
        gives each thread a team of its own, and slows down once those outnumber the cores."""
        thread = threading.Thread(target=self._serve, name="kvext-http", daemon=True)
        thread.start()
        try:
            self._stepper.run()
        finally:
            self._http.should_exit = True
            thread.join()

    def stop(self) -> None:
        """From any thread, or a signal's handler. A second call ends the replies at once."""
        self._stepper.stop(0 if self._http.should_exit else _GRACE)
        self._http.should_exit = True

    def _serve(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._stepper.stop(0)
