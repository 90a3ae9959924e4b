"""The Generator: it validates, delegates and documents."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from kvext.adapters import Adapters
from kvext.checks import (
    INT32_MAX,
    checked_choice,
    checked_flag,
    checked_floats,
    checked_ids,
    checked_int,
    checked_items,
    checked_row_of_ids,
)
from kvext.core import ModelCore
from kvext.errors import InputError, TerminatedError, shown
from kvext.model import Model, core_of
from kvext.params import GeneratorParams, setup_for
from kvext.saving import atomic_file, generators
from kvext.search.options import SearchOptions
from kvext.search.padding import Padded
from kvext.search.search import Search
from kvext.settings import Settings
from kvext.setups import grammar_for
from kvext.text.reply import Reply
from kvext.text.stop_strings import checked_stop


class Generator:
    """Rows of tokens that can be appended to, extended by the model and rewound, in any order.

    A row's logits are always those of a fresh forward pass over its tokens. A call that raises
    leaves the generator as it was.
    """

    def __init__(self, model: Model, params: GeneratorParams) -> None:
        self._model = core_of(model)
        with self._model.runtime.exclusive():
            self._search: Search | None = Search(setup_for(model, params))

    def append_tokens(self, tokens: Any, row: int | None = None, *, padded: bool = True) -> None:
        """Add token ids to every row, or literally to one, and run the model on them. With
        `padded=False`, each row has its own list, of any length, and no id is padding."""
        size = self._model.vocab_size
        if checked_flag("padded", padded) or row is not None:
            ids = checked_ids("tokens", tokens, size)
            with self._editing(row) as search:
                search.append_padded(ids, row)
            return
        n_rows = self._open().n_prompts(row)
        given = list(
            itertools.islice(checked_items("tokens", tokens, "a list of rows"), n_rows + 1)
        )
        rows = [checked_row_of_ids(f"tokens[{i}]", each, size) for i, each in enumerate(given)]
        if len(rows) != n_rows or not any(rows):
            raise InputError(
                f"tokens is {shown(tokens)}, but must hold a list of ids for each of the "
                f"{n_rows} rows, and at least one id"
            )
        with self._editing() as search:
            search.append([Padded([], each, []) for each in rows], row)

    def append_embeddings(self, rows: Any, row: int | None = None) -> None:
        """Add [n, hidden_size] vectors in place of tokens' embeddings. Each shows as the id -1."""
        vectors = checked_floats("rows", rows)
        width = self._model.runtime.architecture.hidden_size
        if vectors.ndim != 2 or vectors.shape[1] != width or not vectors.size:
            raise InputError(
                f"rows has shape {list(vectors.shape)}, but must be [n, {width}], n > 0"
            )
        if not np.isfinite(vectors).all():
            raise InputError("rows holds NaN or infinity, but must be finite")
        with self._editing(row) as search:
            search.append_embeddings(vectors, row)

    def generate_next_token(self) -> None:
        """Choose one more token for each row. End-of-sequence only ends a row."""
        with self._editing() as search:
            search.step()

    def rewind_to(self, length: int, row: int | None = None) -> None:
        """Keep the first `length` tokens and release the pages behind them."""
        with self._editing(row) as search:
            search.truncate(length, row)

    def stream(
        self, max_new_tokens: int | None = None, stop: str | Iterable[str] | None = ()
    ) -> Iterator[str]:
        """Generate, and yield the text as it comes, up to but without the first stop string."""
        options = self._open().setup.options
        if (n_rows := options.n_rows * options.num_beams) > 1:
            raise InputError(f"stream needs one row and one beam, but there are {n_rows}")
        limit = INT32_MAX if max_new_tokens is None else max_new_tokens
        codec, limit = self._model.codec, checked_int("max_new_tokens", limit)
        return self._pieces(
            Reply(codec, self.get_sequence(0)[-16:].tolist(), limit, checked_stop(stop))
        )

    def fork(self) -> Self:
        """An independent generator in the same state, which shares pages until either writes."""
        with self._exclusive() as search:
            return self._around(self._model, search.fork())

    def score(self, tokens: Any, row: int | None = None) -> NDArray[np.float32]:
        """Each token's log-probability, were they to follow. It changes nothing."""
        ids = checked_row_of_ids("tokens", tokens, self._model.vocab_size)
        with self._exclusive() as search:
            return search.score(ids, row)

    def compact(self, keep_index: Any, row: int | None = None) -> None:
        """Keep only the tokens at those ascending indices, with their positions and K/V."""
        with self._editing(row) as search:
            search.compact(keep_index, row)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to go on from here. The file is replaced atomically."""
        save_with_notes(self, path, {})

    @classmethod
    def load(cls, model: Model, path: str | os.PathLike[str]) -> Self:
        """The generator that was saved there, with the same model at the same precision."""
        return cls._around(core_of(model), generators.load(core_of(model), path)[0])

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
        """For "logits": [n_rows, n_tokens, vocab_size], at each token of the last forward pass.
        For "hidden_states": the final normed states there, [n_rows, n_tokens, hidden_size]."""
        hidden = checked_choice("name", name, ("logits", "hidden_states")) != "logits"
        with self._exclusive() as search:
            return search.output_of_last_pass(hidden)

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

    def set_search_options(self, **options: Any) -> None:
        """Change the named options from the next step on. Those that fix the rows cannot change."""
        with self._editing() as search:
            new = self._model.updated(search.setup.options, options)
            search.change(replace(search.setup, options=new), reseeds="random_seed" in options)

    def set_guidance(
        self, type: str | None, data: str | dict[str, Any] = "", enable_ff_tokens: bool = False
    ) -> None:
        """As `GeneratorParams.set_guidance`, starting at the next token. None ends the grammar."""
        with self._editing() as search:
            grammar = grammar_for(self._model, "" if type is None else type, data, enable_ff_tokens)
            search.change(replace(search.setup, grammar=grammar), restarts_grammar=True)

    def set_active_adapter(self, adapters: Adapters | None, name: str | None) -> None:
        """Run all tokens, earlier ones too, with that adapter. The name None is the base model."""
        with self._editing() as search:
            search.change(replace(search.setup, adapter=self._model.adapter(adapters, name)))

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
        with self._model.runtime.exclusive(owner=self):
            search, self._search = self._search, None
        if search is not None:
            search.discard()

    def __reduce__(self) -> NoReturn:
        self._model.runtime.__reduce__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    @classmethod
    def _around(cls, model: ModelCore, search: Search) -> Self:
        generator = cls.__new__(cls)
        generator._model, generator._search = model, search  # noqa: SLF001
        return generator

    def _pieces(self, reply: Reply) -> Iterator[str]:
        has_ended = bool(reply.stop_reason)
        while not has_ended:
            with self._editing() as search:
                piece = ""
                try:
                    if not search.has_finished():
                        search.step()
                        if search.stop_reason(0) != "eos":
                            piece = reply.add(search.next_tokens().item())
                except TerminatedError:
                    has_ended = True
                if has_ended := has_ended or search.has_finished() or bool(reply.stop_reason):
                    piece += reply.rest(may_go_on=not search.has_finished())
                    search.paused_by = reply.stop_reason or search.paused_by
            if piece:
                yield piece

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[Search]:
        with self._model.runtime.exclusive(owner=self) as is_outermost:
            if is_outermost:  # Ctrl-C may have cut short the undoing of an earlier call
                self._open().undo()
            yield self._open()

    @contextlib.contextmanager
    def _editing(self, row: int | None = None) -> Iterator[Search]:
        with self._model.runtime.exclusive(self._undo, owner=self):
            (search := self._open()).undo()
            search.begin_edit(row)
            yield search
            search.end_edit()

    def _undo(self) -> None:
        if self._search:
            self._search.undo()

    def _open(self) -> Search:
        if (search := self._search) is None:
            raise InputError("this generator is closed")
        return search


def save_with_notes(
    generator: Generator, path: str | os.PathLike[str], notes: dict[str, Any]
) -> None:
    with atomic_file.replacing(path) as file, generator._exclusive() as search:  # noqa: SLF001
        generators.write(file, generator._model, search, notes)  # noqa: SLF001


def load_with_notes(
    model: Model, path: str | os.PathLike[str]
) -> tuple[Generator, SearchOptions, Settings]:
    search, notes = generators.load(core_of(model), path)
    return Generator._around(core_of(model), search), search.setup.options, notes  # noqa: SLF001
