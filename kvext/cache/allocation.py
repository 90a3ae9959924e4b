"""Gives rows the pages that the planner's steps need, and frees those before their windows."""

import itertools
from collections.abc import Sequence
from functools import partial

from kvext.cache import snapshots
from kvext.cache.prefix_index import Match
from kvext.cache.row import FREED, Row
from kvext.cache.rows import Rows


def make_room(rows: Rows, running: Sequence[Row], replaced: Sequence[Row], n_more: int = 0) -> None:
    """Drop the K/V of `replaced`, if all tokens of `running` and `n_more` other pages then fit.

    If they do not, raise `CacheFullError` and drop no K/V.
    """
    pool = rows.pool
    rows.collect()
    n_missing = sum(map(rows.geometry.n_missing, running)) + n_more
    if rows.snapshot_pages:
        n_missing += len(running) * rows.snapshot_pages
        n_copies = len(running) * rows.n_groups  # each row's last pages may be shared
        if not pool.has_room(n_missing + n_copies):
            snapshots.free_spares(rows)
    if not pool.has_room(n_missing):
        # Backups give way too, because their pages are swapped out when they are needed.
        giving_way = [*replaced, *rows.swap.backups()]
        pages = itertools.chain.from_iterable(row.holdings.all_pages() for row in giving_way)
        pool.require(n_missing - len(pool.freed_by(pages)))
    for row in replaced:
        rows.drop_kv(row, 0, stay_indexed=False)


def attach(rows: Rows, row: Row, match: Match) -> None:
    """Extend the row's K/V with a prefix from the index, in place of its last partial page."""
    rows.drop_kv(row, row.n_cached - row.n_cached % rows.page_size)
    for group in rows.geometry.windowed_groups:
        _free_before(rows, row, group, match.first_kept[group])
    rows.pool.share(match.pages)
    row.pages.extend(match.pages)
    row.n_cached = match.n_tokens
    row.n_published = match.n_tokens // rows.page_size
    if match.snapshot:
        rows.pool.share(match.snapshot)
        row.snapshots[match.n_tokens] = match.snapshot


def reserve(rows: Rows, row: Row, length: int) -> None:
    """Give the row its own slots to write, from its last cached token up to `length`."""
    if row.n_cached % rows.page_size:
        make_writable(rows, row, range(row.n_cached, row.n_cached + 1))
    n_missing = rows.geometry.entries_for(length) - len(row.pages)
    if n_missing > 0:
        row.pages.extend(rows.swap.take(n_missing))


def make_writable(rows: Rows, row: Row, indices: range) -> None:
    """Copy the pages that hold the slots of those tokens, unless they are the row's alone."""
    first = indices.start // rows.page_size * rows.n_groups
    for entry in range(first, rows.geometry.entries_for(indices.stop)):
        page = row.pages[entry]
        if not rows.pool.is_private(page):
            row.pages[entry] = rows.swap.with_room(partial(rows.pool.writable, page), 0, [page])


def free_before_windows(rows: Rows, row: Row, start: int) -> None:
    """Free the pages before each window and its margin, if the token at `start` runs next."""
    for group in rows.geometry.windowed_groups:
        _free_before(rows, row, group, rows.geometry.first_kept(row, group, start))


def _free_before(rows: Rows, row: Row, group: int, first_kept: int) -> None:
    entries = range(group, len(row.pages), rows.n_groups)[:first_kept]
    if not entries or row.pages[entries[-1]] == FREED:  # as after most decode steps
        return
    # It frees from the front, so that freed entries come first even if it is cut short.
    for entry in entries[rows.geometry.n_freed(row, group) :]:
        page = row.pages[entry]
        row.pages[entry] = FREED
        rows.pool.release([page])
