"""Works out what the options and a grammar do to a sequence's logits before a token is sampled."""

import numpy as np
from numpy.typing import NDArray

from kvext.options import Options
from kvext.sampling.processing import Processing
from kvext.search.guidance import Mask
from kvext.search.sequence import Sequence
from kvext.search.token_counts import TokenCounts

# Up to this many new tokens are counted one by one. For more, counting the whole row is quicker.
_MOST_ADDED = 32


def processing_for(
    sequence: Sequence, options: Options, eos: tuple[int, ...], allowed: Mask | None
) -> Processing | None:
    """Return None if the logits are sampled from as they are. Padding never counts."""
    banned: list[int] = []
    # Tokens that a slide or a compaction has dropped still count towards min_length.
    if len(sequence.history) < options.min_length:
        banned += eos
    if options.no_repeat_ngram_size:
        banned += _completing_a_repeat(sequence, options.no_repeat_ngram_size)
    penalised = None
    if options.repetition_penalty not in (0, 1):
        penalised = _seen(sequence).ids
    added = _additions(sequence, options)
    if not banned and penalised is None and added is None and allowed is None:
        return None
    return Processing(allowed, penalised, options.repetition_penalty or 1, banned, added)


def _completing_a_repeat(sequence: Sequence, size: int) -> list[int]:
    """Return the tokens that would complete an n-gram that has already occurred."""
    if size == 1:
        return list(_seen(sequence).ids.tolist())
    followers = sequence.ngram_index(size - 1).all_followers(sequence.row.tokens, sequence.n_real)
    return list(np.flatnonzero(np.bincount(followers[followers >= 0])).tolist())


def _additions(
    sequence: Sequence, options: Options
) -> tuple[NDArray[np.int64], NDArray[np.float32]] | None:
    """Return distinct ids, and for each its bias less its presence and frequency penalties."""
    if not (options.presence_penalty or options.frequency_penalty):
        return options.biases if options.logit_bias else None
    ids, counts, _ = _generated(sequence)
    values = -(options.presence_penalty + counts * options.frequency_penalty)
    if options.logit_bias:
        biased, biases = options.biases
        ids, slots = np.unique(np.concatenate([ids, biased]), return_inverse=True)
        values = np.bincount(slots, np.concatenate([values, biases]))
    return ids, values.astype(np.float32)


def _seen(sequence: Sequence) -> TokenCounts:
    """Count the tokens that the row still has, the prompt's included."""
    tokens = sequence.row.tokens
    counts = sequence.seen_counts
    if counts is None or sequence.n_real - counts.n_read > _MOST_ADDED:
        counts = TokenCounts.of(np.array(tokens[: sequence.n_real]))
    for token in tokens[counts.n_read : sequence.n_real]:
        counts = counts.with_entry(token)
    sequence.seen_counts = counts
    return counts


def _generated(sequence: Sequence) -> TokenCounts:
    """Count the generated tokens that the row still has."""
    counts = sequence.generated_counts
    if counts is None or sequence.n_real - counts.n_read > _MOST_ADDED:
        counts = TokenCounts.of(np.array(sequence.history)[np.array(sequence.history_indices)])
    for index in sequence.history_indices[counts.n_read :]:
        counts = counts.with_entry(sequence.history[index])
    sequence.generated_counts = counts
    return counts
