"""Batches the chats of all of a process's threads and tasks, on a thread of the model's own."""

import atexit
import threading
from weakref import WeakSet

from kvext.arguments import batch_options
from kvext.core import ModelCore
from kvext.errors import TerminatedError
from kvext.scheduling.stepper import Post, Stepper, Submission
from kvext.system import forking


class Background:
    """Steps one model's submissions together. Its thread lives only while there are any."""

    def __init__(self, core: ModelCore) -> None:
        self.core = core
        self._lock = forking.new_lock()
        self._worker: _Worker | None = None

    def submit(self, submission: Submission, post: Post) -> None:
        """Start on a request, without waiting for it."""
        with self._lock:
            worker = self._worker
            # In a forked process, the parent's worker is no longer alive.
            if worker and worker.is_alive() and not worker.is_finished and worker.stepper:
                worker.stepper.submit(submission, post)
            else:
                stepper = Stepper(self.core, batch_options(self.core, {}))
                stepper.submit(submission, post)
                self._worker = _Worker(stepper, self._lock)
                self._worker.start()

    def cancel(self, submission: Submission) -> None:
        """Have a request dropped before the next step. A finaliser may call this."""
        if self._worker and (stepper := self._worker.stepper):
            stepper.cancel(submission)


class _Worker(threading.Thread):
    """Takes steps until no request is left."""

    def __init__(self, stepper: Stepper, lock: threading.RLock) -> None:
        """Take the lock that `Background.submit` holds while it adds a request.

        The worker holds the same lock while it decides to finish. So no request can be added to
        a worker that has taken its last step.
        """
        super().__init__(name="kvext-chat", daemon=True)
        self.stepper: Stepper | None = stepper
        self.is_finished = False
        self._lock = lock
        _workers.add(self)

    def run(self) -> None:
        assert self.stepper
        while not self.is_finished:
            try:
                self.stepper.advance(timeout=0)
            except BaseException as error:  # A panic in a Rust library is no Exception.
                self.stepper.fail_all(_as_exception(error))
            with self._lock:
                self.is_finished |= self.stepper.is_idle
        self.stepper.fail_all(TerminatedError("the process is exiting"))
        # This may free the whole model, which must happen while an exit still waits for the thread.
        self.stepper = None

    def finish(self) -> None:
        """End its requests after the current step, and wait for that."""
        with self._lock:
            self.is_finished = True
        if self.is_alive():
            self.join()


def _as_exception(error: BaseException) -> Exception:
    return error if isinstance(error, Exception) else RuntimeError(f"a step failed: {error!r}")


_workers: WeakSet[_Worker] = WeakSet()


@atexit.register
def _finish_workers() -> None:
    """Wait for the workers, because a thread that is inside torch as Python exits aborts it."""
    for worker in list(_workers):
        worker.finish()
