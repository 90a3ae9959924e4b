"""The model's logits for visible sequences, computed only when they are wanted."""

import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kvext.errors import CacheFullError, InputError
from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Pace, Runtime
from kvext.search.sequence import Sequence
from kvext.search.speculation import Speculator


def check_scorable(n_before: int, n_tokens: int, n_positions: int) -> None:
    if n_before + n_tokens > n_positions:
        raise InputError(
            f"cannot score {n_tokens} tokens after {n_before}: "
            f"the model's context holds {n_positions}"
        )


class Outputs:
    def __init__(self, runtime: Runtime, pace: Pace) -> None:
        self._runtime = runtime
        self._pace = pace

    def compute(self, sequences: Mapping[Sequence, Speculator | None], once: bool = False) -> None:
        """Give each its `logits`. With `once`, only those that a single step reaches."""
        rows = {}
        for sequence, speculator in sequences.items():
            if sequence.logits is not None:
                continue
            if speculator and (logits := speculator.catch_up(sequence)):
                self._note(sequence, logits)
            else:
                rows[sequence] = speculator.row_to_run(sequence) if speculator else sequence.row
        if not rows:
            return
        wanted = {row: 1 + len(row.tokens) - len(s.row.tokens) for s, row in rows.items()}
        try:
            found = self._runtime.logits(wanted, self._pace, once)
        except CacheFullError:
            if not any(s.ahead for s in sequences) and set(wanted.values()) == {1}:
                raise
            found = None
        if found is None:  # without any drafts, the tokens may still fit
            del rows, wanted  # so that the drafts' pages are released
            for sequence in sequences:
                sequence.ahead = None
            return self.compute(dict.fromkeys(sequences), once)
        for sequence, row in rows.items():
            if reached := found[row]:
                if row is not sequence.row and (speculator := sequences[sequence]):
                    speculator.keep(sequence, row, reached)
                self._note(sequence, reached[0])

    def _note(self, sequence: Sequence, logits: RowLogits) -> None:
        index = sequence.last_real_index()
        sequence.logits, sequence.last_pass = logits, range(index, index + 1)

    def prefill(self, sequences: list[Sequence]) -> None:
        """As `compute`, but equal sequences run as one, and share all their pages."""
        firsts: dict[object, Sequence] = {}
        leaders = {
            s: firsts.setdefault(s if s.row.gaps else s.row.tokens.tobytes(), s) for s in sequences
        }
        self.compute(dict.fromkeys(firsts.values()))
        for sequence, leader in leaders.items():
            if sequence is not leader:
                self._runtime.rows.share_prefix(sequence.row, leader.row, leader.row.n_cached)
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
                self.compute({sequence: None})
            elif row.n_cached < n_real or row.regime != regime:
                then = sequence.fork()
                then.truncate(length)
                self._runtime.logits({then.row: 1}, self._pace)
                self._runtime.rows.share_prefix(row, then.row, n_real)
        except CacheFullError:
            # Compacting is the way out of a full pool, so the newest token may wait for the room.
            if row.n_cached < n_real - 1:
                raise

    def scores(self, pairs: list[tuple[Sequence, list[int]]]) -> list[NDArray[np.float32]]:
        """For each sequence and tokens to follow it: each token's log-probability, in the regime of
        the tokens before it."""
        rows, regime_of = self._runtime.rows, self._runtime.architecture.rope.regime_of
        found, followers, places = [], {}, {}
        for sequence, tokens in pairs:
            check_scorable(extent := sequence.row.extent, len(tokens), rows.n_positions)
            found.append(scores := np.empty(len(tokens), np.float32))
            start = 0
            if tokens and sequence.logits is not None:
                shifted = sequence.logits.values - sequence.logits.values.max()
                scores[0], start = shifted[tokens[0]] - np.log(np.exp(shifted).sum()), 1
            for _, run in itertools.groupby(
                map(regime_of, range(extent + start, extent + len(tokens)))
            ):
                end, row = start + len(list(run)), rows.fork(sequence.row)
                row.tokens.extend(tokens[: end - 1])
                followers[row], places[row], start = tokens[start:end], scores[start:end], end
        # A continuation that crosses the rope threshold needs no room for both its passes at once.
        for regime in sorted({regime_of(row.extent) for row in followers}):
            own = {r: followers.pop(r) for r in list(followers) if regime_of(r.extent) == regime}
            for row, values in self._runtime.log_probabilities(own, self._pace).items():
                places[row][:] = values
                rows.uncache(row, 0)
        return found

    def of_last_pass(self, sequences: list[Sequence], hidden: bool) -> Logits:
        """[n_sequences, longest pass, vocab_size or hidden_size]; zeros where there is no token."""
        passes = {}
        for sequence in dict.fromkeys(sequences):
            last = sequence.last_real_index()
            span = sequence.last_pass or range(last, last + 1)
            # The sequence as it then stood, which may have been in another regime.
            then = sequence.fork()
            then.truncate(span.stop)
            real = [i for i, index in enumerate(span) if not sequence.is_padding(index)]
            passes[sequence] = then.row, real, len(span)
        arch = self._runtime.architecture
        width = max(size for _, _, size in passes.values())
        result = np.zeros(
            (len(sequences), width, arch.hidden_size if hidden else arch.vocab_size), np.float32
        )
        outs = dict(zip(sequences, result, strict=True))
        places = {row: [outs[s][i] for i in real] for s, (row, real, _) in passes.items() if real}
        self._runtime.fill(places, self._pace, hidden)
        for sequence, out in zip(sequences, result, strict=True):
            out[:] = outs[sequence]  # a sequence may stand for several beams
        return result
