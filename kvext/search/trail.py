"""How a row came about, which a grammar must know even of tokens that have been dropped."""

from array import array
from collections.abc import Iterable

APPENDED = -1


class Trail:
    def __init__(self, entries: Iterable[int] = (), indices: Iterable[int] = ()) -> None:
        self.entries = array("i", entries)  # a generated token's id, or APPENDED
        self.indices = array("i", indices)  # the entry of each token that the row still has

    @property
    def ends_generated(self) -> bool:
        return bool(self.entries) and self.entries[-1] != APPENDED

    def copy(self) -> "Trail":
        return Trail(self.entries, self.indices)

    def extend(self, tokens: list[int], generated: bool) -> None:
        self.indices.extend(range(len(self.entries), len(self.entries) + len(tokens)))
        self.entries.extend(tokens if generated else [APPENDED] * len(tokens))

    def truncate(self, length: int) -> None:
        self.indices = self.indices[:length]
        self.entries = self.entries[: self.indices[-1] + 1 if self.indices else 0]

    def select(self, kept: Iterable[int]) -> None:
        self.indices = array("i", [self.indices[index] for index in kept])
