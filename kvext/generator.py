"""The Generator: it validates, delegates and documents."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError, checked_ids, checked_type
from kvext.model import Model
from kvext.params import GeneratorParams
from kvext.search.search import Search


class Generator:
    """A sequence that can be appended to, extended by the model and rewound, in any order.

    Its logits are always those of a fresh forward pass over its tokens. A call that raises
    leaves it as it was.
    """

    def __init__(self, model: Model, params: GeneratorParams) -> None:
        checked_type("model", model, Model, "a kvext.Model")
        checked_type("params", params, GeneratorParams, "a kvext.GeneratorParams")
        self._runtime = model._runtime
        self._token_ids = model._token_ids
        self._options = params._options.updated({}, self._runtime.architecture.context_length)
        with self._runtime.exclusive():
            self._search: Search | None = self._new_search()

    def append_tokens(self, tokens: Any) -> None:
        """Add token ids, as a list, array or tensor, and run the model on them."""
        ids = checked_ids("tokens", tokens, self._runtime.architecture.vocab_size)
        with self._exclusive() as search:
            search.append(ids)

    def generate_next_token(self) -> None:
        """Choose one more token. End-of-sequence is not stored: it only ends the row."""
        with self._exclusive() as search:
            search.step()

    def rewind_to(self, length: int) -> None:
        """Keep the first `length` tokens and release the pages behind them."""
        with self._exclusive() as search:
            search.truncate(length)

    def get_logits(self) -> NDArray[np.float32]:
        """[n_rows, 1, vocab_size]: the raw logits that follow the last token."""
        with self._exclusive() as search:
            return search.logits()[:, None]

    def get_sequence(self, index: int) -> NDArray[np.int32]:
        """A copy of that row's tokens, prompt included."""
        with self._exclusive() as search:
            return search.sequence(index)

    def get_next_tokens(self) -> NDArray[np.int32]:
        """[n_rows]: the tokens just chosen or, after any other edit, each row's last."""
        with self._exclusive() as search:
            return search.next_tokens()

    def token_count(self) -> int:
        with self._exclusive() as search:
            return search.length()

    def is_done(self) -> bool:
        """Whether generation reached end-of-sequence or `max_length`. An edit reopens it."""
        with self._exclusive() as search:
            return search.is_done()

    def reset(self) -> None:
        """Become as new, random state included."""
        with self._exclusive() as search:
            search.truncate(0)
            self._search = self._new_search()

    def close(self) -> None:
        """Release the pages now, not at garbage collection. Only `close` may be called again."""
        with self._runtime.exclusive():
            if self._search is not None:
                self._search.truncate(0)
                self._search = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _new_search(self) -> Search:
        return Search(self._runtime, self._options, self._token_ids)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[Search]:
        with self._runtime.exclusive():
            if self._search is None:
                raise InputError("this generator is closed")
            yield self._search
