"""A model's lock, which a long call hands to other threads between its steps."""

import contextlib
import os
import threading
from collections.abc import Iterator

_LONGEST_WAIT = 0.05  # seconds; the thread that was waiting may have been interrupted


class Turns:
    def __init__(self, lock: threading.RLock) -> None:
        self._lock, self._ended = lock, threading.Condition(lock)
        self._waiting: set[int] = set()  # threads
        self._owners: list[object] = []  # of the holder's nested turns
        self._paused: dict[int, tuple[int, list[object]]] = {}  # by thread: its process and owners

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    @contextlib.contextmanager
    def taken(self, owner: object = None) -> Iterator[None]:
        """It waits for the end of any paused call that has the same owner."""
        thread = threading.get_ident()
        try:
            self._waiting.add(thread)
            with self._lock:
                self._waiting.discard(thread)
                while self._paused and self._is_paused(owner):
                    self._ended.wait(_LONGEST_WAIT)
                outer = self._owners
                try:
                    self._owners = [*outer, owner]
                    yield
                finally:
                    self._owners = outer
                    if self._paused:
                        self._ended.notify_all()
        finally:
            self._waiting.discard(thread)

    def give_way(self) -> None:
        """Until another thread has had a turn."""
        thread, owners = threading.get_ident(), self._owners
        try:
            self._paused[thread], self._owners = (os.getpid(), owners), []
            self._ended.wait(_LONGEST_WAIT)
        finally:
            self._owners = owners
            self._paused.pop(thread, None)

    def _is_paused(self, owner: object) -> bool:
        """A forked process has none of its parent's other threads, so their calls never end."""
        return owner is not None and any(
            process == os.getpid() and thread != threading.get_ident() and owner in owners
            for thread, (process, owners) in self._paused.items()
        )
