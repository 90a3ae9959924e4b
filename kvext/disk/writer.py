"""The thread that does one model's writes, in the order in which they became due.

The model's threads and the writer share a deque and a SimpleQueue, and no lock. Each operation on
those is one call into C, so Ctrl-C cannot leave them in a bad state.
"""

import atexit
import functools
import multiprocessing.util
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_MOST_TASKS = 4096  # Any more are dropped, so that a disk that hangs cannot fill the memory.
_POLL_SECONDS = 0.002

# Does a task, and returns whether it is done. If it is not, it is tried again a moment later.
Perform = Callable[[T], bool]


class _Entry(NamedTuple, Generic[T]):
    number: int
    task: T
    perform: Perform[T]  # It keeps the model alive until its pages are written.


class Writer(Generic[T]):
    """Does tasks on a thread of its own. A normal exit of the process waits for them."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._n_added = 0
        self._process = 0  # the one in which the thread runs
        self._start()
        _writers.add(self)

    def tasks(self) -> list[T]:
        """Return the tasks that are not done, starting with the one that is under way."""
        return [entry.task for entry in self._own_entries()]

    def add(self, task: T, perform: Perform[T]) -> None:
        if self._process != os.getpid():
            self._start()
        if len(self._entries) < _MOST_TASKS:
            self._n_added += 1
            self._entries.append(_Entry(self._n_added, task, perform))
        self._wake_ups.put(True)

    def follow_with(self, tasks: list[T]) -> None:
        """Have those tasks done next, as a part of the current one. Only `perform` calls this."""
        current = self._entries[0]
        for task in reversed(tasks):
            self._entries.insert(1, current._replace(task=task))

    def drop_waiting(self) -> None:
        """Drop every task but the current one. Only `perform` calls this."""
        while len(self._entries) > 1:
            del self._entries[1]

    def flush(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Wait for the tasks that have been added so far, and keep calling `meanwhile`."""
        last = self._n_added
        self._wake_ups.put(True)  # in case Ctrl-C has cut `add` short
        while (entries := self._own_entries()) and entries[0].number <= last:
            meanwhile()
            time.sleep(_POLL_SECONDS)

    def _own_entries(self) -> list[_Entry[T]]:
        """Return the entries, of which a forked process has none: its parent does those."""
        return list(self._entries) if self._process == os.getpid() else []

    def _start(self) -> None:
        self._entries: deque[_Entry[T]] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()
        # The thread does not hold the writer, and ends once the writer is collected.
        weakref.finalize(self, self._wake_ups.put, False).atexit = False
        arguments = self._entries, self._wake_ups, self._on_error
        threading.Thread(target=_work, args=arguments, name="kvext-disk", daemon=True).start()
        _flush_when_worker_ends(os.getpid())
        self._process = os.getpid()


def _work(
    entries: deque[_Entry[T]], wake_ups: SimpleQueue[bool], on_error: Callable[[Exception], None]
) -> None:
    while wake_ups.get():
        _busy.add(threading.current_thread())
        while entries:
            try:
                while not entries[0].perform(entries[0].task):
                    time.sleep(_POLL_SECONDS)
            except Exception as error:  # The thread must go on, or a flush would never return.
                on_error(error)
            entries.popleft()  # This may free the whole model, and its writer.
        _busy.remove(threading.current_thread())


_busy: set[threading.Thread] = set()  # the writers' threads that are not waiting for work
_writers: weakref.WeakSet[Writer] = weakref.WeakSet()  # type: ignore[type-arg]


@atexit.register
def _flush_all() -> None:
    """Wait for the writes that are due, and then for any thread that is freeing its model.

    The process would abort if Python exited while such a thread was inside torch.
    """
    for writer in list(_writers):
        writer.flush()
    # In a forked process, the parent's threads are no longer alive.
    while any(thread.is_alive() for thread in list(_busy)):
        time.sleep(_POLL_SECONDS)


@functools.cache
def _flush_when_worker_ends(process: int) -> None:
    """Flush at the end of a forked worker of `multiprocessing` too, which skips `atexit`."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)
