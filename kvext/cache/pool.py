"""Reference counts for one model's pages."""

import heapq
from collections.abc import Iterable
from typing import Protocol


class PageStore(Protocol):
    """Whoever holds the pages' contents."""

    def grow(self, n_pages: int) -> None: ...
    def copy(self, source: int, target: int) -> None: ...


class PagePool:
    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._owners: list[int] = []  # for each page ever handed out
        self._free: list[int] = []  # a heap: low pages first keeps the touched memory small

    @property
    def n_pages(self) -> int:
        return len(self._owners)

    @property
    def n_used(self) -> int:
        return len(self._owners) - len(self._free)

    def owners(self, page: int) -> int:
        return self._owners[page]

    def take(self, count: int) -> list[int]:
        """All of `count` pages, or an error and none."""
        if (missing := count - len(self._free)) > 0:
            self._store.grow(self.n_pages + missing)
            self._free += range(self.n_pages, self.n_pages + missing)
            self._owners += [0] * missing
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._owners[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._owners[page] -= 1
            if self._owners[page] == 0:
                heapq.heappush(self._free, page)

    def writable(self, page: int) -> int:
        """`page` if it has one owner; else a copy, in exchange for the caller's share of it."""
        if self._owners[page] == 1:
            return page
        [copy] = self.take(1)
        self._store.copy(page, copy)
        self.release([page])
        return copy

    def recount(self, tables: Iterable[Iterable[int]]) -> None:
        """Rebuild the counts from every page table, after an operation was cut short."""
        self._owners = [0] * self.n_pages
        for table in tables:
            self.share(table)
        self._free = [page for page, owners in enumerate(self._owners) if owners == 0]
