"""Decides how long a draft to add to a sequence, so that one pass computes several logits.

Tokens are sampled exactly as without speculation. When the sample is the drafted token, its K/V
and logits are already there. So every option holds, and a seed gives the same text.
"""

from kvext.options import Options
from kvext.runtime.runtime import Runtime
from kvext.search.drafts import ModelDrafter, NgramDrafter
from kvext.search.sequence import APPENDED, Sequence

_FIRST_LENGTH = 2  # tokens in the first draft
_LONGEST_PAUSE = 16  # passes without a draft


class Speculator:
    """Makes one job's drafts. They grow while they hold, and pause while they fail outright."""

    def __init__(self, runtime: Runtime, options: Options) -> None:
        self._rope = runtime.architecture.rope
        self._options = options
        self._drafter: ModelDrafter | NgramDrafter | None = None
        self._length = _FIRST_LENGTH
        self._pause = 0  # passes left before the next draft
        self._next_pause = 0
        self._n_drafted = 0  # tokens in the last draft
        self.n_accepted = 0  # of those

    def draft(self, sequence: Sequence, proposed: list[int]) -> list[int]:
        """Return the tokens to add to the sequence. A caller's own proposal comes first."""
        most = self._room(sequence)
        if proposed or not most:
            return proposed[:most]
        self._learn()
        if self._pause:
            self._pause -= 1
            return []
        if self._drafter is None:
            small = self._options.draft_runtime
            self._drafter = ModelDrafter(small) if small else NgramDrafter(self._options.ngram_size)
        count = min(self._length, self._options.max_draft_tokens, most)
        draft = self._drafter.draft(sequence, count)
        self._n_drafted = len(draft)
        return draft

    def _room(self, sequence: Sequence) -> int:
        """Return the most tokens that may be drafted. A draft never crosses the rope threshold."""
        extent = sequence.extent
        if sequence.history[-1] == APPENDED or self._rope.regime_of(extent) != sequence.row.regime:
            return 0
        room = sequence.room(self._options.max_length)
        threshold = self._rope.threshold
        if threshold is not None and extent <= threshold:
            return min(room, threshold - extent)
        return room

    def _learn(self) -> None:
        if self.n_accepted:
            has_held = self.n_accepted == self._n_drafted
            self._length = self.n_accepted * 2 if has_held else self.n_accepted + 1
            self._next_pause = 0
        elif self._n_drafted:
            self._length = 1
            self._pause = self._next_pause
            self._next_pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._n_drafted = self.n_accepted = 0
