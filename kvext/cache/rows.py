"""The edits that change which pages rows hold."""

import bisect
import itertools
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvext.cache.pool import PagePool, held
from kvext.cache.row import FREED, Row, common_prefix
from kvext.cache.savepoint import RowSavepoint

MARGIN = 512  # tokens that are kept behind a window, so that most rewinds find their K/V


class _Holdings(NamedTuple):
    """A row's own two containers, which outlive it."""

    pages: "array[int]"
    snapshots: dict[int, Sequence[int]]

    def all_pages(self) -> Iterable[int]:
        return itertools.chain(self.pages, *self.snapshots.values())


class Rows:
    """All the live rows over one pool. `windows` has each layer group's, or 0 for none.
    A recurrent model's state takes `snapshot_pages`."""

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        n_positions: int,
        windows: Sequence[int] = (0,),
        margin: int = MARGIN,
        snapshot_pages: int = 0,
    ) -> None:
        self.pool = pool
        self.windows, self.n_groups, self._margin = windows, len(windows), margin
        self._windowed = [(group, window) for group, window in enumerate(windows) if window]
        self.page_size, self.snapshot_pages = page_size, snapshot_pages
        self.n_positions = n_positions  # that the model has
        self._live: dict[weakref.ref[Row], _Holdings] = {}
        self._keys = itertools.count()
        # The collector may strike in the middle of any operation, so it only leaves a note.
        self._dead: deque[weakref.ref[Row]] = deque()

    def new(self) -> Row:
        row = Row()
        # A Python function as the callback could be cut short by Ctrl-C.
        self._live[weakref.ref(row, self._dead.append)] = _Holdings(row.pages, row.snapshots)
        return row

    def fork(self, row: Row) -> Row:
        twin = self.new()
        twin.tokens, twin.embeddings, twin.gaps = row.tokens[:], row.embeddings, row.gaps
        twin.adapter, twin.resume_points = row.adapter, row.resume_points
        self.share_prefix(twin, row, row.n_cached)
        return twin

    def share_prefix(self, row: Row, lender: Row, n_tokens: int) -> None:
        """Share the K/V of a prefix that the two rows have in common."""
        self.uncache(row, 0)
        pages = lender.pages[: self.entries_for(n_tokens)]
        self.pool.share(pages)
        row.pages += pages
        row.regime, row.is_loaded, row.n_cached = lender.regime, lender.is_loaded, n_tokens
        row.digests = lender.digests[: n_tokens // self.page_size]
        for at, snapshot in lender.snapshots.items():
            if at <= n_tokens:
                self.pool.share(snapshot)
                row.snapshots[at] = snapshot

    def pause(self, row: Row) -> None:
        """Drop all of the row's K/V and keep its tokens."""
        self.uncache(row, 0)

    def savepoint(self, row: Row) -> RowSavepoint:
        """Record the row as it is now, in constant time. To commit, drop the result."""
        return RowSavepoint(row)

    def restore(self, savepoint: RowSavepoint) -> None:
        """Undo all that happened to a row since the savepoint. If this call or the edit before it
        is cut short, call it again, and then call `repair`."""
        row = savepoint.row
        n_valid = min(common_prefix(savepoint.tokens, row.tokens), savepoint.n_tokens)
        moved = [index for index, _ in set(savepoint.gaps) ^ set(row.gaps)]
        self.uncache(row, min([n_valid, *moved]))
        self.set_adapter(row, savepoint.adapter)
        del savepoint.tokens[savepoint.n_tokens :]
        row.tokens = savepoint.tokens
        row.embeddings = savepoint.embeddings
        row.gaps = savepoint.gaps
        row.resume_points = savepoint.resume_points
        row.n_reused = savepoint.n_reused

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
        row.resume_points = tuple(at for at in row.resume_points if at < length)
        if row.embeddings:
            row.embeddings = {at: value for at, value in row.embeddings.items() if at < length}

    def renumber(self, row: Row, kept: Sequence[int]) -> None:
        """Keep those tokens, at positions from 0 on. Any that move are to be computed again."""
        self.uncache(row, min(_n_in_place(kept), row.n_before_gaps))
        row.select(kept, range(len(kept)))
        row.resume_points = ()

    def compact(self, row: Row, kept: Sequence[int]) -> None:
        """Keep those tokens with their positions and K/V. Only shared pages need new ones."""
        size, n_cached = self.page_size, bisect.bisect_left(kept, row.n_cached)
        positions = [row.position(index) for index in kept]
        if (n_in_place := _n_in_place(kept)) >= n_cached:
            self.uncache(row, n_cached)
            row.select(kept, positions)
            return
        first, n_groups = n_in_place // size, self.n_groups
        old = row.pages[first * n_groups : self.entries_for(n_cached)]
        shared = [page for page in old if self.pool.owners(page) > 1]
        copies = dict(zip(shared, self.pool.take(len(shared)), strict=True))
        new = array("i", [copies.get(page, page) for page in old])
        # Should the move be cut short, these pages hold nothing of use.
        del row.digests[first:]
        row.n_cached = first * size
        for page in new:
            self.pool.forget(page)
        for group in range(n_groups):
            sources = self.slots(row.pages, group, kept[first * size : n_cached])
            self.pool.store.move_slots(group, sources, self.slots(new, group, range(len(sources))))
        self.pool.release(shared)
        row.select(kept, positions)
        row.pages[first * n_groups : first * n_groups + len(new)], row.n_cached = new, n_cached
        self.uncache(row, n_cached)

    def slots(self, pages: Sequence[int], group: int, indices: Sequence[int]) -> list[int]:
        """Of the tokens at those indices."""
        size, stride = self.page_size, self.n_groups
        return [pages[at // size * stride + group] * size + at % size for at in indices]

    def can_run_from(self, row: Row, start: int) -> bool:
        """Whether the row still has the K/V that the token at `start` attends to."""
        for group, window in self._windowed:
            entry = max(start + 1 - window, 0) // self.page_size * self.n_groups + group
            if entry < len(row.pages) and row.pages[entry] == FREED:
                return False
        return True

    def first_kept(self, row: Row, group: int, start: int) -> int:
        """The first of a group's pages to keep, if the token at `start` is the next to run.
        Compacted K/V cannot be computed again, so all of it is kept."""
        if not (window := self.windows[group]) or row.gaps:
            return 0
        return max(min(start + 1, len(row.tokens) - self._margin) - window, 0) // self.page_size

    def trim(self, row: Row, start: int) -> None:
        """Free what lies behind each window and its margin."""
        for group, _ in self._windowed:
            self.free_before(row, group, self.first_kept(row, group, start))

    def free_before(self, row: Row, group: int, index: int) -> None:
        entries = range(group, len(row.pages), self.n_groups)[:index]
        n_freed = bisect.bisect_left(entries, True, key=lambda entry: row.pages[entry] != FREED)
        # From the front, so that the freed entries come first even if this is cut short.
        for entry in entries[n_freed:]:
            page, row.pages[entry] = row.pages[entry], FREED
            self.pool.release([page])

    def uncache(self, row: Row, n_kept: int, stay_indexed: bool = True) -> None:
        """Drop the K/V of all but the first `n_kept` tokens."""
        for at in [at for at in row.snapshots if at > n_kept]:
            self.pool.release(row.snapshots.pop(at), stay_indexed)
        del row.digests[n_kept // self.page_size :]
        row.n_cached = min(row.n_cached, n_kept)
        row.is_loaded &= row.n_cached > 0
        n_entries = self.entries_for(row.n_cached)
        dropped = row.pages[n_entries:]
        del row.pages[n_entries:]
        self.pool.release(dropped, stay_indexed)

    def make_room(
        self,
        rows: Sequence[Row],
        replaced: Sequence[Row],
        borrowed: Mapping[Row, int] | None = None,
    ) -> None:
        """Drop the K/V of `replaced` if all of `rows` then fit. If not, raise and drop none.
        `borrowed` has more rows, with the tokens for which each will share another's pages."""
        n_missing = sum(map(self._n_missing, rows))
        for row, n_shared in (borrowed or {}).items():
            n_missing += max(self._n_missing(row) - self.entries_for(n_shared), 0)
            n_missing += self.snapshot_pages
        if self.snapshot_pages:
            n_missing += len(rows) * self.snapshot_pages
            n_copies = len(rows) * self.n_groups  # of last pages that are shared
            if self.pool.n_used + n_missing + n_copies > self.pool.capacity:
                self._shed_snapshots()
        if replaced:
            holdings = (_Holdings(row.pages, row.snapshots).all_pages() for row in replaced)
            counts = Counter(page for pages in holdings for page in held(pages))
            n_missing -= sum(self.pool.owners(page) == count for page, count in counts.items())
        self.pool.require(n_missing)
        for row in replaced:
            self.uncache(row, 0, stay_indexed=False)

    def _shed_snapshots(self) -> None:
        """Each row keeps its furthest, and the one that it wrote last, from which it goes on."""
        for _, snapshots in list(self._live.values()):
            for at in sorted(set(list(snapshots)[:-1]) - {max(snapshots, default=0)}):
                self.pool.release(snapshots.pop(at))

    def _n_missing(self, row: Row) -> int:
        """How many more pages it holds once all its tokens have run."""
        count = self.entries_for(len(row.tokens)) - len(row.pages)
        for group, _ in self._windowed if count else ():
            first = self.first_kept(row, group, len(row.tokens))
            count -= max(first - row.pages[group :: self.n_groups].count(FREED), 0)
        return max(count, 0)

    def reserve(self, row: Row, length: int) -> None:
        """Make the slots from the row's last cached token up to `length` its own to write."""
        if row.n_cached % self.page_size:
            end = self.entries_for(row.n_cached)
            for entry in range(end - self.n_groups, end):
                row.pages[entry] = self.pool.writable(row.pages[entry])
        if (missing := self.entries_for(length) - len(row.pages)) > 0:
            row.pages.extend(self.pool.take(missing))

    def collect(self) -> None:
        """Release the pages of rows that are gone."""
        while self._dead:
            if holdings := self._live.pop(self._dead[0], None):
                self.pool.release(holdings.all_pages())
            self._dead.popleft()

    def repair(self) -> None:
        """After an error at any point: give back what was reserved but never committed."""
        for reference, (pages, _) in self._live.items():
            if (row := reference()) is not None:
                del pages[self.entries_for(row.n_cached) :]
        self.pool.recount(holdings.all_pages() for holdings in self._live.values())

    def release_unused(self) -> None:
        """Hand back every page that no row holds."""
        self.collect()
        copies = self.pool.pack()
        for pages, snapshots in self._live.values():
            pages[:] = array("i", [copies.get(page, page) for page in pages])
            for at, own in snapshots.items():
                snapshots[at] = [copies.get(page, page) for page in own]
        self.repair()
        self.pool.shrink()

    def pages_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.page_size)

    def entries_for(self, n_tokens: int) -> int:
        """In a row's `pages`."""
        return -(-n_tokens // self.page_size) * self.n_groups


def _n_in_place(kept: Sequence[int]) -> int:
    """How many of the first ascending indices are 0, 1, 2 and so on."""
    return bisect.bisect_right(range(len(kept)), 0, key=lambda i: kept[i] - i)
