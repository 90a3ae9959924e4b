"""A search as JSON and tensors, and back. docs/editing.md has the format."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.runtime.logits import Logits, RowLogits
from kvext.search.search import Search
from kvext.search.sequence import APPENDED, EMBEDDING, Sequence, Trail
from kvext.settings import Settings

_PAUSES = {"": None, "stop": "stop", "length": "length"}
_KV_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Writer:
    """Pages and embeddings that sequences share are stored once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._runtime = search.setup.runtime
        self._tensors: dict[str, Tensor] = {}
        self._n_used: dict[int, int] = {}  # slots, by page
        self._page_numbers: dict[int, int] = {}
        self._embeddings: dict[int, tuple[int, Any]] = {}  # by id: its stored id, and its vector

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        search, lanes = self._search, []
        for i, request in enumerate(search.requests):
            sequences, values = request.state()
            entries = [self._sequence(f"{i}.{j}", each) for j, each in enumerate(sequences)]
            lanes.append(values | {"sequences": entries})
        self._tensors["kv"] = self._runtime.storage.read(self._n_used)
        if self._embeddings:
            vectors = [vector for _, vector in self._embeddings.values()]
            self._tensors["embeddings"] = torch.from_numpy(np.stack(vectors))
        if search.given is not None:
            self._tensors["given_logits"] = torch.tensor(search.given)
        return {"rows": lanes, "paused_by": search.paused_by or ""}, self._tensors

    def _sequence(self, name: str, sequence: Sequence) -> dict[str, Any]:
        row, size = sequence.row, self._runtime.rows.page_size
        for index, page in enumerate(row.pages):
            self._page_numbers.setdefault(page, len(self._page_numbers))
            n_slots = min(row.n_cached - index * size, size)
            self._n_used[page] = max(self._n_used.get(page, 0), n_slots)
        tokens = np.array(sequence.tokens)
        tokens[tokens == EMBEDDING] = [
            self._embeddings.setdefault(row.tokens[at], (-1 - len(self._embeddings), vector))[0]
            for at, vector in row.embeddings.items()
        ]
        parts: dict[str, Iterable[int]] = {
            "tokens": tokens,
            "padding": sequence.padding,
            "positions": row.positions(0, len(row.tokens)),
            "pages": [self._page_numbers[page] for page in row.pages],
            "trail": sequence.trail.entries,
            "trail_indices": sequence.trail.indices,
        }
        for part, values in parts.items():
            self._tensors[f"{name}.{part}"] = torch.from_numpy(np.array(values, np.int32))
        if sequence.logits is not None:
            self._tensors[f"{name}.logits"] = torch.tensor(sequence.logits.values)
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

    def __init__(self, search: Search, state: Settings, tensors: dict[str, Tensor]) -> None:
        self._search, self._state, self._tensors = search, state, tensors
        self._runtime = runtime = search.setup.runtime
        self._vocab_size = runtime.architecture.vocab_size
        self._kv = self._tensor("kv", _KV_TYPES, None, *runtime.storage.block.shape[1:])
        vectors = self._floats("embeddings", None, runtime.architecture.hidden_size)
        self._vectors = [] if vectors is None else list(vectors)
        self._embedding_ids = runtime.rows.embedding_ids(len(self._vectors))
        self._cached: list[tuple[Sequence, NDArray[np.int32], int]] = []  # its pages and n_cached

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
        if (given := self._floats("given_logits", None, self._vocab_size)) is not None:
            search.set_logits(given)

        pool = self._runtime.rows.pool
        self._runtime.rows.collect()
        pages = pool.take(len(self._kv))
        self._runtime.storage.write(pages, self._kv)
        for sequence, numbers, n_cached in self._cached:
            sequence.row.pages.extend(pages[number] for number in numbers)
            sequence.row.n_cached = n_cached
            pool.share(sequence.row.pages)
        pool.release(pages)

    def _sequence(self, name: str, values: Settings) -> Sequence:
        rows, sequence = self._runtime.rows, Sequence(self._runtime.rows)
        tokens = self._ints(f"{name}.tokens", None, -len(self._vectors), self._vocab_size)
        if len(tokens) > (limit := self._search.setup.options.max_length):
            raise self._state.error(f"{name} has {len(tokens)} tokens, but max_length is {limit}")
        sequence.tokens = array("i", np.maximum(tokens, EMBEDDING).tolist())
        sequence.padding = self._ascending(f"{name}.padding", None, len(tokens))
        row, real = sequence.row, np.delete(tokens, sequence.padding).tolist()
        if np.any(tokens[sequence.padding] < 0):
            raise self._state.error(f"{name} has an embedding as padding")
        row.tokens.extend(t if t >= 0 else self._embedding_ids[-1 - t] for t in real)
        row.embeddings = {at: self._vectors[-1 - t] for at, t in enumerate(real) if t < 0}
        row.set_positions(self._ascending(f"{name}.positions", len(real), rows.n_positions))
        row.regime = values.size("regime", low=0, high=1)
        n_cached = values.size("n_cached", low=0, high=len(real))
        pages = self._ints(f"{name}.pages", rows.pages_for(n_cached), 0, len(self._kv))
        self._cached.append((sequence, pages, n_cached))

        trail = self._ints(f"{name}.trail", None, APPENDED, self._vocab_size).tolist()
        indices = self._ascending(f"{name}.trail_indices", len(real), len(trail))
        sequence.trail, row.adapter = Trail(trail, indices), self._search.setup.adapter
        if "grammar_starts" in values:  # version 1 has none
            starts = values.items("grammar_starts")
            found = [starts.size(key, low=0, high=len(trail)) for key in starts.values]
            sequence.trail.starts = tuple(sorted(found)) or (0,)
        if (logits := self._floats(f"{name}.logits", self._vocab_size)) is not None:
            sequence.logits = RowLogits(logits)
        sequence.ended_by = self._token(values, "ended_by")
        sequence.is_full = values.flag("is_full", False)
        ends = (values.size(f"last_pass_{e}", low=0, high=len(tokens)) for e in ("start", "end"))
        sequence.last_pass = range(*ends)
        return sequence

    def _token(self, values: Settings, key: str) -> int | None:
        return values.size(key, low=0, high=self._vocab_size - 1) if key in values else None

    def _tensor(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
        """A size of None is free."""
        if (found := self._tensors.get(name)) is None:
            raise self._state.error(f"the tensor {name} is missing")
        sizes = zip(shape, found.shape, strict=False)
        fits = found.ndim == len(shape) and all(wanted in (None, size) for wanted, size in sizes)
        if not fits or found.dtype not in dtypes:
            raise self._state.error(
                f"{name} is {found.dtype} {list(found.shape)}, "
                f"but must be {dtypes[0]} {list(shape)}"
            )
        return found

    def _floats(self, name: str, *shape: int | None) -> Logits | None:
        if name not in self._tensors:
            return None
        return self._tensor(name, (torch.float32,), *shape).numpy().copy()

    def _ints(self, name: str, length: int | None, low: int, end: int) -> NDArray[np.int32]:
        values: NDArray[np.int32] = self._tensor(name, (torch.int32,), length).numpy()
        if (outside := values[(values < low) | (values >= end)]).size:
            raise self._state.error(f"{name} holds {outside[0]}, outside {low} to {end - 1}")
        return values

    def _ascending(self, name: str, length: int | None, end: int) -> list[int]:
        values = self._ints(name, length, 0, end)
        if np.any(np.diff(values) <= 0):
            raise self._state.error(f"{name} does not ascend")
        return list(values.tolist())
