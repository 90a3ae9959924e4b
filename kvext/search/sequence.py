"""One row as its user sees it."""

import bisect
import copy
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from kvext.cache.row import Row
from kvext.cache.rows import Rows
from kvext.runtime.logits import RowLogits

EMBEDDING = -1  # what stands in the visible sequence for an appended embedding
APPENDED = -1


class Trail:
    """How a row came about, which a grammar must know even of tokens that have been dropped."""

    def __init__(self, entries: Iterable[int] = (), indices: Iterable[int] = ()) -> None:
        self.entries = array("i", entries)  # a generated token's id, or APPENDED
        self.indices = array("i", indices)  # the entry of each token that the row still has
        # Where a grammar starts, as counts of entries: where it was set, then each later turn.
        self.starts: tuple[int, ...] = (0,)

    @property
    def ends_generated(self) -> bool:
        return bool(self.entries) and self.entries[-1] != APPENDED

    def copy(self) -> "Trail":
        twin = Trail(self.entries, self.indices)
        twin.starts = self.starts
        return twin

    def extend(self, tokens: list[int], generated: bool) -> None:
        self.indices.extend(range(len(self.entries), len(self.entries) + len(tokens)))
        self.entries.extend(tokens if generated else [APPENDED] * len(tokens))

    def truncate(self, length: int) -> None:
        self.indices = self.indices[:length]
        self.entries = self.entries[: self.indices[-1] + 1 if self.indices else 0]
        first, *turns = self.starts
        self.starts = min(first, len(self.entries)), *(t for t in turns if t <= len(self.entries))

    def select(self, kept: Iterable[int]) -> None:
        self.indices = array("i", [self.indices[index] for index in kept])


class Lookahead(NamedTuple):
    """A row that went on with drafted tokens, and the logits after each of its last few."""

    row: Row
    logits: list[RowLogits]


class Sequence:
    """The visible tokens, padding included. `row` holds those of them that reach the model."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.row = rows.new()
        self.tokens = array("i")
        self.padding: list[int] = []  # ascending indices into `tokens`
        self.trail = Trail()
        self.ahead: Lookahead | None = None  # any edit but a generated token drops it
        self.logits: RowLogits | None = None  # that follow the row, if known
        self.last_pass = range(0)  # the visible tokens that the model was last given
        self.ended_by: int | None = None  # the stop id that was chosen
        self.is_full = False  # generation reached max_length

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def stop_reason(self) -> str | None:
        return "eos" if self.ended_by is not None else "length" if self.is_full else None

    def held_rows(self) -> list[Row]:
        return [self.row, self.ahead.row] if self.ahead else [self.row]

    def room(self, max_length: int) -> int:
        """For more tokens. After a compaction, the model's positions can run out first."""
        return min(max_length - len(self), self._rows.n_positions - self.row.extent)

    def is_padding(self, index: int) -> bool:
        return self.real_length(index) == self.real_length(index + 1)

    def real_length(self, length: int) -> int:
        """How many of the first `length` visible tokens reach the model."""
        return length - bisect.bisect_left(self.padding, length)

    def last_real_index(self) -> int:
        n_real = len(self.row.tokens)
        if not self.padding:
            return n_real - 1
        return bisect.bisect_left(range(len(self) + 1), n_real, key=self.real_length) - 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.row = self._rows.fork(self.row)
        twin.tokens, twin.padding = self.tokens[:], self.padding[:]
        twin.trail, twin.ahead = self.trail.copy(), None
        return twin

    def extend(self, tokens: list[int], generated: bool = False) -> None:
        if tokens:
            self._add(tokens, tokens, generated)

    def extend_embeddings(self, vectors: dict[int, Any]) -> None:
        """By the ids that the rows gave out for them."""
        added = dict(enumerate(vectors.values(), len(self.row.tokens)))
        self.row.embeddings = self.row.embeddings | added
        self._add(vectors, [EMBEDDING] * len(vectors), generated=False)

    def pad(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.padding.append(len(self.tokens))
            self.tokens.append(token)

    def truncate(self, length: int) -> None:
        if length < len(self):
            n_real = self.real_length(length)
            self.padding, self.tokens = self.padding[: length - n_real], self.tokens[:length]
            self.trail.truncate(n_real)
            self.last_pass = range(0)
        if (n_real := self.real_length(len(self))) < len(self.row.tokens):
            self.logits = None
            self._rows.truncate(self.row, n_real)
        self.ended_by, self.is_full, self.ahead = None, False, None

    def compact(self, kept: list[int]) -> None:
        """Keep the tokens at those ascending indices, with their positions and K/V."""
        real, n_real = self._real_indices(kept), len(self.row.tokens)
        self.ahead = None
        self._rows.collect()  # so that its pages do not count as shared
        self._rows.compact(self.row, real)
        if (n_led := real[-1] + 1 if real else 0) < n_real:
            self.logits = None
            self.trail.truncate(n_led)
        self._select(kept, real)

    def slide(self, n_first: int, n_last: int) -> None:
        """Keep that many tokens at each end, as if there had been none between."""
        n_first = min(n_first, len(self))
        kept = [*range(n_first), *range(max(n_first, len(self) - n_last), len(self))]
        real = self._real_indices(kept)
        self.logits = self.ahead = None
        self._rows.renumber(self.row, real)
        self._select(kept, real)

    def _add(self, real: Iterable[int], tokens: list[int], generated: bool) -> None:
        # A caller who appends each token of a reply would otherwise push out the marks of its turn.
        is_turn = not generated and len(tokens) > 1
        if is_turn:
            self.row.add_resume_point(len(self.row.tokens) - 1)
        self.row.tokens.extend(real)
        self.logits, self.ended_by, self.is_full = None, None, False
        self.tokens.extend(tokens)
        self.trail.extend(tokens, generated)
        if is_turn:
            self.row.add_resume_point(len(self.row.tokens) - 1)
        if not generated:
            self.ahead = None

    def _real_indices(self, indices: list[int]) -> list[int]:
        padding = set(self.padding)
        return [self.real_length(index) for index in indices if index not in padding]

    def _select(self, kept: list[int], real: list[int]) -> None:
        padding = set(self.padding)
        self.padding = [new for new, index in enumerate(kept) if index in padding]
        self.tokens = array("i", [self.tokens[index] for index in kept])
        self.trail.select(real)
        self.ended_by, self.is_full, self.last_pass = None, False, range(0)
