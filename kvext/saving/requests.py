"""A search as JSON and tensors, and back. docs/editing.md has the format."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.runtime.logits import RowLogits
from kvext.saving.pages import PageReader, PageWriter
from kvext.saving.state_file import Streamed
from kvext.saving.stored import StoredTensors
from kvext.search.search import Search
from kvext.search.sequence import APPENDED, EMBEDDING, Sequence, Trail
from kvext.settings import Settings

_PAUSES = {"": None, "stop": "stop", "length": "length"}


class Writer:
    """Pages and embeddings that sequences share are stored once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._pages = PageWriter(search.setup.runtime)
        self._arrays: dict[str, NDArray[Any]] = {}
        self._embeddings: dict[int, tuple[int, Any]] = {}  # by id: its stored id, and its vector

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Streamed]]:
        search, lanes = self._search, []
        for i, request in enumerate(search.requests):
            sequences, values = request.state()
            entries = [self._sequence(f"{i}.{j}", each) for j, each in enumerate(sequences)]
            lanes.append(values | {"sequences": entries})
        if self._embeddings:
            vectors = [vector for _, vector in self._embeddings.values()]
            self._arrays["embeddings"] = np.stack(vectors)
        if search.given is not None:
            self._arrays["given_logits"] = search.given
        tensors = {
            name: Streamed.of(torch.tensor(values, device="cpu"))
            for name, values in self._arrays.items()
        }
        return {"rows": lanes, "paused_by": search.paused_by or ""}, tensors | self._pages.tensors()

    def _sequence(self, name: str, sequence: Sequence) -> dict[str, Any]:
        row, tokens = sequence.row, np.array(sequence.tokens)
        tokens[tokens == EMBEDDING] = [
            self._embeddings.setdefault(row.tokens[at], (-1 - len(self._embeddings), vector))[0]
            for at, vector in row.embeddings.items()
        ]
        parts: dict[str, Iterable[int]] = {
            "tokens": tokens,
            "padding": sequence.padding,
            "positions": row.positions(0, len(row.tokens)),
            **self._pages.tables(row),
            "trail": sequence.trail.entries,
            "trail_indices": sequence.trail.indices,
        }
        for part, values in parts.items():
            self._arrays[f"{name}.{part}"] = np.array(values, np.int32)
        if sequence.logits is not None:
            self._arrays[f"{name}.logits"] = sequence.logits.values
        return {
            "n_cached": row.n_cached,
            "regime": row.regime,
            "grammar_starts": list(sequence.trail.starts),
            "ended_by": sequence.ended_by,
            "is_full": sequence.is_full,
            "last_pass_start": sequence.last_pass.start,
            "last_pass_end": sequence.last_pass.stop,
        }


class Reader:
    """Anyone can write a good checksum, so every index is checked before it is used."""

    def __init__(
        self, search: Search, state: Settings, stored: StoredTensors, is_stale: bool
    ) -> None:
        """`is_stale`: its K/V and logits came from weights that were rounded in another way."""
        self._search, self._state, self._stored = search, state, stored
        self._runtime = runtime = search.setup.runtime
        self._vocab_size = runtime.architecture.vocab_size
        self._pages = PageReader(runtime, stored)
        self._is_stale = is_stale
        vectors = self._stored.floats("embeddings", None, runtime.architecture.hidden_size)
        self._vectors = [] if vectors is None else list(vectors)
        self._embedding_ids = runtime.rows.embedding_ids(len(self._vectors))

    def restore(self) -> None:
        """Into a new search with the same options."""
        search, width = self._search, self._search.setup.options.num_beams
        rows = self._state.items("rows", len(search.lanes))
        for i, (request, values) in enumerate(zip(search.requests, rows.sections(), strict=True)):
            entries = values.items("sequences").sections()
            if not 0 < len(entries) <= 2 * width:
                raise values.error(f"there are {len(entries)} sequences, for {width} beams")
            self._token(values, "next_token")
            sequences = [self._sequence(f"{i}.{j}", entry) for j, entry in enumerate(entries)]
            request.resume(sequences, values)
        search.paused_by = self._state.choice("paused_by", "", _PAUSES)
        if (given := self._stored.floats("given_logits", None, self._vocab_size)) is not None:
            search.set_logits(given)
        self._pages.restore()

    def _sequence(self, name: str, values: Settings) -> Sequence:
        rows, sequence = self._runtime.rows, Sequence(self._runtime.rows)
        tokens = self._stored.ints(f"{name}.tokens", None, -len(self._vectors), self._vocab_size)
        if len(tokens) > (limit := self._search.setup.options.max_length):
            raise self._state.error(f"{name} has {len(tokens)} tokens, but max_length is {limit}")
        sequence.tokens = array("i", np.maximum(tokens, EMBEDDING).tolist())
        sequence.padding = self._stored.ascending(f"{name}.padding", None, len(tokens))
        row, real = sequence.row, np.delete(tokens, sequence.padding).tolist()
        if np.any(tokens[sequence.padding] < 0):
            raise self._state.error(f"{name} has an embedding as padding")
        row.tokens.extend(t if t >= 0 else self._embedding_ids[-1 - t] for t in real)
        row.embeddings = {at: self._vectors[-1 - t] for at, t in enumerate(real) if t < 0}
        row.set_positions(self._stored.ascending(f"{name}.positions", len(real), rows.n_positions))
        row.regime = values.size("regime", low=0, high=1)
        n_cached = values.size("n_cached", low=0, high=len(real))
        # K/V that is only too coarse stays in a compacted row, which could not compute it again.
        is_kept = not self._is_stale and (bool(row.gaps) or not self._pages.is_too_coarse)
        if is_kept:
            self._pages.add(name, row, n_cached)

        trail = self._stored.ints(f"{name}.trail", None, APPENDED, self._vocab_size).tolist()
        indices = self._stored.ascending(f"{name}.trail_indices", len(real), len(trail))
        sequence.trail, row.adapter = Trail(trail, indices), self._search.setup.adapter
        if "grammar_starts" in values:  # version 1 has none
            starts = values.items("grammar_starts")
            found = [starts.size(key, low=0, high=len(trail)) for key in starts.values]
            sequence.trail.starts = tuple(sorted(found)) or (0,)
        if (
            logits := self._stored.floats(f"{name}.logits", self._vocab_size)
        ) is not None and is_kept:
            sequence.logits = RowLogits(logits)
        sequence.ended_by = self._token(values, "ended_by")
        sequence.is_full = values.flag("is_full", False)
        ends = (values.size(f"last_pass_{e}", low=0, high=len(tokens)) for e in ("start", "end"))
        sequence.last_pass = range(*ends)
        return sequence

    def _token(self, values: Settings, key: str) -> int | None:
        return values.size(key, low=0, high=self._vocab_size - 1) if key in values else None
