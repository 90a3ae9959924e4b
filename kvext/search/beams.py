"""Beam search for one prompt, scored as onnxruntime-genai scores it."""

import math
from typing import NamedTuple

from kvext.options import Options
from kvext.sampling.inputs import Sample
from kvext.search.sequence import Sequence


class Beam(NamedTuple):
    """Holds one candidate sequence and the log-probability of its generated tokens."""

    sequence: Sequence
    log_probability: float


class _Continuation(NamedTuple):
    parent: Sequence
    token: int
    log_probability: float


class Beams(NamedTuple):
    """Holds the state of a beam search. Each step replaces it with a new one."""

    # There are fewer than num_beams at the start, and wherever few tokens are allowed.
    live: tuple[Beam, ...]
    finished: tuple[Beam, ...] = ()  # best first
    stop_reason: str | None = None

    def results(self, options: Options) -> list[Sequence]:
        """Return the sequences that the search would end with now, best first."""
        beams = self.finished if self.stop_reason == "eos" else self.finished + self.live
        return [beam.sequence for beam in _ranked(beams, options)]

    def advanced(
        self, samples: list[Sample], options: Options, eos: tuple[int, ...]
    ) -> tuple["Beams", bool]:
        """Return the next state, and whether the beams grew. `samples` has each one's ranking."""
        continuations = self._best_continuations(samples, n_ranked(options, eos))
        finished = self.finished
        kept = []
        for rank, (parent, token, log_probability) in enumerate(continuations):
            if token not in eos:
                kept.append(continuations[rank])
                if len(kept) == options.num_beams:
                    break
            elif rank < options.num_beams:
                ended = parent.fork()
                ended.pause()
                finished = _ranked((*finished, Beam(ended, log_probability)), options)
                finished = finished[: options.num_beams]
        if not kept:
            return Beams(self.live, finished, "eos"), False

        stop_reason = None
        if len(finished) == options.num_beams:
            best = max(continuation.log_probability for continuation in continuations)
            best_score = _score(Beam(self.live[0].sequence, best), options)
            if options.early_stopping or best_score <= _score(finished[-1], options):
                stop_reason = "eos"
        return Beams(_children(kept), finished, stop_reason), True

    def _best_continuations(self, samples: list[Sample], count: int) -> list[_Continuation]:
        offers = [
            (beam.sequence, ranked)
            for beam, sample in zip(self.live, samples, strict=True)
            for ranked in sample.ranked
        ]
        offers.sort(key=lambda offer: -offer[1].key)
        return [
            _Continuation(parent, ranked.token, ranked.log_probability)
            for parent, ranked in offers[:count]
        ]


def n_ranked(options: Options, eos: tuple[int, ...]) -> int:
    """Return how many tokens to rank, so that num_beams are left if each beam offers each EOS."""
    return options.num_beams * (1 + len(eos))


def _children(kept: list[_Continuation]) -> tuple[Beam, ...]:
    """Extend the parents. One lives on as its first child, so only its others copy a page."""
    children: list[Sequence] = []
    for continuation in kept:
        parent = continuation.parent
        children.append(parent.fork() if parent in children else parent)
    beams = []
    for child, continuation in zip(children, kept, strict=True):
        child.add_generated(continuation.token)
        beams.append(Beam(child, continuation.log_probability))
    return tuple(beams)


def _ranked(beams: tuple[Beam, ...], options: Options) -> tuple[Beam, ...]:
    return tuple(sorted(beams, key=lambda beam: _score(beam, options), reverse=True))


def _score(beam: Beam, options: Options) -> float:
    """Return a value that sorts as log_probability / length ** length_penalty, without overflow."""
    if beam.log_probability >= 0:
        return math.inf
    length = beam.sequence.n_real
    return options.length_penalty * math.log(length) - math.log(-beam.log_probability)
