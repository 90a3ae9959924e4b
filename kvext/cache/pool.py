"""The reference counts of one model's pages."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

from kvext.cache.row import FREED
from kvext.errors import CacheFullError


class PageStore(Protocol):
    """Holds the contents of the pages that a pool counts."""

    @property
    def page_bytes(self) -> int: ...
    def grow(self, n_pages: int) -> None: ...
    def shrink(self, n_pages: int) -> None: ...
    def copy(self, source: int, target: int) -> None: ...
    def move_slots(self, group: int, sources: list[int], targets: list[int]) -> None: ...
    def page_out(self, page: int) -> Any: ...
    def page_in(self, page: int, group: int, copy: Any) -> None: ...


def held(pages: Iterable[int]) -> list[int]:
    """Return the entries of a page table that have a page."""
    return [page for page in pages if page != FREED]


class PagePool:
    """Hands out pages and counts their owners.

    Each page is used, idle or free. An idle page has no owner, but the prefix index can still find
    it. When no page is free, the pool evicts an idle one if more than `most_idle` are idle, and
    otherwise grows. It never grows past `capacity`.

    `limit` names what set the capacity, for error messages. Methods that take several pages skip
    FREED entries.
    """

    def __init__(
        self, store: PageStore, capacity: int, most_idle: int, limit: str = "max_cache_bytes"
    ) -> None:
        self.store = store
        self.capacity = capacity
        self.most_idle = most_idle
        self.n_taken = 0  # how many pages have ever been handed out
        self._limit = limit
        self._owners: list[int] = []  # the count for each page
        self._free: list[int] = []  # a heap: using low pages first keeps the touched memory small
        self._idle: dict[int, None] = {}  # least recently used first
        self._is_out_of_memory = False  # whether the store refused its last growth
        self._indexed: Collection[int] = ()
        self._on_evict: Callable[[int], None] = lambda page: None

    def keep_indexed(self, pages: Collection[int], on_evict: Callable[[int], None]) -> None:
        """Tell the pool which pages the prefix index can find, so that it keeps their contents.

        Before the pool reuses such a page it calls `on_evict`, which must remove it from `pages`.
        """
        self._indexed = pages
        self._on_evict = on_evict

    @property
    def n_pages(self) -> int:
        return len(self._owners)

    @property
    def n_used(self) -> int:
        return len(self._owners) - len(self._free) - len(self._idle)

    @property
    def n_available(self) -> int:
        """How many more pages can be taken, as far as is known without trying to grow."""
        return (self.n_pages if self._is_out_of_memory else self.capacity) - self.n_used

    def owners(self, page: int) -> int:
        return self._owners[page]

    def freed_by(self, pages: Iterable[int]) -> list[int]:
        """Return the pages that `release(pages)` would leave without an owner."""
        counts = Counter(held(pages))
        return [page for page, count in counts.items() if self._owners[page] == count]

    def has_room(self, count: int) -> bool:
        return self.n_used + count <= self.capacity

    def require(self, count: int) -> None:
        """Raise `CacheFullError` unless `count` more pages fit."""
        if not self.has_room(count):
            size = self.store.page_bytes
            raise CacheFullError(
                f"the cache needs {count * size} more bytes, but {self.n_used * size} are in use "
                f"of the {self.capacity * size} that {self._limit} allows"
            )

    def take(self, count: int) -> list[int]:
        """Return `count` pages with one owner each, or raise `CacheFullError` and take none."""
        self.require(count)
        if count > len(self._free):
            n_missing = count - len(self._free)
            n_too_many_idle = len(self._idle) - self.most_idle
            n_over_capacity = self.n_pages + n_missing - self.capacity
            self._evict(min(n_missing, max(n_too_many_idle, n_over_capacity, 0)))
        if count > len(self._free):
            self._grow(count - len(self._free))
        self.n_taken += count
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Add an owner to each page."""
        for page in held(pages):
            self._owners[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Iterable[int], stay_indexed: bool = True) -> None:
        """Remove an owner from each page.

        It goes backwards, so that a row's end is evicted before its start.
        """
        for page in reversed(held(pages)):
            self._owners[page] -= 1
            if self._owners[page] == 0:
                if not stay_indexed:
                    self._on_evict(page)
                if page in self._indexed:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)

    def is_private(self, page: int) -> bool:
        """Return whether nobody but its one owner holds the page, or can find it."""
        return self._owners[page] == 1 and page not in self._indexed

    def writable(self, page: int) -> int:
        """Return `page` if nobody else holds it or can find it, and otherwise a copy to replace it.

        When there is no room for a copy, a page that is only indexed leaves the index instead.
        """
        if self.is_private(page):
            return page
        try:
            [copy] = self.take(1)
        except CacheFullError:
            if self._owners[page] > 1:
                raise
            self._on_evict(page)
            return page
        self.store.copy(page, copy)
        self.release([page])
        return copy

    def recount(self, tables: Iterable[Iterable[int]]) -> None:
        """Rebuild the counts from all the page tables, after an operation was cut short."""
        owners = [0] * self.n_pages
        for page in held(itertools.chain.from_iterable(tables)):
            owners[page] += 1
        self._owners = owners
        # Pages that were already idle come first, and so keep their order.
        indexed = (page for page in (*self._idle, *self._indexed) if page in self._indexed)
        self._idle = {page: None for page in indexed if not owners[page]}
        unowned = (page for page, count in enumerate(owners) if not count)
        self._free = [page for page in unowned if page not in self._idle]

    def pack(self) -> dict[int, int]:
        """Evict all idle pages, copy the used ones to the lowest numbers, and return each copy.

        The caller points the page tables and the index to the copies, and then calls `recount`.
        """
        self._evict(len(self._idle))
        high = [page for page in range(self.n_used, self.n_pages) if self._owners[page]]
        copies = dict(zip(high, sorted(self._free), strict=False))
        for page, copy in copies.items():
            self.store.copy(page, copy)
        return copies

    def shrink(self) -> None:
        """Give the free pages' memory back. The used pages must have the lowest numbers."""
        self._owners = self._owners[: self.n_used]
        self._free = []
        self._is_out_of_memory = False
        self.store.shrink(self.n_pages)

    def _evict(self, count: int) -> None:
        for page in list(itertools.islice(self._idle, count)):
            self._on_evict(page)
            del self._idle[page]
            heapq.heappush(self._free, page)

    def _grow(self, count: int) -> None:
        # A failed allocation is slow, so after one the store is asked again only as a last resort.
        if self._is_out_of_memory and len(self._idle) >= count:
            self._evict(count)
            return
        try:
            self.store.grow(self.n_pages + count)
        except CacheFullError:
            self._is_out_of_memory = True
            if len(self._idle) < count:
                raise
            self._evict(count)
            return
        self._is_out_of_memory = False
        self._free += range(self.n_pages, self.n_pages + count)
        self._owners += [0] * count
