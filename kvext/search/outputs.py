"""Computes the model's outputs for sequences, and only when they are wanted."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.cache.row import Row
from kvext.checks import INT32_MAX
from kvext.errors import CacheFullError
from kvext.runtime.logits import Logits
from kvext.runtime.runtime import Chunking, Runtime
from kvext.search.draft_logits import DraftLogits
from kvext.search.kept_states import MOST_KEPT, StateCollector
from kvext.search.scoring import Scoring, check_scorable, logprobs_of, score_more
from kvext.search.sequence import Sequence


def compute_logits(runtime: Runtime, sequences: Collection[Sequence], chunking: Chunking) -> None:
    """Give each sequence that lacks them its logits, and those along its draft.

    If the chunking stops after one pass, only the sequences that the pass reaches get any.
    """
    lacking = []
    wanted = {}
    for sequence in sequences:
        if sequence.logits is not None:
            continue
        if sequence.draft and (drafted := sequence.logits_from_draft()):
            sequence.set_logits(drafted)
        else:
            lacking.append(sequence)
            wanted[sequence.row] = 1 + len(sequence.row.tree or ())
    if not lacking:
        return
    try:
        found = runtime.logits(wanted, chunking)
    except CacheFullError:
        if not any(each.row.tree or each.draft for each in sequences):
            raise
        for sequence in sequences:  # Without the drafts, the tokens may still fit.
            sequence.drop_draft()
        found = runtime.logits(dict.fromkeys(wanted, 1), chunking)
    for sequence in lacking:
        logits = found[sequence.row]
        if logits and sequence.row.tree:
            nodes = [DraftLogits(each, {}) for each in logits[1:]]
            sequence.draft = DraftLogits.of(logits[0], sequence.row.tree, nodes)
        if logits:
            sequence.set_logits(logits[0])


def prefill(
    runtime: Runtime, n_appended: dict[Sequence, int], chunking: Chunking
) -> dict[Sequence, torch.Tensor]:
    """Act as `compute_logits`, but run equal sequences as one, and let them share all pages.

    `n_appended` has the sequences, each with its number of new real tokens. Return the final states
    of the last tokens of those that have gained only a few.
    """
    distinct: dict[object, Sequence] = {}
    sources = {}
    n_to_keep: dict[Row, int] = {}
    for sequence, count in n_appended.items():
        source = sources[sequence] = distinct.setdefault(_identity(sequence), sequence)
        if count <= MOST_KEPT and not source.row.tree:
            n_to_keep[source.row] = max(count, n_to_keep.get(source.row, 0))
    collector = StateCollector(n_to_keep)
    observed = chunking._replace(observer_of=collector.observer, on_restart=collector.found.clear)
    compute_logits(runtime, distinct.values(), observed)
    for sequence, source in sources.items():
        if sequence is not source:
            runtime.rows.share_prefix(sequence.row, source.row, source.row.n_cached)
            sequence.logits = source.logits
    found = collector.found
    return {each: found[source.row] for each, source in sources.items() if source.row in found}


def _identity(sequence: Sequence) -> object:
    """Return a key that two sequences have in common only if their K/V will be the same."""
    row = sequence.row
    if row.gaps or row.tree or sequence.draft:
        return sequence
    # K/V from a file is trusted only by the rows that hold those very pages.
    loaded_pages = row.pages.tobytes() if row.is_loaded else None
    images = tuple(span.key for span in row.images)
    return row.tokens.tobytes(), sequence.n_real, images, id(row.adapter), row.salt, loaded_pages


def compute_prefix(runtime: Runtime, sequence: Sequence, length: int, chunking: Chunking) -> None:
    """Compute the K/V that the first `length` tokens still lack, before they are compacted.

    The result of a compaction then does not depend on whether anyone has read the logits.
    """
    sequence.drop_draft()
    row = sequence.row
    n_real = sequence.n_real_before(length)
    if not n_real:
        return
    regime = runtime.architecture.rope.regime_of(row.position(n_real - 1) + 1)
    try:
        if n_real == sequence.n_real:
            compute_logits(runtime, [sequence], chunking)
        # A row may have its logits and still lack K/V, as after a compaction that was undone.
        if row.n_cached < n_real or row.regime != regime:
            prefix = sequence.fork()
            prefix.truncate(length)
            runtime.logits({prefix.row: 1}, chunking)
            runtime.rows.share_prefix(row, prefix.row, n_real)
    except CacheFullError:
        # Compacting is the way out of a full pool, so the newest token may wait for the room.
        if row.n_cached < n_real - 1:
            raise


def scores(
    runtime: Runtime, pairs: list[tuple[Sequence, list[int]]], chunking: Chunking
) -> list[NDArray[np.float32]]:
    """Return the log-probability of each token, for each sequence and tokens to follow it."""
    scorings = []
    for sequence, tokens in pairs:
        check_scorable(sequence.extent, len(tokens), runtime.rows.n_positions)
        scoring = Scoring(sequence.fork().row, tokens)
        if tokens and sequence.logits is not None:
            known = torch.as_tensor(sequence.logits.stored)[None]
            scoring.found = logprobs_of(known, tokens[:1], [0])
        scorings.append(scoring)
    unfinished = scorings
    while unfinished:
        score_more(runtime, unfinished, chunking, INT32_MAX)
        for scoring in unfinished:
            if scoring.is_done:
                runtime.rows.pause(scoring.row)
        unfinished = [scoring for scoring in unfinished if not scoring.is_done]
    return [np.array([each.logprob for each in scoring.found], np.float32) for scoring in scorings]


def last_pass_outputs(
    runtime: Runtime, sequences: list[Sequence], hidden: bool, chunking: Chunking
) -> Logits:
    """Return the logits, or the hidden states, at each token of each sequence's last pass.

    The shape is [n_sequences, longest pass, vocab_size or hidden_size], with zeros for padding.
    """
    spans = {}
    for sequence in sequences:
        last = sequence.last_real_index()
        spans[sequence] = sequence.last_pass or range(last, last + 1)
    arch = runtime.architecture
    width = arch.hidden_size if hidden else arch.vocab_size
    result = np.zeros((len(sequences), max(map(len, spans.values())), width), np.float32)
    outputs = dict(zip(sequences, result, strict=True))
    places = {}
    for sequence, span in spans.items():
        real = [i for i, index in enumerate(span) if not sequence.is_padding(index)]
        if not real:
            continue
        kept = sequence.kept_states
        states = kept and kept.last(len(real), sequence.last_pass, sequence.row)
        if states is not None:
            values = states.float() if hidden else runtime.logits_of(states, sequence.row)
            outputs[sequence][real] = values.cpu().numpy()
        else:
            # Run the sequence as it then stood, since that may have been in another regime.
            then = sequence.fork()
            then.truncate(span.stop)
            places[then.row] = [outputs[sequence][i] for i in real]
    runtime.fill(places, chunking, hidden)
    for sequence, output in zip(sequences, result, strict=True):
        output[:] = outputs[sequence]  # A sequence may stand for several beams.
    return result
