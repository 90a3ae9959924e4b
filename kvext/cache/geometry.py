"""The arithmetic of page tables: where a token's K/V lies, and which pages a window still needs."""

import bisect
from collections.abc import Sequence

from kvext.cache.row import FREED, Row

MARGIN = 512  # tokens that are kept before a window's start, so that most rewinds find their K/V


class Geometry:
    """How one model's K/V is cut into pages. It reads rows, and never changes them.

    `windows` has each layer group's window, or 0 for a group with full attention. One snapshot of
    a recurrent model's state takes `snapshot_pages` pages; in other models that number is 0.
    """

    def __init__(
        self, page_size: int, windows: Sequence[int], margin: int, snapshot_pages: int
    ) -> None:
        self.page_size = page_size
        self.windows = windows
        self.margin = margin
        self.snapshot_pages = snapshot_pages
        self.n_groups = len(windows)
        self.full_groups = [group for group, window in enumerate(windows) if not window]
        self.windowed_groups = [group for group, window in enumerate(windows) if window]

    def entries_for(self, n_tokens: int) -> int:
        """Return the length of the page table that holds `n_tokens`."""
        return (n_tokens + self.page_size - 1) // self.page_size * self.n_groups

    def slots(self, pages: Sequence[int], group: int, indices: Sequence[int]) -> list[int]:
        """Return a group's slots for the tokens at `indices`, under the page table `pages`."""
        size = self.page_size
        stride = self.n_groups
        return [pages[index // size * stride + group] * size + index % size for index in indices]

    def first_attended(self, group: int, start: int) -> int:
        """Return the first of a windowed group's pages that the token at `start` attends to."""
        return max(start + 1 - self.windows[group], 0) // self.page_size

    def first_kept(self, row: Row, group: int, start: int) -> int:
        """Return the first of a group's pages to keep, if the token at `start` runs next.

        A compacted row keeps all its pages, because their K/V cannot be computed again.
        """
        if not self.windows[group] or row.gaps:
            return 0
        return self.first_attended(group, min(start, row.n_before_tree - self.margin - 1))

    def n_freed(self, row: Row, group: int) -> int:
        """Return how many of a windowed group's pages are freed. They are always its first ones."""
        entries = range(group, len(row.pages), self.n_groups)
        return bisect.bisect_left(entries, True, key=lambda entry: row.pages[entry] != FREED)

    def can_run_from(self, row: Row, start: int) -> bool:
        """Return whether no window has freed K/V that the token at `start` attends to."""
        for group in self.windowed_groups:
            entry = self.first_attended(group, start) * self.n_groups + group
            if entry < len(row.pages) and row.pages[entry] == FREED:
                return False
        return True

    def n_missing(self, row: Row) -> int:
        """Return how many more pages the row holds once all its tokens have run."""
        count = self.entries_for(len(row.tokens)) - len(row.pages)
        if not count:
            return 0
        for group in self.windowed_groups:
            n_to_free = self.first_kept(row, group, len(row.tokens)) - self.n_freed(row, group)
            count -= max(n_to_free, 0)
        return max(count, 0)
