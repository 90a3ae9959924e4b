"""One sequence, as the model sees it."""

import bisect
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

FREED = -1
_MOST_RESUME_POINTS = 4


class Row:
    """Its tokens are the truth; the rest says how much K/V follows from them."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self.embeddings: dict[int, Any] = {}  # by index, where the token is negative
        # Where a compaction has dropped tokens: the next one's index, and its position.
        self.gaps: tuple[tuple[int, int], ...] = ()
        # For each page's worth of tokens, one page in each layer group; FREED behind a window.
        self.pages = array("i")
        self.n_cached = 0  # tokens with K/V
        self.n_computed = 0  # tokens that it has run through the model itself
        self.n_reused = 0  # the planner lowers it to the first token that it runs
        self.regime = 0  # that the K/V was computed under
        self.adapter: Any = None  # that it runs with, and that any K/V was computed with
        self.digests: list[bytes] = []  # of its first full pages
        # In a recurrent model, by a number of tokens: the pages of the state that follows them.
        self.snapshots: dict[int, Sequence[int]] = {}
        self.resume_points: tuple[int, ...] = ()  # such numbers, where a snapshot is worth keeping
        self.is_loaded = False  # its K/V starts with some from a file, which no other row may find

    @property
    def extent(self) -> int:
        """The next token's position."""
        return self.position(len(self.tokens))

    @property
    def n_before_gaps(self) -> int:
        return self.gaps[0][0] if self.gaps else len(self.tokens)

    @property
    def n_plain(self) -> int:
        """How many of the first tokens have K/V that follows from their ids alone."""
        if self.is_loaded:
            return 0
        return min(self.n_before_gaps, next(iter(self.embeddings), len(self.tokens)))

    @property
    def sharing_key(self) -> bytes:
        """Rows may share the K/V of equal tokens only if this is equal too."""
        return bytes([self.regime]) + (self.adapter.fingerprint.encode() if self.adapter else b"")

    def add_resume_point(self, at: int) -> None:
        """Note that this row or another is likely to go on from the token at that index."""
        if at > 0 and at not in self.resume_points:
            self.resume_points = (*self.resume_points, at)[-_MOST_RESUME_POINTS:]

    def position(self, index: int) -> int:
        if not self.gaps:
            return index
        n_passed = bisect.bisect_right(self.gaps, index, key=lambda gap: gap[0])
        first, position = self.gaps[n_passed - 1] if n_passed else (0, 0)
        return position + index - first

    def positions(self, start: int, end: int) -> Sequence[int]:
        indices = range(start, end)
        return list(map(self.position, indices)) if self.gaps else indices

    def set_positions(self, positions: Sequence[int]) -> None:
        steps = zip([-1, *positions], positions, strict=False)
        self.gaps = tuple((i, at) for i, (before, at) in enumerate(steps) if at != before + 1)

    def select(self, kept: Sequence[int], positions: Sequence[int]) -> None:
        """Keep those tokens, at those positions. The K/V is the caller's to see to."""
        self.tokens = array("i", [self.tokens[index] for index in kept])
        self.set_positions(positions)
        old = self.embeddings
        self.embeddings = {new: old[index] for new, index in enumerate(kept) if index in old}


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differences[0]) if differences.size else length
