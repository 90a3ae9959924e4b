"""Lets a forked process, such as `multiprocessing` makes, go on with its parent's models."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from functools import partial
from weakref import WeakSet

import torch

from kvext.system import openmp

_OMP_PAUSE_SOFT = 1
_locks: WeakSet[threading.RLock] = WeakSet()
_registry = threading.RLock()  # guards _locks
_held: list[threading.RLock] = []


def new_lock() -> threading.RLock:
    """Return a lock that a fork waits for, so that no child starts amid another thread's call."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _hold_all() -> None:
    _hold(_registry)
    for lock in list(_locks):
        _hold(lock)


def _hold(lock: threading.RLock) -> None:
    """Acquire the lock, even through Ctrl-C.

    Python forks even if this hook raises, and the child would then wait for the lock forever.
    """
    is_held = False
    while not is_held:
        with contextlib.suppress(KeyboardInterrupt):
            is_held = lock.acquire()
    _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()


if sys.platform != "win32":  # which has no fork
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
    # A child has none of OpenMP's worker threads, and would wait for them forever. So we end them
    # before the fork, and both processes start new ones. The OpenMP in older torch wheels cannot
    # end them, so there the child runs on one thread.
    if _end_workers := openmp.function("omp_pause_resource_all"):
        os.register_at_fork(before=partial(_end_workers, _OMP_PAUSE_SOFT))
    else:
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
