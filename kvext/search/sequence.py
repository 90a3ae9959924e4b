"""One row as its user sees it."""

import bisect
from array import array
from collections.abc import Iterable

from kvext.cache.rows import Rows
from kvext.runtime.runtime import Logits


class Sequence:
    """The visible tokens, padding included. `row` holds those of them that reach the model."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.row = rows.new()
        self.tokens = array("i")
        self._padding: list[int] = []  # ascending indices into `tokens`
        self.logits: Logits | None = None  # that follow the row, if known
        self.stop_reason: str | None = None
        self.next_token: int | None = None  # the last step's choice, which may not be stored

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: list[int]) -> None:
        if tokens:
            self.logits = self.stop_reason = self.next_token = None
            self.tokens.extend(tokens)
            self.row.tokens.extend(tokens)

    def pad(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._padding.append(len(self.tokens))
            self.tokens.append(token)

    def truncate(self, length: int) -> None:
        length = min(length, len(self.tokens))
        del self._padding[bisect.bisect_left(self._padding, length) :]
        del self.tokens[length:]
        if (n_real := length - len(self._padding)) < len(self.row.tokens):
            self.logits = None
            self._rows.truncate(self.row, n_real)
        self.stop_reason = self.next_token = None
