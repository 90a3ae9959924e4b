"""Moves backups' pages to host memory when the pool is full, and back when a row needs them.

A savepoint's backup must never be the reason that an edit is refused: compacting, above all, is
the way out of a full pool. A row that is restored from a backup takes over its swapped pages as
they are, so an undo needs no room in the pool. They come back when the row is next used.

Compacted rows also wait in host memory while the pool's pages change their layout.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TypeVar

from kvext.cache.pool import PagePool
from kvext.cache.row import FREED, Row, alive
from kvext.errors import CacheFullError

T = TypeVar("T")


class Swap:
    """Knows which rows are backups, and makes them give way when the pool is full."""

    def __init__(self, pool: PagePool, n_groups: int) -> None:
        self._pool = pool
        self._n_groups = n_groups
        self._backups: set[weakref.ref[Row]] = set()

    def add_backup(self, backup: Row) -> None:
        self._backups.add(weakref.ref(backup, self._backups.discard))

    def backups(self) -> list[Row]:
        return alive(self._backups)

    def with_room(self, attempt: Callable[[], T], n_wanted: int, rewritten: Collection[int]) -> T:
        """Call `attempt`. If it finds the pool full, swap the backups out and call it once more.

        A row is about to write the pages in `rewritten`. Those that it shares only with backups are
        swapped out too, so that it needs no copy of them. If `n_wanted` more pages, copies
        included, would not fit even so, raise `CacheFullError` and swap nothing.
        """
        try:
            return attempt()
        except CacheFullError:
            if not self._swap_out_backups(n_wanted, rewritten):
                raise
        return attempt()

    def take(self, count: int) -> list[int]:
        """Take pages from the pool, and swap the backups out if that is what makes them fit."""
        return self.with_room(partial(self._pool.take, count), count, rewritten=())

    def swap_in(self, row: Row, live: Iterable[Row]) -> None:
        """Bring back the row's swapped pages, for it and for every live row that shares them."""
        pool = self._pool
        pages = self.take(len(row.swapped))
        page_of = {}
        for page, (entry, contents) in zip(pages, row.swapped.items(), strict=True):
            pool.store.page_in(page, entry % self._n_groups, contents)
            page_of[id(contents)] = page
        for other in live:
            for entry, contents in list(other.swapped.items()):
                if id(contents) in page_of:
                    other.pages[entry] = page_of[id(contents)]
                    del other.swapped[entry]
                    pool.share([other.pages[entry]])
        pool.release(pages)

    def swap_out(self, rows: Iterable[Row], pages: Iterable[int]) -> None:
        """Have the rows hold copies in host memory in place of those pages."""
        contents = {page: self._pool.store.page_out(page) for page in pages}
        for row in rows:
            for entry, page in enumerate(row.pages):
                if page in contents:
                    row.swapped[entry] = contents[page]
                    row.pages[entry] = FREED
                    self._pool.release([page])

    def _swap_out_backups(self, n_wanted: int, rewritten: Collection[int]) -> bool:
        """Swap out the pages that only backups hold, and return whether there were any."""
        pool = self._pool
        backups = self.backups()
        backed_up = [page for backup in backups for page in backup.pages]
        pages = pool.freed_by([*backed_up, *set(backed_up).intersection(rewritten)])
        pool.require(n_wanted - len(pages))
        self.swap_out(backups, pages)
        return bool(pages)
