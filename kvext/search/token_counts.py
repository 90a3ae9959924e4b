"""Counts a row's tokens as it grows, so that a penalty need not read the whole row at each step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TokenCounts(NamedTuple):
    """Holds the distinct ids among the first `n_read` entries of a row, and how often each occurs.

    A negative entry is no token, and is not counted. The counts never change, so forks share them.
    """

    ids: NDArray[np.int64]  # ascending
    counts: NDArray[np.int64]
    n_read: int

    @classmethod
    def of(cls, entries: NDArray[np.int32]) -> "TokenCounts":
        counts = np.bincount(entries[entries >= 0])
        ids = np.flatnonzero(counts)
        return cls(ids, counts[ids], len(entries))

    def with_entry(self, entry: int) -> "TokenCounts":
        ids, counts, n_read = self
        slot = int(ids.searchsorted(entry))
        if slot < len(ids) and ids[slot] == entry:
            counts = counts.copy()
            counts[slot] += 1
        elif entry >= 0:
            ids = np.concatenate([ids[:slot], [entry], ids[slot:]])
            counts = np.concatenate([counts[:slot], [1], counts[slot:]])
        return TokenCounts(ids, counts, n_read + 1)
