"""The live rows of one model: creating them, editing them, and undoing those edits."""

import bisect
import itertools
import weakref
from array import array
from collections import deque
from collections.abc import Sequence

from kvext.cache.geometry import MARGIN, Geometry
from kvext.cache.images import CAUSAL, IMAGE, ImageRule, Images, Span, truncated
from kvext.cache.pool import PagePool, held
from kvext.cache.prefix_index import PrefixIndex
from kvext.cache.row import Holdings, Row, alive
from kvext.cache.savepoint import RowSavepoint
from kvext.cache.swap import Swap
from kvext.checks import INT32_MAX


class Rows:
    """Creates and edits the rows over one pool, and keeps their pages in step with their tokens.

    Ctrl-C may cut any method short and leave the pool's counts wrong. But a page table never claims
    K/V that it lacks, so `repair` can rebuild the counts from the tables.

    `n_positions` is the model's context length, and `image_rule` is how it treats images.
    `Geometry` describes the other arguments.
    """

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        n_positions: int,
        windows: Sequence[int] = (0,),
        margin: int = MARGIN,
        snapshot_pages: int = 0,
        image_rule: ImageRule = CAUSAL,
    ) -> None:
        self.pool = pool
        self.page_size = page_size
        self.n_positions = n_positions
        self.windows = windows
        self.n_groups = len(windows)
        self.snapshot_pages = snapshot_pages
        self.image_rule = image_rule
        self.geometry = Geometry(page_size, windows, margin, snapshot_pages)
        self.index = PrefixIndex(self.geometry)
        pool.keep_indexed(self.index, on_evict=self.index.forget)
        self.swap = Swap(pool, self.n_groups)
        self._live: dict[weakref.ref[Row], Holdings] = {}
        # Python may collect a row in the middle of any operation, so a dead row is only queued.
        self._dead: deque[weakref.ref[Row]] = deque()
        self._embedding_numbers = itertools.count()

    def live(self) -> list[Row]:
        return alive(self._live)

    # Creating and editing rows

    def new(self) -> Row:
        row = Row()
        # The callback is a C function, because Ctrl-C could cut a Python function short.
        self._live[weakref.ref(row, self._dead.append)] = row.holdings
        return row

    def fork(self, row: Row) -> Row:
        """Return a copy of the row that shares all its pages."""
        twin = self.new()
        twin.tokens = row.tokens[:]
        twin.digests = row.digests[:]
        twin.embeddings = row.embeddings
        twin.images = row.images
        twin.gaps = row.gaps
        twin.tree = row.tree
        twin.adapter = row.adapter
        twin.salt = row.salt
        twin.resume_points = row.resume_points
        twin.n_reused = row.n_reused
        self.share_prefix(twin, row, row.n_cached)
        return twin

    def share_prefix(self, row: Row, source: Row, n_tokens: int) -> None:
        """Replace the row's K/V with `source`'s K/V of the first `n_tokens`, which both have."""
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
        self.drop_kv(row, 0)

    def set_adapter(self, row: Row, adapter: object) -> None:
        """Change the row's adapter, and drop the K/V that was computed with the old one."""
        if adapter is not row.adapter:
            self.pause(row)
            row.adapter = adapter

    def embedding_ids(self, count: int) -> list[int]:
        """Return unused negative ids for embeddings, so that equal ids mean equal embeddings."""
        return [-1 - next(self._embedding_numbers) % INT32_MAX for _ in range(count)]

    def extend(self, row: Row, tokens: Sequence[int], images: Images) -> None:
        """Append tokens. Each image replaces the placeholder tokens from its start index on."""
        ids = array("i", tokens)
        spans = []
        for start, image in images:
            size = len(image.vectors)
            ids[start : start + size] = array("i", [IMAGE]) * size
            spans.append(Span(len(row.tokens) + start, size, image, self.image_rule))
        row.images += tuple(spans)
        row.tokens.extend(ids)
        if spans:  # A later question about the same images is likely to resume from here.
            row.add_resume_point(spans[-1].end // self.page_size * self.page_size)

    def truncate(self, row: Row, length: int) -> None:
        """Keep the first `length` tokens, and the K/V of those that saw no later one."""
        self.uncache(row, row.n_independent(length))
        tree = row.tree and row.tree.select(range(length - row.n_before_tree))
        row.tokens = row.tokens[:length]
        row.tree = tree or None
        row.images = row.images and truncated(row.images, length)
        row.gaps = tuple(gap for gap in row.gaps if gap[0] < length)
        row.resume_points = tuple(index for index in row.resume_points if index < length)
        row.embeddings = {i: vector for i, vector in row.embeddings.items() if i < length}

    def renumber(self, row: Row, kept: Sequence[int]) -> None:
        """Keep the tokens at the indices `kept`, at positions from 0. Moved ones lose their K/V."""
        self.uncache(row, row.n_independent(min(_n_in_place(kept), row.n_before_gaps)))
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

        def take() -> dict[int, int]:
            # Look again at each attempt, because a page that a backup has given up is not shared.
            shared = [page for page in pages if self.pool.owners(page) > 1]
            return dict(zip(shared, self.pool.take(len(shared)), strict=True))

        n_shared = sum(self.pool.owners(page) > 1 for page in pages)
        return self.swap.with_room(take, n_shared, rewritten=pages)

    def uncache(self, row: Row, n_kept: int) -> None:
        """Drop the K/V and hashes of all but the first `n_kept` tokens, before the rest change."""
        row.n_searched = 0
        self.drop_kv(row, n_kept)
        del row.digests[n_kept // self.page_size :]

    def drop_kv(self, row: Row, n_kept: int, stay_indexed: bool = True) -> None:
        """Drop the K/V and snapshots of all but the first `n_kept` tokens."""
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
        self.uncache(row, 0 if backup else savepoint.n_unchanged())
        self.set_adapter(row, savepoint.adapter)
        del savepoint.tokens[savepoint.n_tokens :]
        row.tokens = savepoint.tokens
        row.tree = savepoint.tree
        row.embeddings = savepoint.embeddings
        row.images = savepoint.images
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
            self.swap.add_backup(backup)
            self.share_prefix(backup, row, savepoint.n_cached)
            savepoint.backup = backup

    def swap_in(self, row: Row) -> None:
        """Bring back any pages that an undone edit left in host memory, before they are read."""
        if row.swapped:
            self.collect()
            self.swap.swap_in(row, self.live())

    # Keeping the pool's counts right

    def collect(self) -> None:
        """Release the pages of the rows that Python has collected."""
        while self._dead:
            if holdings := self._live.pop(self._dead[0], None):
                self.pool.release(holdings.all_pages())
            self._dead.popleft()

    def repair(self) -> None:
        """Rebuild the pool's counts after an error, and free what was reserved but not computed."""
        for row in self.live():
            self._cut_table(row)
        self.pool.recount(holdings.all_pages() for holdings in self._live.values())

    def irreplaceable(self) -> list[Row]:
        """Return the rows whose K/V cannot be computed again: compacted ones, and their backups."""
        if self.snapshot_pages:  # A recurrent model cannot compact.
            return []
        return [*(row for row in self.live() if row.gaps), *self.swap.backups()]

    def vacate(self) -> None:
        """Empty the pool. K/V that cannot be computed again waits in host memory."""
        self.repair()
        kept = set(self.irreplaceable())
        for row in self.live():
            if row not in kept:
                self.pause(row)  # This may make a backup.
        rows = self.irreplaceable()
        self.swap.swap_out(rows, {page for row in rows for page in held(row.pages)})
        self.release_unused()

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


def _swapped_before(row: Row, n_entries: int) -> dict[int, object]:
    return {entry: contents for entry, contents in row.swapped.items() if entry < n_entries}


def _n_in_place(kept: Sequence[int]) -> int:
    """Return how many of the kept tokens keep their index. `kept` is in ascending order."""
    return bisect.bisect_right(range(len(kept)), 0, key=lambda i: kept[i] - i)
