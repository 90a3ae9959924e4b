"""Computing logits ahead of need, along a drafted chain.

Tokens are chosen exactly as without it. When the choice is the drafted token, its K/V and logits
are already there. So every option holds, and a seed gives the same text.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvext.cache.row import Row
from kvext.errors import CacheFullError
from kvext.runtime.logits import RowLogits
from kvext.runtime.runtime import Pace, Runtime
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
    def __init__(self, runtime: Runtime, settings: Speculation, max_length: int) -> None:
        self._runtime = runtime
        self._settings = settings
        self._max_length = max_length
        self._chains: WeakKeyDictionary[Sequence, _Chains] = WeakKeyDictionary()

    def logits(self, sequences: list[Sequence], pace: Pace) -> dict[Row, list[RowLogits]]:
        """The logits that follow each sequence's row."""
        found = {s.row: [logits] for s in sequences if (logits := self._catch_up(s))}
        if missing := [s for s in sequences if s.row not in found]:
            try:
                return found | self._run_ahead(missing, pace)
            except CacheFullError:  # the tokens alone may still fit
                for sequence in sequences:
                    sequence.ahead = None
            found |= self._runtime.logits({s.row: 1 for s in missing}, pace)
        return found

    def _catch_up(self, sequence: Sequence) -> RowLogits | None:
        ahead, sequence.ahead = sequence.ahead, None
        if ahead is None:
            return None
        row, length = sequence.row, len(sequence.row.tokens)
        first = len(ahead.row.tokens) - len(ahead.logits)
        if row.tokens[first:] != ahead.row.tokens[first:length]:
            return None
        self._chains[sequence].n_accepted = length - first
        if length < len(ahead.row.tokens):
            sequence.ahead = ahead
        self._runtime.rows.borrow(row, ahead.row, length)
        return ahead.logits[length - first - 1]

    def _run_ahead(self, sequences: list[Sequence], pace: Pace) -> dict[Row, list[RowLogits]]:
        rows, wanted = self._runtime.rows, {}
        for sequence in sequences:
            row = sequence.row
            if draft := self._draft(sequence):
                row = rows.fork(row)
                row.tokens.extend(draft)
            wanted[row] = 1 + len(draft)
        found = {}
        results = self._runtime.logits(wanted, pace).items()
        for sequence, (row, logits) in zip(sequences, results, strict=True):
            if row is not sequence.row:
                rows.borrow(sequence.row, row, len(sequence.row.tokens))
                sequence.ahead = Lookahead(row, logits[1:])
            found[sequence.row] = logits[:1]
        return found

    def _draft(self, sequence: Sequence) -> list[int]:
        row, rope, settings = sequence.row, self._runtime.architecture.rope, self._settings
        if not sequence.trail.ends_generated or rope.regime_of(row.extent) != row.regime:
            return []
        most = sequence.room(self._max_length)
        if rope.threshold is not None and row.extent <= rope.threshold:
            most = min(most, rope.threshold - row.extent)  # a chain stays in one regime
        if sequence not in self._chains:
            small = settings.draft_runtime
            drafter = ModelDrafter(small) if small else NgramDrafter(settings.ngram_size)
            self._chains[sequence] = _Chains(drafter, settings.max_draft_tokens)
        return self._chains[sequence].next(row, most)
