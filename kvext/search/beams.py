"""Beam search for one prompt, scored as onnxruntime-genai scores it."""

import math
from typing import NamedTuple

from kvext.cache.planner import common_prefix
from kvext.cache.rows import Rows
from kvext.sampling.inputs import Ranking, Sample, SamplingInput
from kvext.search.lane import LaneState
from kvext.search.options import SearchOptions
from kvext.search.randomness import RandomStream
from kvext.search.sequence import Sequence
from kvext.settings import Settings
from kvext.text.token_ids import TokenIds

_STOP_REASONS = {"": None, "eos": "eos", "length": "length"}


class Beam(NamedTuple):
    sequence: Sequence
    log_probability: float


class Continuation(NamedTuple):
    log_probability: float
    parent: int
    token: int


class BeamLane:
    def __init__(
        self,
        sequence: Sequence,
        options: SearchOptions,
        ids: TokenIds,
        random: RandomStream,
        rows: Rows,
    ) -> None:
        self._options = options
        self._ids = ids
        self._random = random
        self._rows = rows
        # Enough that num_beams are left even if every beam offers every stop id.
        self._n_ranked = options.num_beams * (1 + len(ids.eos))
        self.restart(sequence)

    def restart(self, sequence: Sequence) -> None:
        self._finished: list[Beam] = []  # best first
        self.stop_reason: str | None = None
        self._is_resting = False
        self._follow([Beam(sequence, 0.0)])

    def state(self) -> LaneState:
        beams = self._beams + self._finished
        return [beam.sequence for beam in beams], {
            "log_probabilities": [beam.log_probability for beam in beams],
            "n_live": len(self._beams),
            "stop_reason": self.stop_reason or "",
            "is_resting": self._is_resting,
        }

    def resume(self, sequences: list[Sequence], values: Settings) -> None:
        totals = values.items("log_probabilities", len(sequences))
        beams = list(
            map(Beam, sequences, [totals.number(key, low=-math.inf) for key in totals.values])
        )
        n_live = values.size("n_live", high=min(len(beams), self._options.num_beams))
        self._follow(beams[:n_live])
        self._finished = beams[n_live:]
        self.stop_reason = values.choice("stop_reason", None, _STOP_REASONS)
        self._is_resting = values.flag("is_resting", False)

    def _follow(self, beams: list[Beam]) -> None:
        """There are fewer than num_beams at the start, and wherever few tokens are allowed."""
        self._beams = beams
        self.sequences = [
            beams[min(i, len(beams) - 1)].sequence for i in range(self._options.num_beams)
        ]

    def ask(self, greedy: list[SamplingInput]) -> list[SamplingInput]:
        return [
            question._replace(
                sampling=self._options.sampling,
                ranking=Ranking(self._n_ranked, beam.log_probability, self._random.numbers),
            )
            for beam, question in zip(self._beams, greedy, strict=False)
        ]

    def advance(self, choices: list[Sample]) -> bool:
        offers = [(parent, r) for parent, choice in enumerate(choices) for r in choice.ranked]
        best = sorted(offers, key=lambda offer: -offer[1].key)[: self._n_ranked]
        return self._take([Continuation(r.log_probability, parent, r.token) for parent, r in best])

    def _take(self, continuations: list[Continuation]) -> bool:
        width, kept = self._options.num_beams, []
        for rank, continuation in enumerate(continuations):
            if continuation.token not in self._ids.eos:
                kept.append(continuation)
                if len(kept) == width:
                    break
            elif rank < width:
                self._finish(
                    self._beams[continuation.parent].sequence, continuation.log_probability
                )
        if not kept:
            self.stop_reason, self._is_resting = "eos", True
            return False

        best = max(continuation.log_probability for continuation in continuations)
        if len(self._finished) == width and (
            self._options.early_stopping
            or self._score(Beam(self.sequences[0], best)) <= self._score(self._finished[-1])
        ):
            self.stop_reason = "eos"
        # A parent lives on as its first child, so that only its other children copy a page.
        parents = [continuation.parent for continuation in kept]
        children = [
            self._beams[parent].sequence.fork()
            if parent in parents[:i]
            else self._beams[parent].sequence
            for i, parent in enumerate(parents)
        ]
        for child, continuation in zip(children, kept, strict=True):
            child.extend([continuation.token], generated=True)
        self._follow(
            [Beam(child, c.log_probability) for child, c in zip(children, kept, strict=True)]
        )
        self._note_if_full()
        return True

    def _finish(self, sequence: Sequence, log_probability: float) -> None:
        finished = sequence.fork()
        self._rows.uncache(finished.row, 0)
        self._finished = self._ranked([*self._finished, Beam(finished, log_probability)])
        del self._finished[self._options.num_beams :]

    def _score(self, beam: Beam) -> float:
        """Ordered as log_probability / length ** length_penalty, but unable to overflow."""
        if beam.log_probability >= 0:
            return math.inf
        length = len(beam.sequence.row.tokens)
        return self._options.length_penalty * math.log(length) - math.log(-beam.log_probability)

    def _ranked(self, beams: list[Beam]) -> list[Beam]:
        return sorted(beams, key=self._score, reverse=True)

    def _results(self) -> list[Beam]:
        return self._ranked(self._finished + ([] if self.stop_reason == "eos" else self._beams))

    def _note_if_full(self) -> None:
        if not self.sequences[0].room(self._options.max_length):
            self.stop_reason = self.stop_reason or "length"

    def note_limit(self) -> None:
        if self.stop_reason == "length":
            self.stop_reason, self._is_resting = None, False
        self._note_if_full()

    def rest(self) -> None:
        self._is_resting = True
        self._note_if_full()

    def keep_pace(self, length: int) -> None:
        """Beams are returned unpadded."""

    def next_tokens(self) -> list[int]:
        if self._is_resting and self._ids.pad is not None:
            return [self._ids.pad] * len(self.sequences)
        return [sequence.tokens[-1] for sequence in self.sequences]

    def result(self, rank: int) -> Sequence:
        results = self._results()
        return results[min(rank, len(results) - 1)].sequence

    def editable(self, length: int = 0) -> Sequence:
        long_enough = (beam.sequence for beam in self._results() if len(beam.sequence) >= length)
        sequence = next(long_enough, self.result(0))
        # It takes the lane's K/V. Should the edit fail, the other beams compute theirs again, so
        # compacted ones, which could not do that exactly, keep it until the edit has succeeded.
        live = self._beams[0].sequence.row
        if sequence.row.n_cached == 0 and sequence.row is not live:
            shared = min(live.n_cached, common_prefix(live.tokens, sequence.row.tokens))
            self._rows.share_prefix(sequence.row, live, shared)
        for beam in self._beams:
            if beam.sequence is not sequence and not beam.sequence.row.gaps:
                self._rows.uncache(beam.sequence.row, 0)
        return sequence
