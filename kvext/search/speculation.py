"""Computing logits ahead of need, along a drafted chain.

Tokens are chosen exactly as without it. When the choice is the drafted token, its K/V and logits
are already there. So every option holds, and a seed gives the same text.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvext.cache.row import Row
from kvext.runtime.logits import RowLogits
from kvext.runtime.runtime import Runtime
from kvext.search.drafts import Drafter, ModelDrafter, NgramDrafter
from kvext.search.sequence import Lookahead, Sequence

MOST_DRAFT_TOKENS = MOST_NGRAM_SIZE = 16
_LONGEST_PAUSE = 16


@dataclass(frozen=True)
class Speculation:
    ngram_size: int = 0
    max_draft_tokens: int = 8
    draft_runtime: Runtime | None = None

    def __bool__(self) -> bool:
        return bool(self.ngram_size or self.draft_runtime)


class _Chains:
    """One sequence's drafts. They lengthen while they hold, and pause while they fail outright."""

    def __init__(self, drafter: Drafter, longest: int) -> None:
        self._drafter = drafter
        self._longest = longest
        self._length = 2
        self._pause = self._next_pause = 0
        self.n_drafted = self.n_accepted = 0

    def next(self, row: Row, most: int) -> list[int]:
        self._learn()
        if self._pause or not most:
            self._pause = max(self._pause - 1, 0)
            return []
        draft = self._drafter.draft(row.tokens, min(self._length, self._longest, most))
        self.n_drafted = len(draft)
        return draft

    def _learn(self) -> None:
        if self.n_accepted:
            held = self.n_accepted == self.n_drafted
            self._length, self._next_pause = self.n_accepted * 2 if held else self.n_accepted + 1, 0
        elif self.n_drafted:
            self._length, self._pause = 1, self._next_pause
            self._next_pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
        self.n_drafted = self.n_accepted = 0


class Speculator:
    """One request's drafts, and the logits that were computed along them."""

    def __init__(self, runtime: Runtime, settings: Speculation, max_length: int) -> None:
        self._runtime = runtime
        self._settings = settings
        self._max_length = max_length
        self._chains: WeakKeyDictionary[Sequence, _Chains] = WeakKeyDictionary()
        self.proposed: list[int] = []  # a caller's own draft for the next step, in place of ours
        self.n_accepted = 0

    def catch_up(self, sequence: Sequence) -> RowLogits | None:
        """The logits that follow the sequence, if it has gone on as it was drafted."""
        ahead, sequence.ahead = sequence.ahead, None
        if ahead is None:
            return None
        row, length = sequence.row, len(sequence.row.tokens)
        first = len(ahead.row.tokens) - len(ahead.logits)
        if row.tokens[first:] != ahead.row.tokens[first:length]:
            return None
        self.n_accepted += 1
        if sequence in self._chains:
            self._chains[sequence].n_accepted = length - first
        if length < len(ahead.row.tokens):
            sequence.ahead = ahead
        self._runtime.rows.share_prefix(row, ahead.row, length)
        return ahead.logits[length - first - 1]

    def row_to_run(self, sequence: Sequence) -> Row:
        """The sequence's own row, or a fork of it that goes on with a draft."""
        row = sequence.row
        if (self._settings or self.proposed) and (draft := self._draft(sequence)):
            row = self._runtime.rows.fork(row)
            row.tokens.extend(draft)
        return row

    def keep(self, sequence: Sequence, row: Row, logits: list[RowLogits]) -> None:
        """`logits` follow the sequence and as much of the draft as the step has reached."""
        rows, length = self._runtime.rows, len(sequence.row.tokens)
        if length + len(logits) - 1 < len(row.tokens):
            rows.truncate(row, length + len(logits) - 1)
        rows.share_prefix(sequence.row, row, length)
        sequence.ahead = Lookahead(row, logits[1:]) if logits[1:] else None

    def _draft(self, sequence: Sequence) -> list[int]:
        row, rope, settings = sequence.row, self._runtime.architecture.rope, self._settings
        proposed, self.proposed = self.proposed, []
        if not sequence.trail.ends_generated or rope.regime_of(row.extent) != row.regime:
            return []
        most = sequence.room(self._max_length)
        if rope.threshold is not None and row.extent <= rope.threshold:
            most = min(most, rope.threshold - row.extent)  # a chain stays in one regime
        if proposed:
            return proposed[:most]
        if sequence not in self._chains:
            small = settings.draft_runtime
            drafter = ModelDrafter(small) if small else NgramDrafter(settings.ngram_size)
            self._chains[sequence] = _Chains(drafter, settings.max_draft_tokens)
        return self._chains[sequence].next(row, most)
