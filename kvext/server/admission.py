"""Admits the server's requests to a stepper, and steps it until the server stops."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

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
        self._most_places = service.most_replies
        self._n_places = 0  # Only the HTTP thread uses this.
        self._metrics = metrics
        self._lock = threading.Lock()  # so that no request gets in after the last has been ended
        self._deadline = math.inf

    @contextlib.contextmanager
    def places(self) -> Iterator[Callable[[Submission, Post], None]]:
        """Hold a request's places in the queue, and yield the function that submits it.

        A request has one place from before its body is read, and then one for each reply until its
        answer has been sent. So the queue also bounds the memory of clients that stall.
        """
        with contextlib.ExitStack() as stack:

            def submit(submission: Submission, post: Post) -> None:
                stack.enter_context(self._holding(submission.n_replies - 1))
                with self._lock:
                    if self._deadline < math.inf:
                        raise _shutting_down()
                    self._stepper.submit(submission, post)
                stack.callback(self._stepper.cancel, submission)

            stack.enter_context(self._holding(1))
            yield submit

    @contextlib.contextmanager
    def _holding(self, n_places: int) -> Iterator[None]:
        if self._n_places + n_places > self._most_places:
            message = f"the queue is full, and --max-queue is {self._most_places}: try again later"
            raise Refusal(429, message, "rate_limit_exceeded")
        self._n_places += n_places
        self._metrics.note_places(self._n_places)
        try:
            yield
        finally:
            self._n_places -= n_places
            self._metrics.note_places(self._n_places)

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
