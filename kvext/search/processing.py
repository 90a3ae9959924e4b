"""What the options do to a sequence's logits before a token is chosen. Padding never counts."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvext.runtime.logits import RowLogits
from kvext.search.options import SearchOptions
from kvext.search.sequence import Sequence


def processed(
    raw: RowLogits,
    sequence: Sequence,
    options: SearchOptions,
    eos: tuple[int, ...],
    allowed: NDArray[np.bool_] | None,
) -> RowLogits:
    """`allowed` is a grammar's mask. Where the options would leave it no token, it prevails."""
    is_short = len(sequence.trail.entries) < options.min_length  # dropped tokens count
    has_history = options.repetition_penalty != 1 or options.no_repeat_ngram_size
    if not (is_short or has_history or allowed is not None):
        return raw
    logits = raw.values
    scores = logits.copy() if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
    banned = list(eos) if is_short else []
    if has_history:
        tokens = np.array(sequence.row.tokens)  # negative where an embedding stands
        seen, penalty = tokens[tokens >= 0], np.float32(options.repetition_penalty)
        with np.errstate(over="ignore"):
            scores[seen] = np.where(
                scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty
            )
        banned += _repeats(tokens, options.no_repeat_ngram_size)
    kept = scores[banned]
    scores[banned] = -np.inf
    if allowed is not None and scores.max() == -np.inf:
        scores[banned] = kept
    return RowLogits(scores)


def _repeats(tokens: NDArray[np.int32], size: int) -> list[int]:
    """The tokens that would complete an n-gram that has already occurred."""
    if not 0 < size <= len(tokens):
        return []
    ngrams = sliding_window_view(tokens, size)
    ends = ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1]
    return list(ends[ends >= 0])
