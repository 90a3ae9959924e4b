"""The model's logits for visible sequences, computed only when they are wanted."""

import itertools

import numpy as np
from numpy.typing import NDArray

from kvext.errors import CacheFullError, InputError
from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Pace, Runtime
from kvext.search.sequence import Sequence
from kvext.search.speculation import Speculator


class Outputs:
    def __init__(self, runtime: Runtime, pace: Pace, speculator: Speculator | None) -> None:
        self._runtime = runtime
        self._pace = pace
        self._speculator = speculator

    def last(self, sequences: list[Sequence]) -> list[RowLogits]:
        """[vocab_size] for each: the logits that follow it."""
        if stale := [s for s in dict.fromkeys(sequences) if s.logits is None]:
            if self._speculator:
                found = self._speculator.logits(stale, self._pace)
            else:
                found = self._runtime.logits({s.row: 1 for s in stale}, self._pace)
            for sequence in stale:
                [sequence.logits] = found[sequence.row]
                index = sequence.last_real_index()
                sequence.last_pass = range(index, index + 1)
        return [sequence.logits for sequence in sequences if sequence.logits is not None]

    def prefill(self, sequences: list[Sequence]) -> None:
        """As `last`, but equal sequences run as one, and share all their pages."""
        firsts: dict[object, Sequence] = {}
        leaders = {
            s: firsts.setdefault(s if s.row.gaps else s.row.tokens.tobytes(), s) for s in sequences
        }
        self.last(list(firsts.values()))
        for sequence, leader in leaders.items():
            if sequence is not leader:
                self._runtime.rows.borrow(sequence.row, leader.row, leader.row.n_cached)
                sequence.logits = leader.logits

    def settle(self, sequence: Sequence, length: int) -> None:
        """Run what is still owed for the first `length` tokens, so that whether anyone has read
        their logits makes no difference to a compaction."""
        row, n_real = sequence.row, sequence.real_length(length)
        if not n_real:
            return
        regime = self._runtime.architecture.rope.regime_of(row.position(n_real - 1) + 1)
        try:
            if n_real == len(row.tokens):
                self.last([sequence])
            elif row.n_cached < n_real or row.regime != regime:
                then = sequence.fork()
                then.truncate(length)
                self._runtime.logits({then.row: 1}, self._pace)
                self._runtime.rows.borrow(row, then.row, n_real)
        except CacheFullError:
            # Compacting is the way out of a full pool, so the newest token may wait for the room.
            if row.n_cached < n_real - 1:
                raise

    def score(self, sequence: Sequence, tokens: list[int]) -> NDArray[np.float32]:
        """Each token's log-probability, in the regime of the tokens before it."""
        rows, extent = self._runtime.rows, sequence.row.extent
        if extent + len(tokens) > rows.n_positions:
            raise InputError(
                f"cannot score {len(tokens)} tokens after {extent}: "
                f"the model's context holds {rows.n_positions}"
            )
        scores, start = np.empty(len(tokens), np.float32), 0
        if tokens and sequence.logits is not None:
            logits = sequence.logits.values
            shifted = logits - logits.max()
            scores[0], start = shifted[tokens[0]] - np.log(np.exp(shifted).sum()), 1
        regime_of = self._runtime.architecture.rope.regime_of
        for _, run in itertools.groupby(range(start, len(tokens)), lambda i: regime_of(extent + i)):
            end = start + len(list(run))
            row = rows.fork(sequence.row)
            row.tokens.extend(tokens[: end - 1])
            scores[start:end] = self._runtime.log_probabilities(row, tokens[start:end], self._pace)
            start = end
        return scores

    def of_last_pass(self, sequences: list[Sequence]) -> Logits:
        """[n_sequences, longest pass, vocab_size], with zeros where there is no token."""
        passes = {}
        for sequence in dict.fromkeys(sequences):
            last = sequence.last_real_index()
            span = sequence.last_pass or range(last, last + 1)
            # The sequence as it then stood, which may have been in another regime.
            then = sequence.fork()
            then.truncate(span.stop)
            real = [i for i, index in enumerate(span) if not sequence.is_padding(index)]
            passes[sequence] = then.row, real, len(span)
        wanted = {row: len(real) for row, real, _ in passes.values() if real}
        found = self._runtime.logits(wanted, self._pace)
        width = max(size for _, _, size in passes.values())
        result = np.zeros(
            (len(sequences), width, self._runtime.architecture.vocab_size), np.float32
        )
        for out, (row, real, _) in zip(result, map(passes.__getitem__, sequences), strict=True):
            for index, logits in zip(real, found.get(row, ()), strict=True):
                out[index] = logits.values
        return result
