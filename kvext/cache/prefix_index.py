"""The prefix index, which finds computed pages by the tokens that lead up to them."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from kvext.cache.geometry import Geometry
from kvext.cache.row import FREED, Row

_MOST_SEEN = 1 << 16  # keys that are remembered without their pages
_STORED_SNAPSHOT_SPACING = 256  # tokens


class Match(NamedTuple):
    """A prefix of a row that the index can supply."""

    n_tokens: int  # its length, which is a whole number of pages
    pages: list[int]  # the page table's entries that follow the row's own full pages
    first_kept: list[int]  # for each layer group, the first page to keep; earlier ones are freed
    snapshot: list[int]  # the pages of the recurrent state at its end, if the model has one


class Extension(NamedTuple):
    """Indexed pages that extend a prefix."""

    keys: Sequence[bytes]  # in the order of their tokens
    parent: bytes | None  # the key of a page just before them, without which they are of no use
    depth: int  # how many entries of a page table come before them


class LowerTier(Protocol):
    """Keeps pages after the pool has evicted them, as the cache on disk does."""

    def store(self, extension: Extension) -> None:
        """Take note of pages that have just been computed and indexed."""

    def restore(
        self, needed_from: Callable[[Container[bytes]], list[bytes]], prefix: Sequence[bytes]
    ) -> None:
        """Put the pages that a row needs into the pool and the index, as far as that is possible.

        `needed_from` takes all the keys that could be had, and returns those that the row would
        use. `prefix` has the keys of all the row's pages. The tier counts those as used too.
        """


class PrefixIndex:
    """Maps keys to full pages of K/V, and to the pages of recurrent snapshots.

    A key holds all that a page's contents depend on: the hash of the tokens up to its end, the
    rope regime, the adapter, and the page's part. The parts are the layer groups, followed by a
    snapshot's pages. It also holds the row's salt, so that tenants share no page.

    The index owns no page. The pool keeps an indexed page intact after its last owner has released
    it, and calls `forget` before the page is overwritten.

    A `lower_tier` is given each new page. Before a search, it may add pages to the index.
    """

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}  # the inverse of `_pages`
        # The keys of recently computed pages, indexed or not, in a model whose layers all have
        # windows. In other models, the index itself shows where two prompts diverge.
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._lower_tier: Callable[[], LowerTier | None] = lambda: None

    @property
    def lower_tier(self) -> LowerTier | None:
        return self._lower_tier()

    @lower_tier.setter
    def lower_tier(self, tier: LowerTier) -> None:
        # The tier holds the pool, and a cycle of references would keep a dropped model's memory.
        self._lower_tier = weakref.ref(tier)

    @property
    def pages(self) -> Mapping[bytes, int]:
        return self._pages

    def __contains__(self, page: object) -> bool:
        return page in self._keys

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: bytes, page: int) -> bool:
        """Index a page, and return True, unless the key or the page is already there."""
        if key in self._pages or page in self._keys:
            return False
        self._keys[page] = key
        self._pages[key] = page
        return True

    def forget(self, page: int) -> None:
        """Remove a page, if it is indexed. This is the pool's hook on eviction."""
        if page in self._keys:
            del self._pages[self._keys[page]]
            del self._keys[page]

    def move(self, copies: Mapping[int, int]) -> None:
        """Point to the copy of each page that has one."""
        keys = {copies.get(page, page): key for page, key in self._keys.items()}
        self._pages = {key: page for page, key in keys.items()}
        self._keys = keys

    def publish(self, row: Row) -> None:
        """Index the row's new full pages.

        Pages that a window frees before the prefill ends are left out, or else the pool would grow
        to keep them. The window before each of the row's resume points is the exception.
        """
        geometry = self._geometry
        if row.n_cached < (row.n_published + 1) * geometry.page_size:  # as after most decode steps
            return
        end = min(row.n_cached, row.n_indexable) // geometry.page_size
        if end <= row.n_published:
            return
        row.hash_pages(geometry.page_size)
        indices = {}
        for group in range(geometry.n_groups):
            first = max(row.n_published, geometry.first_kept(row, group, len(row.tokens)))
            indices[group] = range(first, end)
        self._add_pages(row, indices)
        if geometry.windowed_groups:
            self._publish_behind_windows(row, range(row.n_published, end))
        row.n_published = end

    def _publish_behind_windows(self, row: Row, new: range) -> None:
        """Index those new pages that a resume point needs, and note that all were computed."""
        geometry = self._geometry
        for point, group in itertools.product(row.resume_points, geometry.windowed_groups):
            n_pages = point // geometry.page_size
            # A prompt that ends at that page runs its last token again.
            first = geometry.first_attended(group, n_pages * geometry.page_size - 1)
            self._add_pages(row, {group: range(max(first, new.start), min(n_pages, new.stop))})
        if not geometry.full_groups:
            self._seen.update((row.digests[index] + row.sharing_key, None) for index in new)
            while len(self._seen) > _MOST_SEEN:
                self._seen.popitem(last=False)

    def publish_windows(self, row: Row) -> None:
        """Index the windows at the end of a published prefix that the row has just taken over.

        Two prompts diverged there, so later ones are likely to continue from there too.
        """
        indices = {
            group: range(self._geometry.n_freed(row, group), row.n_published)
            for group in self._geometry.windowed_groups
        }
        self._add_pages(row, indices)

    def publish_snapshots(self, row: Row, snapshots: Mapping[int, Sequence[int]]) -> None:
        """Index those of the snapshots that lie at the end of a published page."""
        for length, pages in snapshots.items():
            n_pages, n_left_over = divmod(length, self._geometry.page_size)
            if n_left_over == 0 and n_pages <= row.n_published:
                keys = self._snapshot_keys(row, n_pages)
                new = [key for key, page in zip(keys, pages, strict=True) if self.add(key, page)]
                if self.lower_tier and self._is_worth_storing(row, length):
                    self._store(row, new, n_pages)

    def _is_worth_storing(self, row: Row, length: int) -> bool:
        """Return whether a lower tier should get the snapshot after that many tokens.

        Decoding makes one at the end of every page, and they are too large to store them all.
        """
        size = self._geometry.page_size
        if length % _STORED_SNAPSHOT_SPACING == 0 or length in row.resume_points:
            return True
        is_in_prefill = length - row.nearest_snapshot(length - 1) >= size
        return is_in_prefill and length >= len(row.tokens) - size

    def is_unsearched(self, row: Row) -> bool:
        """Return whether the row has changed since its last search, and still lacks a full page."""
        size = self._geometry.page_size
        end_of_next_page = (row.n_cached // size + 1) * size
        if len(row.tokens) < end_of_next_page:  # as in most decode steps
            return False
        return end_of_next_page <= row.n_indexable and row.n_searched != len(row.tokens)

    def has_gained(self, row: Row) -> bool:
        """Return whether the first page that the row's last search missed is here now."""
        return row.missed_key in self._pages

    def find(self, row: Row, first_wanted: int) -> Match | None:
        """Return the longest prefix from whose end the row can resume, if it adds a page.

        The token at `first_wanted` has to run in any case, because its logits are wanted.

        Each kind of layer answers from which lengths it can resume, and the greatest common answer
        wins. Lengths are counted in pages here. The search takes time in proportion to the row's
        length. So it notes on the row what it missed, and `is_unsearched` and `has_gained` tell
        from that when another search is worthwhile.
        """
        size = self._geometry.page_size
        row.hash_pages(size)
        # A row that is decoding searches at the end of each page, where there is little to gain.
        if self.lower_tier and len(row.tokens) - row.n_cached >= size:
            suffixes = [_suffix(row, group) for group in range(self._geometry.n_groups)]
            digests = row.digests[: row.n_indexable // size]
            prefix = [digest + suffix for digest in digests for suffix in suffixes]
            self.lower_tier.restore(partial(self._needed_from, row, first_wanted), prefix)
        row.n_searched = len(row.tokens)
        best = self._longest(row, first_wanted, self._pages)
        if best is None:
            return None
        n_pages, first_kept = best
        keys = self._table_keys(row, n_pages, first_kept)
        pages = [self._pages[key] if key else FREED for key in keys]
        snapshot = [self._pages[key] for key in self._snapshot_keys(row, n_pages)]
        return Match(n_pages * size, pages, first_kept, snapshot)

    def _needed_from(self, row: Row, first_wanted: int, keys: Container[bytes]) -> list[bytes]:
        """Return the keys of the pages that the row would reuse, if it could have all of `keys`."""
        best = self._longest(row, first_wanted, keys)
        if best is None:
            return []
        return [*filter(None, self._table_keys(row, *best)), *self._snapshot_keys(row, best[0])]

    def _longest(
        self, row: Row, first_wanted: int, keys: Container[bytes]
    ) -> tuple[int, list[int]] | None:
        """Return how many pages the longest prefix within `keys` has, and its `first_kept`."""
        geometry = self._geometry
        size = geometry.page_size
        row.missed_key = None
        lengths = range(row.n_cached // size + 1, row.n_indexable // size + 1)
        for group in geometry.full_groups:
            lengths = self._resumable_with_full_attention(row, group, lengths, keys)
        common = set(lengths)
        run_starts = {}
        for group in geometry.windowed_groups:
            run_starts[group] = self._resumable_with_window(row, group, lengths, first_wanted, keys)
            common &= run_starts[group].keys()
        if geometry.snapshot_pages:
            common &= self._resumable_with_snapshot(row, lengths, first_wanted, keys)
        n_shared = self._n_pages_seen(row, lengths)
        if n_shared * size <= first_wanted:
            # Prompts diverge here, so a window or a snapshot here is likely to serve the next one.
            # One that is already indexed needs this too, or the row would discard it after use.
            row.add_resume_point(n_shared * size)
        if not common:
            return None
        best = max(common)
        first_kept = [0] * geometry.n_groups
        start = min(best * size, first_wanted)
        for group, starts in run_starts.items():
            first_kept[group] = max(starts[best], geometry.first_kept(row, group, start))
        return best, first_kept

    def _n_pages_seen(self, row: Row, lengths: range) -> int:
        """Return the greatest of the lengths that an earlier row has computed, or else 0.

        Each group with full attention has all the pages of `lengths`.
        """
        sharing_key = row.sharing_key
        for length in reversed(lengths):
            if self._geometry.full_groups or row.digests[length - 1] + sharing_key in self._seen:
                return length
        return 0

    def _resumable_with_full_attention(
        self, row: Row, group: int, lengths: range, keys: Container[bytes]
    ) -> range:
        """Return the lengths up to which the group has every page."""
        suffix = _suffix(row, group)
        for length in lengths:
            key = row.digests[length - 1] + suffix
            if key not in keys:
                row.missed_key = key
                return range(lengths.start, length)
        return lengths

    def _resumable_with_window(
        self, row: Row, group: int, lengths: range, first_wanted: int, keys: Container[bytes]
    ) -> dict[int, int]:
        """Return the lengths at which the group has a whole window.

        Each maps to the first page of the unbroken run of pages that ends there.
        """
        geometry = self._geometry
        run_start = min(geometry.n_freed(row, group), lengths.start - 1)
        run_starts = {}
        suffix = _suffix(row, group)
        for length in lengths:
            key = row.digests[length - 1] + suffix
            if key not in keys:
                row.missed_key = row.missed_key or key
                run_start = length
                continue
            start = min(length * geometry.page_size, first_wanted)
            if run_start <= geometry.first_attended(group, start):
                run_starts[length] = run_start
        return run_starts

    def _resumable_with_snapshot(
        self, row: Row, lengths: range, first_wanted: int, keys: Container[bytes]
    ) -> set[int]:
        """Return the lengths that have a snapshot. One is of no use to the tokens before it."""
        suffixes = self._snapshot_suffixes(row)
        return {
            length
            for length in lengths
            if length * self._geometry.page_size <= first_wanted
            and all(row.digests[length - 1] + suffix in keys for suffix in suffixes)
        }

    def _table_keys(self, row: Row, n_pages: int, first_kept: list[int]) -> list[bytes | None]:
        """Return the key of each entry after the row's own full pages, or None for a freed one."""
        suffixes = [_suffix(row, group) for group in range(self._geometry.n_groups)]
        return [
            row.digests[index] + suffixes[group] if index >= first else None
            for index in range(row.n_cached // self._geometry.page_size, n_pages)
            for group, first in enumerate(first_kept)
        ]

    def _snapshot_keys(self, row: Row, n_pages: int) -> list[bytes]:
        return [row.digests[n_pages - 1] + suffix for suffix in self._snapshot_suffixes(row)]

    def _snapshot_suffixes(self, row: Row) -> list[bytes]:
        first = self._geometry.n_groups
        return [_suffix(row, first + i) for i in range(self._geometry.snapshot_pages)]

    def _add_pages(self, row: Row, indices: Mapping[int, range]) -> None:
        """Index each group's pages at those indices."""
        new = []
        for group, own in indices.items():
            suffix = _suffix(row, group)
            for index in own:
                page = row.pages[index * self._geometry.n_groups + group]
                key = row.digests[index] + suffix
                if page != FREED and self.add(key, page):
                    new.append((index, key))
        if self.lower_tier and new:
            new.sort()
            self._store(row, [key for _, key in new], n_before=new[0][0])

    def _store(self, row: Row, keys: Sequence[bytes], n_before: int) -> None:
        """Give the lower tier new pages, which follow the row's first `n_before` pages."""
        assert self.lower_tier
        parent = None
        if n_before and self._geometry.full_groups:
            parent = row.digests[n_before - 1] + _suffix(row, self._geometry.full_groups[0])
        self.lower_tier.store(Extension(keys, parent, n_before * self._geometry.n_groups))


def _suffix(row: Row, part: int) -> bytes:
    """Return what follows the tokens' hash in the keys of one part of the row's pages."""
    return part.to_bytes(4) + row.sharing_key
