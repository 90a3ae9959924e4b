"""Guesses at the tokens that will follow a row. A wrong one costs time, and nothing else."""

from array import array
from typing import Protocol

from kvext.cache.planner import common_prefix
from kvext.runtime.runtime import Pace, Runtime
from kvext.sampling.inputs import SamplingInput
from kvext.sampling.sampler import sample_all


class Drafter(Protocol):
    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        """Up to `count` tokens to follow these."""


class NgramDrafter:
    """What followed when the last few tokens last occurred."""

    def __init__(self, size: int) -> None:
        self._size = size

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        text, key, width = tokens.tobytes(), tokens[-self._size :].tobytes(), tokens.itemsize
        start = text.rfind(key, 0, len(text) - width)
        while start > 0 and start % width:  # a match that straddles tokens
            start = text.rfind(key, 0, start + len(key) - 1)
        if start < 0:
            return []
        # A match near the end means a loop, which goes round again.
        following = tokens[start // width + self._size :][:count]
        return [max(following[i % len(following)], 0) for i in range(count)]


class ModelDrafter:
    """A smaller model's greedy choices. Its own row follows the tokens through every edit."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._row = runtime.rows.new()

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        runtime, row = self._runtime, self._row
        if len(tokens) + count > runtime.rows.n_positions:
            return []
        known = [token for token in tokens if token >= 0]  # it has no use for embeddings
        with runtime.if_free() as is_free:
            if not is_free:
                return []
            with runtime.exclusive():
                runtime.rows.truncate(row, common_prefix(row.tokens, known))
                row.tokens.extend(known[len(row.tokens) :])
                for _ in range(count):
                    [logits] = runtime.logits({row: 1}, Pace())[row]
                    row.tokens.append(sample_all([SamplingInput(logits)])[0].token)
        return row.tokens[len(known) :].tolist()
