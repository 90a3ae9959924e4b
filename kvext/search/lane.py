"""A lane is the way in which a request's tokens are chosen: one at a time, or as beams."""

from typing import Any, Protocol

from kvext.sampling.inputs import Sample, SamplingInput
from kvext.search.options import SearchOptions
from kvext.search.randomness import RandomStream
from kvext.search.sequence import Sequence
from kvext.settings import Settings
from kvext.text.token_ids import TokenIds

LaneState = tuple[list[Sequence], dict[str, Any]]  # its distinct sequences, and the rest as JSON


class Lane(Protocol):
    sequences: list[Sequence]  # num_beams of them, not always distinct

    @property
    def stop_reason(self) -> str | None: ...

    def ask(self, greedy: list[SamplingInput]) -> list[SamplingInput]:
        """What it must know to advance, given each sequence's question of its best token."""

    def advance(self, choices: list[Sample]) -> bool:
        """Go on with the answers. Returns whether a token was stored."""

    def rest(self) -> None:
        """Called in place of `advance`, on a lane that has finished."""

    def note_limit(self) -> None:
        """Called when max_length has changed, which may end the lane or reopen it."""

    def keep_pace(self, length: int) -> None:
        """Called on a finished lane when others have grown, the longest to `length`."""

    def next_tokens(self) -> list[int]: ...

    def result(self, rank: int) -> Sequence: ...

    def editable(self, length: int = 0) -> Sequence:
        """The best sequence of at least that length, if any is, for an edit to start from."""

    def restart(self, sequence: Sequence) -> None:
        """Go on from the edited sequence alone."""

    def state(self) -> LaneState: ...

    def resume(self, sequences: list[Sequence], values: Settings) -> None:
        """Go on from another lane's state."""


class SingleLane:
    """Greedy or sampled."""

    def __init__(
        self, sequence: Sequence, options: SearchOptions, ids: TokenIds, random: RandomStream
    ) -> None:
        self._options = options
        self._ids = ids
        self._random = random
        self._has_shown_end = False
        self._next_token: int | None  # the last step's, which need not be stored
        self.restart(sequence)

    @property
    def stop_reason(self) -> str | None:
        return self._sequence.stop_reason

    def ask(self, greedy: list[SamplingInput]) -> list[SamplingInput]:
        if not (sampling := self._options.sampling):
            return greedy
        return [greedy[0]._replace(sampling=sampling, uniform=self._random.numbers.random())]

    def advance(self, choices: list[Sample]) -> bool:
        sequence, o = self._sequence, self._options
        self._next_token = token = choices[0].token
        if token in self._ids.eos:
            sequence.ended_by, sequence.ahead, self._has_shown_end = token, None, False
            return False
        if not sequence.room(o.max_length):
            sequence.slide(o.keep_first, o.max_length // 2 - 1)
        sequence.extend([token], generated=True)
        self._note_if_full()
        return True

    def note_limit(self) -> None:
        self._note_if_full()

    def _note_if_full(self) -> None:
        o = self._options
        self._sequence.is_full = not (o.slides or self._sequence.room(o.max_length))

    def rest(self) -> None:
        self._note_if_full()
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
        self._sequence = sequence
        self.sequences = [sequence]
        self._next_token = None

    def state(self) -> LaneState:
        values = {"next_token": self._next_token, "has_shown_end": self._has_shown_end}
        return self.sequences, values

    def resume(self, sequences: list[Sequence], values: Settings) -> None:
        self.restart(sequences[0])
        self._next_token = next(iter(values.ids("next_token")), None)
        self._has_shown_end = values.flag("has_shown_end", False)
