"""Rows, and the edits that change which pages they hold."""

import itertools
import weakref
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

from kvext.cache.pool import PagePool


class Row:
    """One sequence. Its tokens are the truth; the rest says how much K/V follows from them."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self.embeddings: dict[int, Any] = {}  # by position, where the token is negative
        self.pages = array("i")
        self.n_cached = 0  # tokens with K/V
        self.regime = 0  # that the K/V was computed under


class Rows:
    """All the live rows over one pool."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self.pool = pool
        self.page_size = page_size
        self._live: dict[int, tuple[weakref.ref[Row], array[int]]] = {}
        self._keys = itertools.count()
        # The collector may strike in the middle of any operation, so it only leaves a note.
        self._dead: deque[int] = deque()

    def new(self) -> Row:
        row, key, dead = Row(), next(self._keys), self._dead
        self._live[key] = weakref.ref(row, lambda _: dead.append(key)), row.pages
        return row

    def fork(self, row: Row) -> Row:
        twin = self.new()
        twin.tokens, twin.embeddings = row.tokens[:], row.embeddings.copy()
        self.borrow(twin, row, row.n_cached)
        return twin

    def borrow(self, row: Row, lender: Row, n_tokens: int) -> None:
        """Share the K/V of a prefix that the two rows have in common."""
        self.uncache(row, 0)
        pages = lender.pages[: self.pages_for(n_tokens)]
        self.pool.share(pages)
        row.pages += pages
        row.regime, row.n_cached = lender.regime, n_tokens

    def extend_embeddings(self, row: Row, vectors: Sequence[Any]) -> None:
        """Each gets a negative token of its own, so that rows agree only where they share one."""
        row.embeddings.update(enumerate(vectors, len(row.tokens)))
        row.tokens.extend(-1 - next(self._keys) % 2**31 for _ in vectors)

    def truncate(self, row: Row, length: int) -> None:
        self.uncache(row, length)
        del row.tokens[length:]
        if row.embeddings:
            row.embeddings = {at: value for at, value in row.embeddings.items() if at < length}

    def uncache(self, row: Row, n_kept: int) -> None:
        """Drop the K/V of all but the first `n_kept` tokens."""
        row.n_cached = min(row.n_cached, n_kept)
        n_pages = self.pages_for(row.n_cached)
        dropped = row.pages[n_pages:]
        del row.pages[n_pages:]
        self.pool.release(dropped)

    def reserve(self, row: Row, length: int) -> None:
        """Make the slots from the row's last cached token up to `length` its own to write."""
        if row.n_cached % self.page_size:
            last = row.n_cached // self.page_size
            row.pages[last] = self.pool.writable(row.pages[last])
        if (missing := self.pages_for(length) - len(row.pages)) > 0:
            row.pages.extend(self.pool.take(missing))

    def collect(self) -> None:
        """Release the pages of rows that are gone."""
        while self._dead:
            self.pool.release(self._live.pop(self._dead[0], (None, ()))[1])
            self._dead.popleft()

    def repair(self) -> None:
        """After an error at any point: give back what was reserved but never committed."""
        for reference, pages in self._live.values():
            if (row := reference()) is not None:
                del pages[self.pages_for(row.n_cached) :]
        self.pool.recount(pages for _, pages in self._live.values())

    def pages_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.page_size)
