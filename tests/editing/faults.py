"""Raises an error wherever Ctrl-C could: as a function starts or resumes, or as a call returns.

That includes the functions of Python's library and of torch, such as a context's `__exit__`.
"""

import contextlib
import gc
import sys
from collections import Counter
from pathlib import Path

import torch

import kvext
from kvext.cache.pool import held
from kvext.cache.row import FREED

ERRORS = [KeyboardInterrupt, MemoryError, ZeroDivisionError]
_TESTS = str(Path(__file__).parents[1])


def _is_the_tests_own(frame):
    """Return whether the frame is a test's, or handles the torch mode of the pretend device."""
    if frame.f_code.co_filename == contextlib.__file__:
        return frame.f_back.f_code.co_filename == torch.overrides.__file__
    return frame.f_code.co_filename.startswith((_TESTS, torch.overrides.__file__))


def watched(call, on_point):
    def profile(frame, event, _):
        if event in ("call", "c_return") and not _is_the_tests_own(frame):
            on_point((frame.f_code, frame.f_lasti))

    # A collection would run other objects' finalisers, and so change the points' numbers.
    was_collecting = gc.isenabled()
    gc.disable()
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
        if was_collecting:
            gc.enable()


def stages(call):
    """The first and last time that the call passes each point, as numbers for `fails`."""
    points = []
    watched(call, points.append)
    last = {point: number for number, point in enumerate(points)}
    return sorted({*last.values(), *map(points.index, last)})


def fails(call, stage, error, model=None):
    """Return whether the call came as far as that stage, and so raised.

    While the error is still being handled, the model must be free, and torch's mode as it was.
    """
    numbers = iter(range(sys.maxsize))

    def on_point(_):
        if next(numbers) == stage:
            raise error("injected")

    # Python swallows an error in a finaliser, and only reports it to this hook.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        watched(call, on_point)
    except error as raised:
        if raised.args != ("injected",):
            raise
        assert not (model and model.core.runtime.transactions.lock._is_owned())
        assert not torch.is_inference_mode_enabled()
        return True
    finally:
        sys.unraisablehook = hook
    return False


@contextlib.contextmanager
def full_pool(model):
    """Take all the pool's spare pages for a while, and pass over the refusal that may follow."""
    runtime = model.core.runtime
    pool = runtime.rows.pool
    capacity = pool.capacity
    pool.capacity = pool.n_pages
    filler = runtime.rows.new()

    def fill():
        runtime.rows.collect()
        n_pages = (pool.n_pages - pool.n_used) // runtime.rows.n_groups
        filler.pages.extend(pool.take(n_pages * runtime.rows.n_groups))
        filler.n_cached = n_pages * runtime.rows.page_size

    runtime.transactions.run(fill)
    try:
        with contextlib.suppress(kvext.CacheFullError):
            yield
    finally:
        runtime.discard([filler])
        pool.capacity = capacity


def assert_pool_is_sound(model):
    stats, rows = model.cache_stats(), model.core.runtime.rows
    assert_rows_are_sound(rows)
    assert stats.used_bytes == rows.pool.n_used * rows.pool.store.page_bytes


def assert_rows_are_sound(rows):
    """Each page is used, idle or free, and is counted as often as rows hold it."""
    rows.collect()
    pool, index, live = rows.pool, rows.index, [reference() for reference in rows._live]
    owners = Counter(page for row in live for page in held(row.pages))
    owners.update(page for row in live for pages in row.snapshots.values() for page in pages)
    assert all(0 < at <= row.n_cached for row in live for at in row.snapshots)
    assert pool._owners == [owners[page] for page in range(pool.n_pages)]
    assert sorted([*owners, *pool._idle, *pool._free]) == list(range(pool.n_pages))
    assert index._pages == {key: page for page, key in index._keys.items()}
    assert set(pool._idle) == set(index) - set(owners)
    assert all(len(row.pages) == rows.geometry.entries_for(row.n_cached) for row in live)
    assert all(row.pages[entry] == FREED for row in live for entry in row.swapped)
    assert pool.n_used == len(owners)
    assert pool.n_pages <= pool.capacity
