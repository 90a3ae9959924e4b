"""Reference counts for one model's pages, and the index of those that can be used again."""

import heapq
import itertools
from collections.abc import Iterable
from typing import Protocol

from kvext.cache.row import FREED
from kvext.errors import CacheFullError


class PageStore(Protocol):
    """Whoever holds the pages' contents."""

    page_bytes: int

    def grow(self, n_pages: int) -> None: ...
    def shrink(self, n_pages: int) -> None: ...
    def copy(self, source: int, target: int) -> None: ...
    def move_slots(self, group: int, sources: list[int], targets: list[int]) -> None: ...


def held(pages: Iterable[int]) -> list[int]:
    return [page for page in pages if page != FREED]


class PagePool:
    """A page is used, free, or idle: without an owner, but still to be found by its digest.

    The pool grows only while at most `most_idle` pages are idle, and never past `capacity`, which
    `limit` sets. Wherever pages are counted, FREED entries are passed over.
    """

    def __init__(
        self, store: PageStore, capacity: int, most_idle: int, limit: str = "max_cache_bytes"
    ) -> None:
        self.store = store
        self.capacity = capacity
        self.n_taken = 0  # pages ever handed out
        self.most_idle, self._limit = most_idle, limit
        self._owners: list[int] = []  # for each page ever handed out
        self._free: list[int] = []  # a heap: low pages first keeps the touched memory small
        self._idle: dict[int, None] = {}  # least recently used first
        self._digests: dict[int, bytes] = {}
        self._pages: dict[bytes, int] = {}
        self._is_out_of_memory = False  # whether the store refused its last growth

    @property
    def n_pages(self) -> int:
        return len(self._owners)

    @property
    def n_used(self) -> int:
        return len(self._owners) - len(self._free) - len(self._idle)

    def owners(self, page: int) -> int:
        return self._owners[page]

    def require(self, count: int) -> None:
        if self.n_used + count > self.capacity:
            size = self.store.page_bytes
            raise CacheFullError(
                f"the cache needs {count * size} more bytes, but {self.n_used * size} are in use "
                f"of the {self.capacity * size} that {self._limit} allows"
            )

    def take(self, count: int) -> list[int]:
        """All of `count` pages, or an error and none."""
        self.require(count)
        if (missing := count - len(self._free)) > 0:
            surplus = max(len(self._idle) - self.most_idle, self.n_pages + missing - self.capacity)
            self._evict(min(missing, max(surplus, 0)))
        if (missing := count - len(self._free)) > 0:
            self._grow(missing)
        self.n_taken += count
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in held(pages):
            self._owners[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Iterable[int], stay_indexed: bool = True) -> None:
        """Backwards, so that a row's end is evicted before its start."""
        for page in reversed(held(pages)):
            self._owners[page] -= 1
            if self._owners[page] == 0:
                if not stay_indexed:
                    self.forget(page)
                if page in self._digests:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)

    def writable(self, page: int) -> int:
        """`page` if nobody else has or can find it; else a copy, for the caller's share of it."""
        if self._owners[page] == 1 and page not in self._digests:
            return page
        try:
            [copy] = self.take(1)
        except CacheFullError:
            if self._owners[page] > 1:
                raise
            self.forget(page)
            return page
        self.store.copy(page, copy)
        self.release([page])
        return copy

    def index(self, page: int, digest: bytes) -> None:
        if digest not in self._pages:
            self._digests[page], self._pages[digest] = digest, page

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def forget(self, page: int) -> None:
        if page in self._digests:
            del self._pages[self._digests.pop(page)]

    def recount(self, tables: Iterable[Iterable[int]]) -> None:
        """Rebuild the counts from every page table, after an operation was cut short."""
        owners = [0] * self.n_pages
        for page in held(itertools.chain.from_iterable(tables)):
            owners[page] += 1
        self._owners = owners
        self._pages = {digest: page for page, digest in self._digests.items()}
        self._digests = {page: digest for digest, page in self._pages.items()}
        indexed = (page for page in (*self._idle, *self._digests) if page in self._digests)
        self._idle = {page: None for page in indexed if not owners[page]}
        self._free = [p for p, count in enumerate(owners) if not count and p not in self._idle]

    def pack(self) -> dict[int, int]:
        """Evict all, and copy the used pages to the lowest numbers. Returns each one's copy."""
        self._evict(len(self._idle))
        high = [page for page in range(self.n_used, self.n_pages) if self._owners[page]]
        copies = dict(zip(high, sorted(self._free), strict=False))
        for page, copy in copies.items():
            self.store.copy(page, copy)
        self._digests = {copies.get(page, page): digest for page, digest in self._digests.items()}
        return copies

    def shrink(self) -> None:
        """Hand back the free pages, once all of them lie behind the used ones."""
        self._owners, self._free = self._owners[: self.n_used], []
        self._is_out_of_memory = False
        self.store.shrink(self.n_pages)

    def _evict(self, count: int) -> None:
        for page in list(itertools.islice(self._idle, count)):
            self.forget(page)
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
