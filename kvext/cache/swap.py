"""Moves backups' pages to host memory when the pool is full, and back when a row needs them.

A savepoint's backup must never be the reason that an edit is refused: compacting, above all, is
the way out of a full pool. A row that is restored from a backup takes over its swapped pages as
they are, so an undo needs no room in the pool. They come back when the row is next used.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from kvext.cache.pool import PagePool, held
from kvext.cache.row import FREED, Row


def swap_out(
    pool: PagePool, backups: Collection[Row], n_wanted: int, rewritten: Collection[int] = ()
) -> bool:
    """Swap out the pages that only backups hold, and return whether there were any.

    A row is about to write the pages in `rewritten`. Those that it shares only with backups are
    swapped out too, so that it needs no copy of them. If `n_wanted` more pages, copies included,
    would not fit even so, raise `CacheFullError` and swap nothing.
    """
    counts = Counter(page for backup in backups for page in held(backup.pages))
    counts.update(counts.keys() & rewritten)
    pages = [page for page, count in counts.items() if pool.owners(page) == count]
    pool.require(n_wanted - len(pages))
    contents = {page: pool.store.read_page(page) for page in pages}
    for backup in backups:
        for entry, page in enumerate(backup.pages):
            if page in contents:
                backup.swapped[entry] = contents[page]
                backup.pages[entry] = FREED
                pool.release([page])
    return bool(pages)


def swap_in(pool: PagePool, row: Row, live: Iterable[Row]) -> None:
    """Bring back the row's swapped pages, for it and for every live row that shares them."""
    pages = pool.take(len(row.swapped))
    page_of = {}
    for page, contents in zip(pages, row.swapped.values(), strict=True):
        pool.store.write_page(page, contents)
        page_of[id(contents)] = page
    for other in live:
        for entry, contents in list(other.swapped.items()):
            if id(contents) in page_of:
                other.pages[entry] = page_of[id(contents)]
                del other.swapped[entry]
                pool.share([other.pages[entry]])
    pool.release(pages)
