"""The live rows of one model, and every operation that changes which pages they hold."""

import bisect
import itertools
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvext.cache import swap
from kvext.cache.geometry import MARGIN, Geometry
from kvext.cache.pool import PagePool, held
from kvext.cache.prefix_index import Match, PrefixIndex
from kvext.cache.row import FREED, Row, common_prefix
from kvext.cache.savepoint import RowSavepoint
from kvext.checks import ceil_div
from kvext.errors import CacheFullError


class _Holdings(NamedTuple):
    """A row's page table and snapshots. They outlive the row, so that its pages can be released."""

    pages: "array[int]"
    snapshots: dict[int, Sequence[int]]

    def all_pages(self) -> Iterable[int]:
        return itertools.chain(self.pages, *self.snapshots.values())


class Rows:
    """Creates and edits the rows over one pool, and keeps their pages in step with their tokens.

    Ctrl-C may cut any method short and leave the pool's counts wrong. But a page table never claims
    K/V that it lacks, so `repair` can rebuild the counts from the tables.

    `n_positions` is the model's context length. `Geometry` describes the other arguments.
    """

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
        self.page_size = page_size
        self.n_positions = n_positions
        self.windows = windows
        self.n_groups = len(windows)
        self.snapshot_pages = snapshot_pages
        self.geometry = Geometry(page_size, windows, margin, snapshot_pages)
        self.index = PrefixIndex(self.geometry)
        pool.keep_indexed(self.index, on_evict=self.index.forget)
        self._live: dict[weakref.ref[Row], _Holdings] = {}
        # Python may collect a row in the middle of any operation, so that only queues it here.
        self._dead: deque[weakref.ref[Row]] = deque()
        self._backups: set[weakref.ref[Row]] = set()  # the live rows that belong to savepoints
        self._embedding_numbers = itertools.count()

    def pages_for(self, n_tokens: int) -> int:
        return ceil_div(n_tokens, self.page_size)

    def entries_for(self, n_tokens: int) -> int:
        return self.geometry.entries_for(n_tokens)

    def first_kept(self, row: Row, group: int, start: int) -> int:
        return self.geometry.first_kept(row, group, start)

    # Creating and editing rows

    def new(self) -> Row:
        row = Row()
        # The callback is a C function, because Ctrl-C could cut a Python function short.
        self._live[weakref.ref(row, self._dead.append)] = _Holdings(row.pages, row.snapshots)
        return row

    def fork(self, row: Row) -> Row:
        """Return a copy of the row that shares all its pages."""
        twin = self.new()
        twin.tokens = row.tokens[:]
        twin.digests = row.digests[:]
        twin.embeddings = row.embeddings
        twin.gaps = row.gaps
        twin.adapter = row.adapter
        twin.resume_points = row.resume_points
        twin.n_reused = row.n_reused
        self.share_prefix(twin, row, row.n_cached)
        return twin

    def share_prefix(self, row: Row, source: Row, n_tokens: int) -> None:
        """Replace the row's K/V with that of the first `n_tokens`, which `source` has too."""
        self.pause(row)
        pages = source.pages[: self.geometry.entries_for(n_tokens)]
        n_full_pages = n_tokens // self.page_size
        self.pool.share(pages)
        row.pages += pages
        row.swapped = _swapped_before(source, len(pages))
        row.digests += source.digests[len(row.digests) : n_full_pages]
        row.regime = source.regime
        row.is_loaded = source.is_loaded
        row.n_cached = n_tokens
        row.n_published = min(source.n_published, n_full_pages)
        for length, snapshot in source.snapshots.items():
            if length <= n_tokens:
                self.pool.share(snapshot)
                row.snapshots[length] = snapshot

    def pause(self, row: Row) -> None:
        """Drop all of the row's K/V, and keep its tokens."""
        row.n_searched = 0
        self._drop_kv(row, 0)

    def set_adapter(self, row: Row, adapter: object) -> None:
        """Change the row's adapter, and drop the K/V that was computed with the old one."""
        if adapter is not row.adapter:
            self.pause(row)
            row.adapter = adapter

    def embedding_ids(self, count: int) -> list[int]:
        """Return new negative tokens, so that rows agree only where they share an embedding."""
        return [-1 - next(self._embedding_numbers) % 2**31 for _ in range(count)]

    def truncate(self, row: Row, length: int) -> None:
        """Keep the first `length` tokens and their K/V."""
        self.uncache(row, length)
        row.tokens = row.tokens[:length]
        row.gaps = tuple(gap for gap in row.gaps if gap[0] < length)
        row.resume_points = tuple(index for index in row.resume_points if index < length)
        if row.embeddings:
            row.embeddings = {i: vector for i, vector in row.embeddings.items() if i < length}

    def renumber(self, row: Row, kept: Sequence[int]) -> None:
        """Keep the tokens at the indices `kept`, at positions from 0. Moved ones lose their K/V."""
        self.uncache(row, min(_n_in_place(kept), row.n_before_gaps))
        row.select(kept, range(len(kept)))
        row.resume_points = ()

    def compact(self, row: Row, kept: Sequence[int]) -> None:
        """Keep the tokens at the indices `kept`, with their positions and their K/V.

        The K/V moves within the row's own pages, so only shared pages need new ones.
        """
        positions = [row.position(index) for index in kept]
        n_cached = bisect.bisect_left(kept, row.n_cached)
        n_in_place = _n_in_place(kept)
        if n_in_place >= n_cached:
            self.uncache(row, n_cached)
            row.select(kept, positions)
            return
        self.collect()  # so that the pages of rows that are gone do not count as shared
        self.swap_in(row)
        first_page = n_in_place // self.page_size
        first_token = first_page * self.page_size
        entries = slice(first_page * self.n_groups, self.geometry.entries_for(n_cached))
        self._back_up(row, first_token)
        copies = self._take_copies(row.pages[entries])
        targets = array("i", [copies.get(page, page) for page in row.pages[entries]])

        # If the move is cut short, these pages hold nothing of use, so first stop claiming them.
        row.n_published = min(row.n_published, first_page)
        row.n_cached = first_token
        del row.digests[first_page:]
        for page in targets:
            self.index.forget(page)
        moved = kept[first_token:n_cached]
        for group in range(self.n_groups):
            source_slots = self.geometry.slots(row.pages, group, moved)
            target_slots = self.geometry.slots(targets, group, range(len(moved)))
            self.pool.store.move_slots(group, source_slots, target_slots)
        self.pool.release(copies.keys())
        row.select(kept, positions)
        row.pages[entries] = targets
        row.n_cached = n_cached
        self.uncache(row, n_cached)

    def _take_copies(self, pages: Sequence[int]) -> dict[int, int]:
        """Return a new page for each of `pages` that is shared, and so may not be overwritten."""
        shared = [page for page in pages if self.pool.owners(page) > 1]
        try:
            return dict(zip(shared, self.pool.take(len(shared)), strict=True))
        except CacheFullError:
            if not self._swap_out(len(shared), rewritten=shared):
                raise
        return self._take_copies(pages)

    def uncache(self, row: Row, n_kept: int) -> None:
        """Drop the K/V and hashes of all but the first `n_kept` tokens, before the rest change."""
        row.n_searched = 0
        self._drop_kv(row, n_kept)
        del row.digests[n_kept // self.page_size :]

    def _drop_kv(self, row: Row, n_kept: int, stay_indexed: bool = True) -> None:
        self._back_up(row, n_kept)
        for length in [length for length in row.snapshots if length > n_kept]:
            self.pool.release(row.snapshots.pop(length), stay_indexed)
        row.n_published = min(row.n_published, n_kept // self.page_size)
        row.n_cached = min(row.n_cached, n_kept)
        if row.n_cached == 0:
            row.is_loaded = False
        self.pool.release(self._cut_table(row), stay_indexed)

    def _cut_table(self, row: Row) -> Sequence[int]:
        """Remove and return the entries that follow the row's cached tokens."""
        n_entries = self.geometry.entries_for(row.n_cached)
        if row.swapped:
            row.swapped = _swapped_before(row, n_entries)
        removed = row.pages[n_entries:]
        del row.pages[n_entries:]
        return removed

    # Undoing edits

    def savepoint(self, row: Row) -> RowSavepoint:
        """Record the row as it is now, in constant time. To commit, drop the result."""
        savepoint = RowSavepoint(row)
        row.savepoint = weakref.ref(savepoint) if row.gaps else None
        return savepoint

    def restore(self, savepoint: RowSavepoint) -> None:
        """Undo all that happened to a row since the savepoint.

        It takes no pages, so it works in a full pool and with wrong counts. If this call or the
        edit before it is cut short, call it again, and then call `repair`.
        """
        row = savepoint.row
        backup = savepoint.backup
        row.savepoint = None
        self.uncache(row, 0 if backup else _n_unchanged(savepoint))
        self.set_adapter(row, savepoint.adapter)
        del savepoint.tokens[savepoint.n_tokens :]
        row.tokens = savepoint.tokens
        row.embeddings = savepoint.embeddings
        row.gaps = savepoint.gaps
        row.resume_points = savepoint.resume_points
        row.n_reused = savepoint.n_reused
        if backup:
            self.share_prefix(row, backup, backup.n_cached)
            savepoint.backup = None
            self.pause(backup)

    def _back_up(self, row: Row, n_kept: int) -> None:
        """Give the row's savepoint a backup, if it needs K/V beyond the first `n_kept` tokens."""
        savepoint = row.savepoint and row.savepoint()
        if savepoint and not savepoint.backup and n_kept < savepoint.n_cached:
            backup = self.new()
            self._backups.add(weakref.ref(backup, self._backups.discard))
            self.share_prefix(backup, row, savepoint.n_cached)
            savepoint.backup = backup

    def swap_in(self, row: Row) -> None:
        """Bring back any pages that an undone edit left in host memory, before they are read."""
        if not row.swapped:
            return
        self.collect()
        try:
            swap.swap_in(self.pool, row, _alive(self._live))
        except CacheFullError:
            if not self._swap_out(len(row.swapped)):
                raise
            self.swap_in(row)

    def _swap_out(self, n_wanted: int, rewritten: Sequence[int] = ()) -> bool:
        return swap.swap_out(self.pool, _alive(self._backups), n_wanted, rewritten)

    # Pages for the planner's steps

    def make_room(
        self,
        rows: Sequence[Row],
        replaced: Sequence[Row],
        n_shared: Mapping[Row, int] | None = None,
    ) -> None:
        """Drop the K/V of `replaced` if all of `rows` then fit. If not, raise and drop none.

        `n_shared` has further rows that must fit, each with the length of a prefix that it will
        take from another row.
        """
        geometry = self.geometry
        n_missing = sum(map(geometry.n_missing, rows))
        for row, n_tokens in (n_shared or {}).items():
            n_missing += max(geometry.n_missing(row) - geometry.entries_for(n_tokens), 0)
            n_missing += self.snapshot_pages
        if self.snapshot_pages:
            n_missing += len(rows) * self.snapshot_pages
            n_copies = len(rows) * self.n_groups  # each row's last pages may be shared
            if not self.pool.has_room(n_missing + n_copies):
                self._drop_spare_snapshots()
        if not self.pool.has_room(n_missing):
            # Backups count too, because their pages are swapped out when they are needed.
            n_freed = self._n_held_only_by([*replaced, *_alive(self._backups)])
            self.pool.require(n_missing - n_freed)
        for row in replaced:
            self._drop_kv(row, 0, stay_indexed=False)

    def _n_held_only_by(self, rows: Iterable[Row]) -> int:
        counts: Counter[int] = Counter()
        for row in rows:
            counts.update(held(_Holdings(row.pages, row.snapshots).all_pages()))
        return sum(self.pool.owners(page) == count for page, count in counts.items())

    def _drop_spare_snapshots(self) -> None:
        """Leave each row its furthest snapshot, and the last one written, from which it resumes."""
        for _, snapshots in list(self._live.values()):
            older = set(list(snapshots)[:-1])
            furthest = max(snapshots, default=0)
            for length in sorted(older - {furthest}):
                self.pool.release(snapshots.pop(length))

    def attach(self, row: Row, match: Match) -> None:
        """Extend the row's K/V with a prefix from the index, in place of its last partial page."""
        self._drop_kv(row, row.n_cached - row.n_cached % self.page_size)
        for group in self.geometry.windowed_groups:
            self._free_before(row, group, match.first_kept[group])
        self.pool.share(match.pages)
        row.pages.extend(match.pages)
        row.n_cached = match.n_tokens
        row.n_published = match.n_tokens // self.page_size
        if match.snapshot:
            self.pool.share(match.snapshot)
            row.snapshots[match.n_tokens] = match.snapshot

    def reserve(self, row: Row, length: int) -> None:
        """Give the row its own slots to write, from its last cached token up to `length`."""
        try:
            if row.n_cached % self.page_size:
                end = self.geometry.entries_for(row.n_cached)
                for entry in range(end - self.n_groups, end):
                    row.pages[entry] = self.pool.writable(row.pages[entry])
            n_missing = self.geometry.entries_for(length) - len(row.pages)
            if n_missing > 0:
                row.pages.extend(self.pool.take(n_missing))
        except CacheFullError:
            partial_pages = row.pages[row.n_cached // self.page_size * self.n_groups :]
            if not self._swap_out(0, rewritten=partial_pages):
                raise
            self.reserve(row, length)

    def free_behind_windows(self, row: Row, start: int) -> None:
        """Free the pages behind each window and its margin, if the token at `start` runs next."""
        for group in self.geometry.windowed_groups:
            self._free_before(row, group, self.geometry.first_kept(row, group, start))

    def _free_before(self, row: Row, group: int, first_kept: int) -> None:
        entries = range(group, len(row.pages), self.n_groups)[:first_kept]
        if not entries or row.pages[entries[-1]] == FREED:  # as after most decode steps
            return
        # It frees from the front, so that freed entries come first even if it is cut short.
        for entry in entries[self.geometry.n_freed(row, group) :]:
            page = row.pages[entry]
            row.pages[entry] = FREED
            self.pool.release([page])

    # Keeping the pool's counts right

    def collect(self) -> None:
        """Release the pages of the rows that Python has collected."""
        while self._dead:
            if holdings := self._live.pop(self._dead[0], None):
                self.pool.release(holdings.all_pages())
            self._dead.popleft()

    def repair(self) -> None:
        """Rebuild the pool's counts after an error, and free what was reserved but not computed."""
        for row in _alive(self._live):
            self._cut_table(row)
        self.pool.recount(holdings.all_pages() for holdings in self._live.values())

    def release_unused(self) -> None:
        """Give back the memory of every page that no row holds."""
        self.collect()
        copies = self.pool.pack()
        self.index.move(copies)
        for pages, snapshots in self._live.values():
            pages[:] = array("i", [copies.get(page, page) for page in pages])
            for length, snapshot in snapshots.items():
                snapshots[length] = [copies.get(page, page) for page in snapshot]
        self.repair()
        self.pool.shrink()


def _alive(references: Iterable[weakref.ref[Row]]) -> list[Row]:
    rows = (reference() for reference in list(references))
    return [row for row in rows if row is not None]


def _swapped_before(row: Row, n_entries: int) -> dict[int, object]:
    return {entry: contents for entry, contents in row.swapped.items() if entry < n_entries}


def _n_in_place(kept: Sequence[int]) -> int:
    """Return how many of the first ascending indices are 0, 1, 2 and so on."""
    return bisect.bisect_right(range(len(kept)), 0, key=lambda i: kept[i] - i)


def _n_unchanged(savepoint: RowSavepoint) -> int:
    """Return how many of a row's leading tokens still have their saved ids and positions."""
    row = savepoint.row
    count = savepoint.n_tokens
    if row.tokens is not savepoint.tokens:
        count = min(count, common_prefix(row.tokens, savepoint.tokens))
    moved = [index for index, _ in set(savepoint.gaps) ^ set(row.gaps)]
    return min([count, *moved])
