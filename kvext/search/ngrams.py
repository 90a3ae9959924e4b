"""Finds where a row's last few tokens occurred before, without reading the whole row."""

import functools
from array import array
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_LONGEST_TAIL = 512  # tokens that are scanned at each lookup, before they are added to the index


class NgramIndex(NamedTuple):
    """Holds the hashes of a row's n-grams in sorted order, each with the token that followed it.

    An index never changes, so forks share it and a rewind only lowers `n_indexed`.
    """

    size: int  # tokens in an n-gram
    hashes: NDArray[np.uint64]
    ends: NDArray[np.int64]  # where in the row each following token is; ascending for one hash
    followers: NDArray[np.int32]
    n_indexed: int  # Only the entries whose end is below this are valid.

    @classmethod
    def empty(cls, size: int) -> "NgramIndex":
        return cls(size, np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int32), 0)

    def truncated(self, length: int) -> "NgramIndex":
        return self._replace(n_indexed=min(self.n_indexed, length))

    def updated(self, tokens: "array[int]", length: int) -> "NgramIndex":
        """Return an index that leaves only a short tail of the first `length` tokens to scan."""
        if length - max(self.n_indexed, self.size) <= _LONGEST_TAIL:
            return self
        first, hashes, followers = self._tail(tokens, length)
        order = np.argsort(hashes[:-1], kind="stable")
        is_valid = self.ends < self.n_indexed
        places = np.searchsorted(self.hashes[is_valid], hashes[order], side="right")
        return NgramIndex(
            self.size,
            np.insert(self.hashes[is_valid], places, hashes[order]),
            np.insert(self.ends[is_valid], places, first + order),
            np.insert(self.followers[is_valid], places, followers[order]),
            length,
        )

    def all_followers(self, tokens: "array[int]", length: int) -> NDArray[np.int32]:
        """Return the token that followed each earlier occurrence of the row's last n-gram."""
        if length < self.size:
            return np.empty(0, np.int32)
        _, hashes, followers = self._tail(tokens, length)
        in_tail = followers[hashes[:-1] == hashes[-1]]
        return np.concatenate([self.followers[self._entries(hashes[-1])], in_tail])

    def last_end(self, tokens: "array[int]", length: int) -> int | None:
        """Return the index just after the latest earlier occurrence of the row's last n-gram."""
        if length < self.size:
            return None
        first, hashes, _ = self._tail(tokens, length)
        in_tail = np.flatnonzero(hashes[:-1] == hashes[-1])
        ends = first + in_tail if in_tail.size else self.ends[self._entries(hashes[-1])]
        return int(ends[-1]) if ends.size else None

    def _entries(self, wanted: np.uint64) -> slice:
        start = self.hashes.searchsorted(wanted, side="left")
        stop = self.hashes.searchsorted(wanted, side="right")
        return slice(start, start + self.ends[start:stop].searchsorted(self.n_indexed))

    def _tail(
        self, tokens: "array[int]", length: int
    ) -> tuple[int, NDArray[np.uint64], NDArray[np.int32]]:
        """Return the first end that is not indexed, and the hashes and followers from there on.

        There is one hash more than there are followers: that of the row's last n-gram.
        """
        first = max(self.n_indexed, self.size)
        tail = np.array(tokens[first - self.size : length], np.int32)
        hashes = sliding_window_view(tail.astype(np.uint64), self.size) @ _weights(self.size)
        return first, hashes, tail[self.size :]


@functools.lru_cache(maxsize=32)
def _weights(size: int) -> NDArray[np.uint64]:
    """Return random weights, with which two n-grams collide less than once in 2**32 times."""
    return np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64)
