"""Guesses the tokens that will follow a row. A wrong guess costs time, and nothing else."""

from array import array

from kvext.cache.row import common_prefix
from kvext.errors import CacheFullError
from kvext.runtime.runtime import Chunking, Runtime
from kvext.sampling.inputs import SamplingInput
from kvext.sampling.sampler import sample_all
from kvext.search.sequence import Sequence


class NgramDrafter:
    """Proposes what followed when the last few tokens last occurred."""

    def __init__(self, size: int) -> None:
        self._size = size

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        """Return up to `count` tokens to follow a sequence that has no draft."""
        tokens = sequence.row.tokens
        end = sequence.ngram_index(self._size).last_end(tokens, len(tokens))
        if end is None:
            return []
        # If the match is near the end, the text is in a loop, so the draft goes round it again.
        following = tokens[end : end + count]
        # An embedding has a negative id, which no draft may hold.
        return [max(following[i % len(following)], 0) for i in range(count)]


class ModelDrafter:
    """Proposes a smaller model's greedy tokens. Its row follows the sequence through every edit."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._row = runtime.rows.new()
        # The `history_indices` that it last saw, their number then, and how many tokens of
        # our row they gave. Any edit but an extension replaces that array.
        self._last_read: tuple[array[int] | None, int, int] = None, 0, 0

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        """Return up to `count` tokens to follow a sequence that has no draft."""
        if sequence.n_real + count > self._runtime.rows.n_positions:
            return []
        try:
            # This thread holds its own model's lock, so waiting for another could deadlock.
            drafted = self._runtime.transactions.run_if_free(lambda: self._run(sequence, count))
        except CacheFullError:
            return []
        return drafted or []

    def _run(self, sequence: Sequence, count: int) -> list[int]:
        row = self._row
        self._follow(sequence)
        length = len(row.tokens)
        for _ in range(count):
            [logits] = self._runtime.logits({row: 1}, Chunking())[row]
            row.tokens.append(sample_all([SamplingInput(logits)])[0].token)
        return row.tokens[length:].tolist()

    def _follow(self, sequence: Sequence) -> None:
        """Give our row the sequence's tokens, less its embeddings, and keep what K/V it can."""
        row = self._row
        row.salt = sequence.row.salt
        source, n_read, n_same = self._last_read
        self._last_read = None, 0, 0
        if source is not sequence.history_indices:
            n_read = n_same = 0
        new = [token for token in sequence.row.tokens[n_read:] if token >= 0]
        n_guessed = common_prefix(row.tokens[n_same:], new)
        self._runtime.rows.truncate(row, n_same + n_guessed)
        row.tokens.extend(new[n_guessed:])
        self._last_read = sequence.history_indices, sequence.n_real, len(row.tokens)
