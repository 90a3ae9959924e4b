"""The Generator: it validates, delegates and documents."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from kvext import saving, state_file
from kvext.errors import (
    INT32_MAX,
    InputError,
    checked_choice,
    checked_floats,
    checked_ids,
    checked_int,
    checked_row_of_ids,
    checked_type,
)
from kvext.model import Model
from kvext.params import GeneratorParams
from kvext.search.savepoint import Savepoint
from kvext.search.search import Search
from kvext.search.streaming import Streaming
from kvext.text.stop_strings import StopStrings
from kvext.text.stream import TextStream


class Generator:
    """Rows of tokens that can be appended to, extended by the model and rewound, in any order.

    A row's logits are always those of a fresh forward pass over its tokens. A call that raises
    leaves the generator as it was.
    """

    def __init__(self, model: Model, params: GeneratorParams) -> None:
        checked_type("model", model, Model, "a kvext.Model")
        checked_type("params", params, GeneratorParams, "a kvext.GeneratorParams")
        self._model = model
        with model._runtime.exclusive():
            self._search: Search | None = Search(params._setup(model))

    def append_tokens(self, tokens: Any, row: int | None = None) -> None:
        """Add token ids to every row, or literally to one, and run the model on them."""
        ids = checked_ids("tokens", tokens, self._model._runtime.architecture.vocab_size)
        with self._editing() as search:
            search.append(ids, row)

    def append_embeddings(self, rows: Any, row: int | None = None) -> None:
        """Add [n, hidden_size] vectors in place of tokens' embeddings. Each shows as the id -1."""
        vectors = checked_floats("rows", rows)
        width = self._model._runtime.architecture.hidden_size
        if vectors.ndim != 2 or vectors.shape[1] != width or not vectors.size:
            raise InputError(
                f"rows has shape {list(vectors.shape)}, but must be [n, {width}], n > 0"
            )
        if not np.isfinite(vectors).all():
            raise InputError("rows holds NaN or infinity, but must be finite")
        with self._editing() as search:
            search.append_embeddings(vectors, row)

    def generate_next_token(self) -> None:
        """Choose one more token for each row. End-of-sequence only ends a row."""
        with self._editing() as search:
            search.step()

    def rewind_to(self, length: int, row: int | None = None) -> None:
        """Keep the first `length` tokens and release the pages behind them."""
        with self._editing() as search:
            search.truncate(length, row)

    def stream(
        self, max_new_tokens: int | None = None, stop: str | Iterable[str] = ()
    ) -> Iterator[str]:
        """Generate, and yield the text as it comes, up to but without the first stop string."""
        options = self._open().setup.options
        if (n_rows := options.n_rows * options.num_beams) > 1:
            raise InputError(f"stream needs one row and one beam, but there are {n_rows}")
        limit = INT32_MAX if max_new_tokens is None else max_new_tokens
        decode = partial(self._model._codec.decode, skip_special=True)
        text = TextStream(decode, after=self.get_sequence(0)[-16:].tolist())
        return self._pieces(
            Streaming(text, checked_int("max_new_tokens", limit), StopStrings(stop))
        )

    def fork(self) -> Self:
        """An independent generator in the same state, which shares pages until either writes."""
        with self._exclusive() as search:
            return self._around(self._model, search.fork())

    def score(self, tokens: Any, row: int | None = None) -> NDArray[np.float32]:
        """Each token's log-probability, were they to follow. It changes nothing."""
        ids = checked_row_of_ids("tokens", tokens, self._model._runtime.architecture.vocab_size)
        with self._exclusive() as search:
            return search.score(ids, row)

    def compact(self, keep_index: Any, row: int | None = None) -> None:
        """Keep only the tokens at those ascending indices, with their positions and K/V."""
        with self._editing() as search:
            search.compact(keep_index, row)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to go on from here. The file is replaced atomically."""
        self._save(path, {})

    @classmethod
    def load(cls, model: Model, path: str | os.PathLike[str]) -> Self:
        """The generator that was saved there, with the same model at the same precision."""
        checked_type("model", model, Model, "a kvext.Model")
        return cls._around(model, saving.load(model, path)[0])

    def get_logits(self) -> NDArray[np.float32]:
        """[n_rows, 1, vocab_size]: the raw logits that follow each row's last token."""
        with self._exclusive() as search:
            return search.logits()[:, None]

    def set_logits(self, logits: Any) -> None:
        """Have the next step choose from these logits. Any edit discards them."""
        values = checked_floats("logits", logits)
        with self._exclusive() as search:
            search.set_logits(values)

    def get_output(self, name: str) -> NDArray[np.float32]:
        """For "logits": [n_rows, n_tokens, vocab_size], at each token of the last forward pass."""
        checked_choice("name", name, ("logits",))
        with self._exclusive() as search:
            return search.logits_of_last_pass()

    def get_sequence(self, index: int) -> NDArray[np.int32]:
        """A copy of row `index // num_return_sequences`, at the rank that is the remainder."""
        with self._exclusive() as search:
            return search.sequence(index)

    def get_next_tokens(self) -> NDArray[np.int32]:
        """[n_rows]: the tokens just chosen or, after any other edit, each row's last."""
        with self._exclusive() as search:
            return search.next_tokens()

    def token_count(self, row: int | None = None) -> int:
        """The length of that row or of the longest, padding included."""
        with self._exclusive() as search:
            return search.length(row)

    def is_done(self) -> bool:
        """Whether every row has stopped generating. An edit reopens a row."""
        with self._exclusive() as search:
            return search.is_done()

    def stop_reason(self, row: int = 0) -> str | None:
        """None, "eos", "length", "stop" or "cancelled"."""
        with self._exclusive() as search:
            return search.stop_reason(row)

    def set_runtime_option(self, key: str, value: str) -> None:
        """("terminate_session", "1") cancels from any thread, even mid-prefill; "0" resumes."""
        checked_choice("key", key, ("terminate_session",))
        self._open().termination.is_set = checked_choice(key, value, ("0", "1")) == "1"

    def snapshot_state(self) -> None:
        """Needs to do nothing: every earlier state can be rewound to."""
        self._open()

    def reset(self) -> None:
        """Become as new, random state included."""
        with self._exclusive() as search:
            self._search = Search(search.setup)
        search.discard()

    def close(self) -> None:
        """Release the pages now, not at garbage collection. Only `close` may be called again."""
        with self._model._runtime.lock:
            search, self._search = self._search, None
        if search is not None:
            search.discard()

    def __reduce__(self) -> NoReturn:
        self._model._runtime.__reduce__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    @classmethod
    def _around(cls, model: Model, search: Search) -> Self:
        generator = cls.__new__(cls)
        generator._model, generator._search = model, search
        return generator

    def _save(self, path: str | os.PathLike[str], notes: dict[str, Any]) -> None:
        with self._exclusive() as search:
            state, tensors = saving.snapshot(self._model, search)
        state_file.write(path, state | {"notes": notes}, tensors)

    def _pieces(self, streaming: Streaming) -> Iterator[str]:
        while not streaming.has_ended:
            with self._editing() as search:
                piece = streaming.advance(search)
            if piece:
                yield piece

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[Search]:
        with self._model._runtime.exclusive():
            yield self._open()

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Search]:
        runtime = self._model._runtime
        with runtime.lock, runtime.exclusive(Savepoint(search := self._open()).restore):
            yield search

    def _open(self) -> Search:
        if (search := self._search) is None:
            raise InputError("this generator is closed")
        return search
