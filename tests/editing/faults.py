"""Raises an error wherever Ctrl-C could: as one of kvext's functions starts, or a call returns."""

import contextlib
import inspect
import sys
from collections import Counter
from pathlib import Path

import kvext
from kvext.cache.pool import held
from kvext.cache.row import FREED

ERRORS = [KeyboardInterrupt, MemoryError, ZeroDivisionError]
_PACKAGE = str(Path(kvext.__file__).parent)


@contextlib.contextmanager
def watching(on_point):
    def profile(frame, event, _):
        code = frame.f_code
        # Closing a generator counts as a call, but Python would swallow an error there.
        starts = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and code.co_filename.startswith(_PACKAGE):
            on_point((code, frame.f_lasti))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def stages(call):
    """The first and last time that the call passes each point, as numbers for `fails`."""
    points = []
    with watching(points.append):
        call()
    last = {point: number for number, point in enumerate(points)}
    return sorted({*last.values(), *map(points.index, last)})


def fails(call, stage, error):
    """Whether the call came as far as that stage, and so raised."""
    numbers = iter(range(sys.maxsize))

    def on_point(_):
        if next(numbers) == stage:
            raise error("injected")

    try:
        with watching(on_point):
            call()
    except error as raised:
        if raised.args != ("injected",):
            raise
        return True
    return False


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
    assert all(len(row.pages) == rows.entries_for(row.n_cached) for row in live)
    assert all(row.pages[entry] == FREED for row in live for entry in row.swapped)
    assert pool.n_used == len(owners)
    assert pool.n_pages <= pool.capacity
