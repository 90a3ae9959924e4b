"""What a step chooses from: the model's logits or the user's, then options and grammar."""

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError
from kvext.runtime.logits import Logits, RowLogits
from kvext.search.guidance import Guide
from kvext.search.lane import Lane
from kvext.search.outputs import Outputs
from kvext.search.processing import processing_for
from kvext.search.question import Question
from kvext.search.sequence import Sequence
from kvext.search.setup import Setup


class Scores:
    def __init__(self, setup: Setup, lanes: list[Lane], outputs: Outputs) -> None:
        self._setup = setup
        self._lanes = lanes
        self._outputs = outputs
        self._vocab_size = setup.runtime.architecture.vocab_size
        self._guides = {lane: Guide(setup.grammar) for lane in lanes} if setup.grammar else {}
        self.given: Logits | None = None  # [n_lanes * num_beams, vocab_size]

    def give(self, logits: Logits) -> None:
        shape = len(self._lanes) * self._setup.options.num_beams, self._vocab_size
        if logits.size != np.prod(shape):
            raise InputError(
                f"logits has shape {list(logits.shape)}, but must hold "
                f"{shape[0]} rows of {shape[1]} values"
            )
        tops = logits.reshape(shape).max(1)
        if (bad := np.flatnonzero(~np.isfinite(tops))).size:
            problem = "no finite value" if tops[bad[0]] < 0 else tops[bad[0]]
            raise InputError(f"row {bad[0]} of logits holds {problem}, so no token can be chosen")
        self.given = logits.reshape(shape)

    def of(self, lanes: list[Lane]) -> dict[Lane, list[Question]]:
        """For each of those lanes' sequences, the question of its best token."""
        allowed = {
            sequence: self._guides[lane].allowed(sequence) if self._guides else None
            for lane in lanes
            for sequence in dict.fromkeys(lane.sequences)
        }
        raw, options, eos = self._raw(allowed), self._setup.options, self._setup.ids.eos
        scores = {
            sequence: Question(raw[sequence], processing_for(sequence, options, eos, mask))
            for sequence, mask in allowed.items()
        }
        return {lane: [scores[sequence] for sequence in lane.sequences] for lane in lanes}

    def _raw(self, allowed: dict[Sequence, NDArray[np.bool_] | None]) -> dict[Sequence, RowLogits]:
        if self.given is not None:
            sequences = [sequence for lane in self._lanes for sequence in lane.sequences]
            # Reversed, so that a sequence that stands for several beams takes its first row.
            return dict(zip(sequences[::-1], map(RowLogits, self.given[::-1]), strict=True))
        raw = {}
        if self._setup.grammar and self._setup.grammar.skips_forced:
            for sequence, mask in allowed.items():
                if mask is not None and np.count_nonzero(mask) == 1:
                    raw[sequence] = RowLogits(np.zeros(self._vocab_size, np.float32))
        needed = [sequence for sequence in allowed if sequence not in raw]
        return raw | dict(zip(needed, self._outputs.last(needed), strict=True))
