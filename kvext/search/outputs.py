"""The model's logits for visible sequences, computed only when they are wanted."""

from collections.abc import Callable

import numpy as np

from kvext.runtime.logits import Logits, RowLogits
from kvext.runtime.runtime import Runtime
from kvext.search.sequence import Sequence


class Outputs:
    def __init__(
        self, runtime: Runtime, chunk_size: int, between_steps: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._settings = chunk_size, between_steps

    def last(self, sequences: list[Sequence]) -> list[RowLogits]:
        """[vocab_size] for each: the logits that follow it."""
        if stale := [s for s in dict.fromkeys(sequences) if s.logits is None]:
            found = self._runtime.logits({s.row: 1 for s in stale}, *self._settings)
            for sequence in stale:
                [sequence.logits] = found[sequence.row]
                index = sequence.last_real_index()
                sequence.last_pass = range(index, index + 1)
        return [sequence.logits for sequence in sequences if sequence.logits is not None]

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
        found = self._runtime.logits(wanted, *self._settings)
        width = max(size for _, _, size in passes.values())
        result = np.zeros(
            (len(sequences), width, self._runtime.architecture.vocab_size), np.float32
        )
        for out, (row, real, _) in zip(result, map(passes.__getitem__, sequences), strict=True):
            for index, logits in zip(real, found.get(row, ()), strict=True):
                out[index] = logits.values
        return result
