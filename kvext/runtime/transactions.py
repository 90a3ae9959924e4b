"""Makes each call on a model all or nothing, whatever is raised in it and wherever Ctrl-C strikes.

Python looks for signals when a function starts, when a call into C returns, and at the end of a
loop's body. It never does so between plain assignments. So the lock and the commit are handled
here with `try` and assignments. A context manager written in Python could be cut short as its
`__exit__` starts, and would then stay open.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from kvext.cache.rows import Rows
from kvext.errors import CacheFullError, InputError
from kvext.ops.backend import Backend
from kvext.record import Record, UndoLog
from kvext.system import forking

T = TypeVar("T")

_PAUSE = 0.001  # seconds for which a long call lets go of the lock


class _Transaction:
    """Holds what is needed to take back one call."""

    def __init__(self, owners: Sequence[object], thread: int) -> None:
        self.owners = owners
        self.thread = thread
        self.log: UndoLog = []
        self.needs_recount = True
        self.paused_in: int | None = None  # the process id, while it lets other threads in


class Transactions:
    """Runs a model's calls one at a time, and takes back each one that raises."""

    def __init__(self, rows: Rows, backend: Backend) -> None:
        self.lock = forking.new_lock()
        self._rows = rows
        self._backend = backend
        self._current: _Transaction | None = None  # that of the thread that holds the lock
        self._unfinished: list[_Transaction] = []  # paused, or failed and not yet rolled back
        self._waiting_threads: set[int] = set()

    @property
    def is_inside(self) -> bool:
        """Whether the calling thread is in the middle of a transaction."""
        current = self._current
        return current is not None and current.thread == threading.get_ident()

    def run(self, work: Callable[[], T], owners: Sequence[object] = ()) -> T:
        """Call `work` with the model locked, and with torch in inference mode.

        If it raises, put back the records that it passed to `track`.
        Other threads get in between a long call's steps, but none that shares one of its `owners`.
        A call from inside a transaction becomes a part of that transaction.
        """
        if self.is_inside:
            return work()
        thread = threading.get_ident()
        try:
            self._waiting_threads.add(thread)
            with self.lock:
                self._waiting_threads.discard(thread)
                while self._unfinished and self._is_paused(owners):
                    self._pause()
                transaction = _Transaction(owners, thread)
                # torch.inference_mode() wraps this in Python, where Ctrl-C could leave it on.
                with torch._C._InferenceMode(True):
                    return self._backend.in_order(lambda: self._run_locked(work, transaction))
        finally:
            self._waiting_threads.discard(thread)

    def run_if_free(self, work: Callable[[], T]) -> T | None:
        """Act as `run`, but return None if that would have to wait for another thread."""
        acquired: list[bool] = []
        try:
            self._acquire(acquired, blocking=False)
            return self.run(work) if acquired == [True] else None
        finally:
            if acquired == [True]:
                self.lock.release()

    def track(self, *records: Record) -> None:
        """Have these records put back as they are now, should the current transaction fail."""
        assert self._current
        for record in records:
            record.log_undo(self._current.log)

    def let_others_in(self) -> None:
        """Give any waiting thread a chance to run. No pages may be reserved at this point."""
        if not self._waiting_threads:
            return
        transaction = self._current
        assert transaction
        try:
            transaction.paused_in = os.getpid()
            self._unfinished += [transaction]
            self._current = None
            self._pause()
        finally:
            self._current = transaction
            transaction.paused_in = None
        self._unfinished.remove(transaction)
        self._finish_rollbacks()

    def _run_locked(self, work: Callable[[], T], transaction: _Transaction) -> T:
        n_pages_taken = self._rows.pool.n_taken
        try:
            self._current = transaction
            if self._unfinished:
                self._finish_rollbacks()
            return work()  # Returning is the commit: the log is simply dropped.
        except BaseException as error:
            if transaction not in self._unfinished:
                self._unfinished += [transaction]
            # A refusal that took no pages leaves the pool's counts right, and a recount takes
            # time for every row that is alive.
            is_refusal = isinstance(error, InputError | CacheFullError)
            if is_refusal and n_pages_taken == self._rows.pool.n_taken:
                transaction.needs_recount = False
            self._finish_rollbacks()
            raise
        finally:
            self._current = None

    def _finish_rollbacks(self) -> None:
        """Roll back each failed call. If Ctrl-C cuts this short, the next call starts it again.

        A forked process has none of its parent's other threads, so their paused calls count as
        failed there.
        """
        for transaction in self._unfinished[:]:
            if transaction.paused_in == os.getpid():
                continue
            needs_recount = transaction.needs_recount
            transaction.needs_recount = True  # in case this rollback is cut short
            for undo, target, value in reversed(transaction.log):
                undo(target, value)
            if needs_recount:
                self._rows.repair()
            transaction.log = []  # The error's traceback keeps the transaction alive.
            self._unfinished.remove(transaction)

    def _is_paused(self, owners: Sequence[object]) -> bool:
        """Return whether a call on one of these owners is letting other threads in."""
        paused = [each for each in self._unfinished if each.paused_in == os.getpid()]
        busy = {id(owner) for each in paused for owner in each.owners}
        return not busy.isdisjoint(map(id, owners))

    def _pause(self) -> None:
        """Let go of the lock for a moment. It is held again afterwards, even after Ctrl-C."""
        acquired: list[bool] = []
        interruption = None
        try:
            self.lock.release()
            time.sleep(_PAUSE)
        finally:
            while not acquired:
                try:
                    self._acquire(acquired, blocking=True)
                except BaseException as error:
                    interruption = error
        if interruption:
            raise interruption

    def _acquire(self, acquired: list[bool], blocking: bool) -> None:
        """Try to take the lock, and append the result to `acquired`.

        One call into C does both, so that no signal can come between them and lose the result.
        """
        acquired.extend(map(self.lock.acquire, [blocking]))
