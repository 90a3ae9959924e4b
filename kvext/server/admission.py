"""Admits the server's requests to a stepper, and steps it until the server stops."""

import logging
import math
import threading
import time

from kvext.scheduling.stepper import Post, Stepper, Submission
from kvext.server.metrics import Metrics
from kvext.server.refusals import Refusal
from kvext.server.service import Service

# A signal that reaches another thread is handled only once the main thread wakes.
_LONGEST_SLEEP = 0.5  # seconds


class Admission:
    """Refuses requests while the queue is full or the server is stopping, and runs the others."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._stepper = Stepper(service.core, service.models[service.name(None)], metrics)
        self._most_replies = service.most_replies
        self._lock = threading.Lock()  # so that no request gets in after the last has been ended
        self._deadline = math.inf

    def submit(self, submission: Submission, post: Post) -> None:
        with self._lock:
            if self._deadline < math.inf:
                raise _shutting_down()
            n_held = self._stepper.n_unfinished
            most = self._most_replies
            if n_held + submission.n_replies > most:
                message = f"{n_held} replies are running or waiting, and --max-queue is {most}"
                raise Refusal(429, f"{message}: try again later", "rate_limit_exceeded")
            self._stepper.submit(submission, post)

    def cancel(self, submission: Submission) -> None:
        self._stepper.cancel(submission)

    def stop(self, grace: float) -> None:
        """Take no more requests, and end those that have not finished within that many seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._stepper.wake()

    def run(self) -> None:
        """Take steps until `stop` has been called."""
        stepper = self._stepper
        while time.monotonic() < self._deadline:
            if self._deadline < math.inf and stepper.is_idle:
                break
            try:
                stepper.advance(_LONGEST_SLEEP)
            except Exception as error:
                logging.getLogger("kvext").exception("a step failed")
                stepper.fail_all(Refusal.of(error))
        with self._lock:
            stepper.fail_all(_shutting_down())


def _shutting_down() -> Refusal:
    return Refusal(503, "the server is shutting down")
