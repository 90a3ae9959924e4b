"""A lane is one prompt of a batch, and the way in which it is being continued."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from kvext.nn.checkpoint import TokenIds
from kvext.runtime.logits import RowLogits
from kvext.search.options import SearchOptions
from kvext.search.sampling import candidates, greedy
from kvext.search.sequence import Sequence


class Lane(Protocol):
    sequences: list[Sequence]  # num_beams of them, not always distinct

    @property
    def stop_reason(self) -> str | None: ...

    def plan(self, scores: list[RowLogits]) -> Callable[[], bool]:
        """From each sequence's processed logits, a move that cannot fail and says whether it
        stored a token. Planning changes nothing, so an error in one lane leaves all as they were.
        """

    def rest(self) -> None:
        """Called in place of a move, on a lane that has finished."""

    def keep_pace(self, length: int) -> None:
        """Called on a finished lane when others have grown, the longest to `length`."""

    def next_tokens(self) -> list[int]: ...

    def result(self, rank: int) -> Sequence: ...

    def editable(self, length: int = 0) -> Sequence:
        """The best sequence of at least that length, if any is, for an edit to start from."""

    def restart(self, sequence: Sequence) -> None:
        """Go on from the edited sequence alone."""


class SingleLane:
    """Greedy or sampled."""

    def __init__(
        self, sequence: Sequence, options: SearchOptions, ids: TokenIds, random: np.random.Generator
    ) -> None:
        self._options = options
        self._ids = ids
        self._random = random
        self._sequence = sequence
        self.sequences = [sequence]
        self._next_token: int | None = None  # the last step's, which need not be stored
        self._has_shown_end = False

    @property
    def stop_reason(self) -> str | None:
        return self._sequence.stop_reason

    def plan(self, scores: list[RowLogits]) -> Callable[[], bool]:
        o = self._options
        if o.samples:
            choices = candidates(scores[0].values, o.temperature, o.top_k, o.top_p, o.min_p)
            return lambda: self._take(choices.draw(self._random.random()))
        best = greedy(scores[0].values) if scores[0].best is None else scores[0].best
        return lambda: self._take(best)

    def _take(self, token: int) -> bool:
        self._next_token = token
        if token in self._ids.eos:
            self._sequence.ended_by, self._has_shown_end = token, False
            return False
        self._sequence.extend([token], generated=True)
        self._sequence.is_full = len(self._sequence) >= self._options.max_length
        return True

    def rest(self) -> None:
        self._sequence.is_full = len(self._sequence) >= self._options.max_length
        self._next_token = self._ids.pad

    def keep_pace(self, length: int) -> None:
        """Shows the stop id, then pads. To the model both are padding, as in a row run alone."""
        sequence = self._sequence
        if len(sequence) < length and sequence.ended_by is not None and self._ids.pad is not None:
            sequence.pad([self._ids.pad if self._has_shown_end else sequence.ended_by])
            self._has_shown_end = True

    def next_tokens(self) -> list[int]:
        return [self._sequence.tokens[-1] if self._next_token is None else self._next_token]

    def result(self, rank: int) -> Sequence:
        return self._sequence

    def editable(self, length: int = 0) -> Sequence:
        return self._sequence

    def restart(self, sequence: Sequence) -> None:
        self._next_token = None
