"""The edits that change which pages rows hold."""

import bisect
import itertools
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Sequence

from kvext.cache.pool import PagePool
from kvext.cache.row import Row


class Rows:
    """All the live rows over one pool."""

    def __init__(self, pool: PagePool, page_size: int, n_positions: int) -> None:
        self.pool = pool
        self.page_size = page_size
        self.n_positions = n_positions  # that the model has
        self._live: dict[weakref.ref[Row], array[int]] = {}  # each one's pages
        self._keys = itertools.count()
        # The collector may strike in the middle of any operation, so it only leaves a note.
        self._dead: deque[weakref.ref[Row]] = deque()

    def new(self) -> Row:
        row = Row()
        # A Python function as the callback could be cut short by Ctrl-C.
        self._live[weakref.ref(row, self._dead.append)] = row.pages
        return row

    def fork(self, row: Row) -> Row:
        twin = self.new()
        twin.tokens, twin.embeddings, twin.gaps = row.tokens[:], row.embeddings, row.gaps
        twin.adapter = row.adapter
        self.borrow(twin, row, row.n_cached)
        return twin

    def borrow(self, row: Row, lender: Row, n_tokens: int) -> None:
        """Share the K/V of a prefix that the two rows have in common."""
        self.uncache(row, 0)
        pages = lender.pages[: self.pages_for(n_tokens)]
        self.pool.share(pages)
        row.pages += pages
        row.regime, row.n_cached = lender.regime, n_tokens
        row.digests = lender.digests[: n_tokens // self.page_size]

    def set_adapter(self, row: Row, adapter: object) -> None:
        """K/V from under one adapter is of no use under another."""
        if adapter is not row.adapter:
            self.uncache(row, 0)
            row.adapter = adapter

    def embedding_ids(self, count: int) -> list[int]:
        """A negative token for each, so that rows agree only where they share an embedding."""
        return [-1 - next(self._keys) % 2**31 for _ in range(count)]

    def truncate(self, row: Row, length: int) -> None:
        self.uncache(row, length)
        row.tokens = row.tokens[:length]
        row.gaps = tuple(gap for gap in row.gaps if gap[0] < length)
        if row.embeddings:
            row.embeddings = {at: value for at, value in row.embeddings.items() if at < length}

    def renumber(self, row: Row, kept: Sequence[int]) -> None:
        """Keep those tokens, at positions from 0 on. Any that move are to be computed again."""
        self.uncache(row, min(_n_in_place(kept), row.n_before_gaps))
        row.select(kept, range(len(kept)))

    def compact(self, row: Row, kept: Sequence[int]) -> None:
        """Keep those tokens with their positions and K/V. Only shared pages need new ones."""
        size, n_cached = self.page_size, bisect.bisect_left(kept, row.n_cached)
        positions = [row.position(index) for index in kept]
        if (n_in_place := _n_in_place(kept)) >= n_cached:
            self.uncache(row, n_cached)
            row.select(kept, positions)
            return
        first = n_in_place // size
        sources = [row.pages[at // size] * size + at % size for at in kept[first * size : n_cached]]
        old = row.pages[first : self.pages_for(n_cached)]
        shared = [page for page in old if self.pool.owners(page) > 1]
        copies = dict(zip(shared, self.pool.take(len(shared)), strict=True))
        new = array("i", [copies.get(page, page) for page in old])
        targets = [page * size + offset for page in new for offset in range(size)]
        # Should the move be cut short, these pages hold nothing of use.
        del row.digests[first:]
        row.n_cached = first * size
        for page in new:
            self.pool.forget(page)
        self.pool.store.move_slots(sources, targets[: len(sources)])
        self.pool.release(shared)
        row.select(kept, positions)
        row.pages[first : first + len(new)], row.n_cached = new, n_cached
        self.uncache(row, n_cached)

    def uncache(self, row: Row, n_kept: int, stay_indexed: bool = True) -> None:
        """Drop the K/V of all but the first `n_kept` tokens."""
        del row.digests[n_kept // self.page_size :]
        row.n_cached = min(row.n_cached, n_kept)
        n_pages = self.pages_for(row.n_cached)
        dropped = row.pages[n_pages:]
        del row.pages[n_pages:]
        self.pool.release(dropped, stay_indexed)

    def make_room(self, rows: Sequence[Row], replaced: Sequence[Row]) -> None:
        """Drop the K/V of `replaced` if all of `rows` then fit. If not, raise and drop none."""
        n_missing = sum(self.pages_for(len(row.tokens)) - len(row.pages) for row in rows)
        if replaced:
            held = Counter(page for row in replaced for page in row.pages)
            n_missing -= sum(self.pool.owners(page) == count for page, count in held.items())
        self.pool.require(n_missing)
        for row in replaced:
            self.uncache(row, 0, stay_indexed=False)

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
            self.pool.release(self._live.pop(self._dead[0], ()))
            self._dead.popleft()

    def repair(self) -> None:
        """After an error at any point: give back what was reserved but never committed."""
        for reference, pages in self._live.items():
            if (row := reference()) is not None:
                del pages[self.pages_for(row.n_cached) :]
        self.pool.recount(self._live.values())

    def release_unused(self) -> None:
        """Hand back every page that no row holds."""
        self.collect()
        copies = self.pool.pack()
        for pages in self._live.values():
            pages[:] = array("i", [copies.get(page, page) for page in pages])
        self.repair()
        self.pool.shrink()

    def pages_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.page_size)


def _n_in_place(kept: Sequence[int]) -> int:
    """How many of the first ascending indices are 0, 1, 2 and so on."""
    return bisect.bisect_right(range(len(kept)), 0, key=lambda i: kept[i] - i)
