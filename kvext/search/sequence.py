"""One row as its user sees it."""

import bisect
import copy
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from kvext.cache.rows import Rows
from kvext.runtime.logits import RowLogits

EMBEDDING = -1  # what stands in the visible sequence for an appended embedding


class Mark(NamedTuple):
    """Enough to take an append back."""

    length: int
    logits: RowLogits | None
    ended_by: int | None
    is_full: bool
    last_pass: range


class Sequence:
    """The visible tokens, padding included. `row` holds those of them that reach the model."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.row = rows.new()
        self.tokens = array("i")
        self._padding: list[int] = []  # ascending indices into `tokens`
        self.is_generated = bytearray()  # for each of the row's tokens
        self.logits: RowLogits | None = None  # that follow the row, if known
        self.last_pass = range(0)  # the visible tokens that the model was last given
        self.ended_by: int | None = None  # the stop id that was chosen
        self.is_full = False  # generation reached max_length

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def stop_reason(self) -> str | None:
        return "eos" if self.ended_by is not None else "length" if self.is_full else None

    def is_padding(self, index: int) -> bool:
        return self.real_length(index) == self.real_length(index + 1)

    def real_length(self, length: int) -> int:
        """How many of the first `length` visible tokens reach the model."""
        return length - bisect.bisect_left(self._padding, length)

    def last_real_index(self) -> int:
        n_real = len(self.row.tokens)
        return bisect.bisect_left(range(len(self) + 1), n_real, key=self.real_length) - 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.row = self._rows.fork(self.row)
        twin.tokens, twin._padding = self.tokens[:], self._padding[:]
        twin.is_generated = self.is_generated[:]
        return twin

    def extend(self, tokens: list[int], generated: bool = False) -> None:
        if tokens:
            self.row.tokens.extend(tokens)
            self._show(tokens, generated)

    def extend_embeddings(self, vectors: list[Any]) -> None:
        self._rows.extend_embeddings(self.row, vectors)
        self._show([EMBEDDING] * len(vectors), generated=False)

    def pad(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._padding.append(len(self.tokens))
            self.tokens.append(token)

    def truncate(self, length: int) -> None:
        if length < len(self):
            n_real = self.real_length(length)
            del self._padding[length - n_real :], self.tokens[length:], self.is_generated[n_real:]
            self.last_pass = range(0)
        if (n_real := self.real_length(len(self))) < len(self.row.tokens):
            self.logits = None
            self._rows.truncate(self.row, n_real)
        self.ended_by, self.is_full = None, False

    def mark(self) -> Mark:
        return Mark(len(self), self.logits, self.ended_by, self.is_full, self.last_pass)

    def restore(self, mark: Mark) -> None:
        self.truncate(mark.length)
        _, self.logits, self.ended_by, self.is_full, self.last_pass = mark

    def _show(self, tokens: list[int], generated: bool) -> None:
        self.logits, self.ended_by, self.is_full = None, None, False
        self.tokens.extend(tokens)
        self.is_generated += bytes([generated]) * len(tokens)
