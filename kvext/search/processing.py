"""What the options do to a sequence's logits before a token is chosen. Padding never counts."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvext.runtime.logits import Logits
from kvext.search.options import SearchOptions
from kvext.search.sequence import Sequence


class Processing(NamedTuple):
    """As data, so that it can be applied on the host or on a GPU."""

    allowed: NDArray[np.bool_] | None = None  # a grammar's mask
    penalised: NDArray[np.int32] | None = None  # ids
    penalty: float = 1.0
    banned: list[int] | None = None  # unless that would leave the grammar no token

    def applied(self, logits: Logits) -> Logits:
        allowed, seen, penalty, banned = (
            self.allowed,
            self.penalised,
            np.float32(self.penalty),
            self.banned,
        )
        scores = (
            logits.copy() if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
        )
        if seen is not None:
            with np.errstate(over="ignore"):
                scores[seen] = np.where(
                    scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty
                )
        if banned:
            kept = scores[banned]
            scores[banned] = -np.inf
            if allowed is not None and scores.max() == -np.inf:
                scores[banned] = kept
        return scores


def processing_for(
    sequence: Sequence,
    options: SearchOptions,
    eos: tuple[int, ...],
    allowed: NDArray[np.bool_] | None,
) -> Processing | None:
    is_short = len(sequence.trail.entries) < options.min_length  # dropped tokens count
    has_history = options.repetition_penalty != 1 or options.no_repeat_ngram_size
    if not (is_short or has_history or allowed is not None):
        return None
    banned, seen = list(eos) if is_short else [], None
    if has_history:
        tokens = np.array(sequence.row.tokens)  # negative where an embedding stands
        seen = tokens[tokens >= 0]
        banned += _repeats(tokens, options.no_repeat_ngram_size)
    return Processing(allowed, seen, options.repetition_penalty, banned)


def _repeats(tokens: NDArray[np.int32], size: int) -> list[int]:
    """The tokens that would complete an n-gram that has already occurred."""
    if not 0 < size <= len(tokens):
        return []
    ngrams = sliding_window_view(tokens, size)
    ends = ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1]
    return list(ends[ends >= 0])
