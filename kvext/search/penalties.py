"""Works out what the options, the model's rules and a grammar do to a sequence's logits."""

import functools

import numpy as np
from numpy.typing import NDArray

from kvext.options import Options
from kvext.sampling.processing import Additions, Processing
from kvext.sampling.token_rules import TokenRules
from kvext.search.guidance import Mask
from kvext.search.sequence import APPENDED, Sequence
from kvext.search.token_counts import TokenCounts

# Up to this many new tokens are counted one by one. For more, counting the whole row is quicker.
_MOST_ADDED = 32


def processing_for(
    sequence: Sequence,
    options: Options,
    eos: tuple[int, ...],
    rules: TokenRules,
    allowed: Mask | None,
) -> Processing | None:
    """Return None if the logits are sampled from as they are. Padding never counts."""
    banned = None
    # Tokens that a slide or a compaction has dropped still count towards min_length.
    is_too_short = len(sequence.history) < options.min_length
    if is_too_short or (rules.min_new_tokens and _has_too_few_new(sequence, rules)):
        banned = _as_array(eos) if eos else None
    if options.no_repeat_ngram_size:
        repeats = _completing_a_repeat(sequence, options.no_repeat_ngram_size)
        if len(repeats):
            banned = repeats if banned is None else np.concatenate([banned, repeats])
    penalised = None
    if options.repetition_penalty not in (0, 1):
        penalised = _seen(sequence).ids
    added = None
    has_penalties = options.presence_penalty or options.frequency_penalty
    if rules.has_additions or has_penalties or options.logit_bias:
        added = _additions(sequence, options, rules)
    if banned is None and penalised is None and added is None and allowed is None:
        return None
    return Processing(allowed, penalised, options.repetition_penalty or 1, banned, added)


@functools.cache
def _as_array(ids: tuple[int, ...]) -> NDArray[np.int64]:
    return np.array(ids, np.int64)


def _has_too_few_new(sequence: Sequence, rules: TokenRules) -> bool:
    """Return whether fewer than `min_new_tokens` were generated since the last append."""
    return APPENDED in sequence.history[-rules.min_new_tokens :]


def _completing_a_repeat(sequence: Sequence, size: int) -> NDArray[np.int64]:
    """Return the tokens that would complete an n-gram that has already occurred."""
    if size == 1:
        return _seen(sequence).ids
    followers = sequence.ngram_index(size - 1).all_followers(sequence.row.tokens, sequence.n_real)
    return np.flatnonzero(np.bincount(followers[followers >= 0]))


def _additions(sequence: Sequence, options: Options, rules: TokenRules) -> Additions | None:
    """Return the sum of the model's rules, the biases, and the presence and frequency penalties."""
    starts_reply = APPENDED in sequence.history[-1:]
    parts = rules.additions(sequence.row.tokens, sequence.n_real, starts_reply)
    if options.presence_penalty or options.frequency_penalty:
        ids, counts, _ = _generated(sequence)
        penalties = options.presence_penalty + counts * options.frequency_penalty
        parts.append((ids, -penalties.astype(np.float32)))
    if options.logit_bias:
        parts.append(options.biases)
    if len(parts) < 2:
        return parts[0] if parts else None
    ids, slots = np.unique(np.concatenate([ids for ids, _ in parts]), return_inverse=True)
    sums = np.bincount(slots, np.concatenate([values for _, values in parts]))
    return ids, sums.astype(np.float32)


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
