"""One sequence as the model sees it: its tokens, and the page table of their K/V."""

import bisect
import hashlib
import itertools
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvext.cache.images import Spans, cut_by, overlapping, selected
from kvext.cache.tree import Tree

FREED = -1  # an entry of a page table that has no page
_MOST_RESUME_POINTS = 4


class Holdings(NamedTuple):
    """A row's page table and snapshots. They outlive the row, so that its pages can be released."""

    pages: "array[int]"
    snapshots: dict[int, Sequence[int]]

    def all_pages(self) -> Iterable[int]:
        return itertools.chain(self.pages, *self.snapshots.values())


class Row:
    """A sequence of tokens, and a record of how much K/V has been computed for them.

    Anyone may extend `tokens` while the row has no tree. All other changes to them go through
    `Rows` or `tree_edits`, which also drop the K/V that no longer applies.
    """

    def __init__(self) -> None:
        self.tokens = array("i")
        # The vectors that were appended in place of tokens, by index. Their tokens are negative.
        self.embeddings: dict[int, Any] = {}
        self.images: Spans = ()  # Their tokens are all IMAGE, so only these tell images apart.
        # For each place where a compaction dropped tokens: the next token's index and position.
        self.gaps: tuple[tuple[int, int], ...] = ()
        self.tree: Tree | None = None  # a draft, whose nodes are the last of `tokens`
        self.adapter: Any = None  # the row runs with it, and all its K/V was computed with it
        self.salt = b""  # It keeps one tenant's pages from being found by another.

        # The page table has one entry for each layer group, for each page's worth of tokens.
        self.pages = array("i")
        # The contents of the pages that are swapped out, by entry. Those entries are FREED.
        self.swapped: dict[int, object] = {}
        self.n_cached = 0  # how many leading tokens have K/V
        self.regime = 0  # the rope regime in which the K/V was computed
        self.is_loaded = False  # whether its K/V began in a file, and so must not be indexed
        # The planner lowers this to the first token that it runs. Set it to the row's length to
        # learn how many leading tokens are found already computed.
        self.n_reused = 0

        # In a recurrent model: each snapshot's pages, by the number of tokens that it has seen.
        self.snapshots: dict[int, Sequence[int]] = {}
        self.resume_points: tuple[int, ...] = ()  # the lengths at which a snapshot is most useful

        # For each leading full page, cached or not: a hash of all tokens and images up to its end.
        self.digests: list[bytes] = []
        self.n_published = 0  # how many leading pages the prefix index has been offered
        self.n_searched = 0  # its length when it last searched the index; 0 after an edit
        self.missed_key: bytes | None = None  # the first key that the search did not find

        # A compacted row's savepoint, which needs a backup before any K/V is dropped.
        self.savepoint: weakref.ref[Any] | None = None

    @property
    def holdings(self) -> Holdings:
        return Holdings(self.pages, self.snapshots)

    @property
    def extent(self) -> int:
        """The position of the next token, which in a tree follows the longest branch."""
        if self.tree:
            return self.position(self.n_before_tree) + self.tree.height
        return self.position(len(self.tokens))

    @property
    def n_before_tree(self) -> int:
        """How many of its tokens are not drafts."""
        return len(self.tokens) - len(self.tree) if self.tree else len(self.tokens)

    @property
    def n_before_gaps(self) -> int:
        """How many leading tokens no compaction has moved."""
        return self.gaps[0][0] if self.gaps else len(self.tokens)

    @property
    def n_shareable(self) -> int:
        """How many leading tokens have the position of their index, and saw all before them."""
        if self.tree and not self.tree.is_chain:
            return min(self.n_before_gaps, self.n_before_tree)
        return self.n_before_gaps

    @property
    def n_indexable(self) -> int:
        """How many leading tokens have K/V that depends on their ids and images alone."""
        if self.is_loaded:
            return 0
        first_embedding = next(iter(self.embeddings), len(self.tokens))
        return min(self.n_shareable, first_embedding)

    @property
    def sharing_key(self) -> bytes:
        """The salt, and what K/V depends on besides the tokens. Rows share pages if it is equal."""
        fingerprint: bytes = self.adapter.fingerprint.encode() if self.adapter else b""
        return bytes([self.regime, len(self.salt)]) + self.salt + fingerprint

    def add_resume_point(self, index: int) -> None:
        """Note that this row or another is likely to continue from the token at `index`."""
        if index > 0 and index not in self.resume_points:
            self.resume_points = (*self.resume_points, index)[-_MOST_RESUME_POINTS:]

    def hash_pages(self, page_size: int) -> None:
        """Extend `digests` to all full pages.

        The hash is cryptographic, because a match is trusted without comparing the tokens, and
        prompts may come from anyone.
        """
        for index in range(len(self.digests), len(self.tokens) // page_size):
            previous = self.digests[-1] if index else b""
            start = index * page_size
            contents = self.tokens[start : start + page_size].tobytes()
            if self.images:
                spans = overlapping(self.images, start, start + page_size)
                contents += b"".join(span.key for span in spans)
            self.digests.append(hashlib.sha256(previous + contents).digest())

    def n_independent(self, length: int) -> int:
        """Return how many of the first `length` tokens see none of the later ones.

        That is all of them, unless `length` cuts an image whose tokens see each other.
        """
        span = cut_by(self.images, length) if self.images else None
        return span.start if span and span.rule.is_bidirectional else length

    def position(self, index: int) -> int:
        if self.tree and index > (start := self.n_before_tree):
            index = start + self.tree.depths[index - start]
        if not self.gaps:
            return index
        n_passed = bisect.bisect_right(self.gaps, index, key=lambda gap: gap[0])
        gap_index, gap_position = self.gaps[n_passed - 1] if n_passed else (0, 0)
        return gap_position + index - gap_index

    def positions(self, start: int, end: int) -> Sequence[int]:
        indices = range(start, end)
        return list(map(self.position, indices)) if self.gaps or self.tree else indices

    def set_positions(self, positions: Sequence[int]) -> None:
        pairs = zip([-1, *positions], positions, strict=False)
        self.gaps = tuple(
            (index, position)
            for index, (previous, position) in enumerate(pairs)
            if position != previous + 1
        )

    def select(self, kept: Sequence[int], positions: Sequence[int]) -> None:
        """Keep the tokens at the indices `kept`, at `positions`. The caller updates the K/V."""
        self.tokens = array("i", [self.tokens[index] for index in kept])
        self.set_positions(positions)
        old = self.embeddings
        self.embeddings = {new: old[index] for new, index in enumerate(kept) if index in old}
        self.images = selected(self.images, kept)

    def nearest_snapshot(self, index: int) -> int:
        """Return the greatest length up to `index` that has a snapshot, or 0 if none has."""
        return max((length for length in self.snapshots if length <= index), default=0)


def alive(references: Iterable[weakref.ref[Row]]) -> list[Row]:
    """Return those of the rows that Python has not collected."""
    rows = (reference() for reference in list(references))
    return [row for row in rows if row is not None]


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Return how many leading tokens are equal."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differences[0]) if differences.size else length
