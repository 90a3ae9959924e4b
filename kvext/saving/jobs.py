"""Turns a generator's jobs into JSON and tensors, and back. docs/editing.md has the format."""

import math
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.runtime.logits import RowLogits
from kvext.saving.images import ImageReader, ImageWriter, placeholder_indices
from kvext.saving.pages import PageReader, PageWriter
from kvext.saving.state_file import Streamed
from kvext.saving.stored import StoredTensors
from kvext.search.beams import Beam, Beams
from kvext.search.job import Job
from kvext.search.search import Search
from kvext.search.sequence import APPENDED, EMBEDDING, Sequence
from kvext.settings import Settings

_STREAM_STOPS = {"": None, "stop": "stop", "length": "length"}
_BEAM_STOPS = {"": None, "eos": "eos", "length": "length"}


class Writer:
    """Collects what is saved of a search. What its rows share is stored once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._pages = PageWriter(search.core.runtime)
        self._images = ImageWriter(search.core.runtime.architecture)
        self._arrays: dict[str, NDArray[Any]] = {}
        self._embeddings: dict[int, tuple[int, Any]] = {}  # by id: its stored id, and its vector

    def contents(self) -> tuple[dict[str, Any], dict[str, Streamed]]:
        """Return the values that go into the file's JSON, and its tensors."""
        search = self._search
        rows = [self._job(index, job) for index, job in enumerate(search.jobs)]
        if self._embeddings:
            vectors = [vector for _, vector in self._embeddings.values()]
            self._arrays["embeddings"] = np.stack(vectors)
        self._arrays |= self._images.arrays()
        if search.given_logits is not None:
            self._arrays["given_logits"] = search.given_logits
        tensors = {
            name: Streamed.of(torch.tensor(values, device="cpu"))
            for name, values in self._arrays.items()
        }
        values = {"rows": rows, "paused_by": search.stream_stop or ""}
        return values | self._images.values(), tensors | self._pages.tensors()

    def _job(self, index: int, job: Job) -> dict[str, Any]:
        values: dict[str, Any] = {"next_token": job.next_token, "has_shown_end": job.has_shown_end}
        if job.beams:
            live, finished, stop_reason = job.beams
            values = {
                "log_probabilities": [beam.log_probability for beam in live + finished],
                "n_live": len(live),
                "stop_reason": stop_reason or "",
                "is_resting": job.next_token is not None,
            }
        sequences = [
            self._sequence(f"{index}.{number}", sequence)
            for number, sequence in enumerate(job.all_sequences())
        ]
        return values | {"random": job.random.state(), "sequences": sequences}

    def _sequence(self, name: str, sequence: Sequence) -> dict[str, Any]:
        if sequence.row.tree:
            sequence = sequence.fork()  # A fork has no draft, and the sequence keeps its own.
        row = sequence.row
        tokens = np.array(sequence.tokens)
        tokens[placeholder_indices(sequence)] = 0  # A negative one would name an embedding.
        tokens[tokens == EMBEDDING] = [
            self._stored_id(row.tokens[index], vector) for index, vector in row.embeddings.items()
        ]
        parts: dict[str, Iterable[int]] = {
            "tokens": tokens,
            "padding": sequence.padding,
            "positions": row.positions(0, len(row.tokens)),
            **self._pages.tables(row),
            **self._images.parts(sequence),
            "trail": sequence.history,
            "trail_indices": sequence.history_indices,
        }
        for part, values in parts.items():
            self._arrays[f"{name}.{part}"] = np.array(values, np.int32)
        if sequence.logits is not None:
            self._arrays[f"{name}.logits"] = sequence.logits.values
        return {
            "n_cached": row.n_cached,
            "regime": row.regime,
            "grammar_starts": list(sequence.grammar_starts),
            "ended_by": sequence.ended_by,
            "is_full": sequence.is_full,
            "last_pass_start": sequence.last_pass.start,
            "last_pass_end": sequence.last_pass.stop,
        }

    def _stored_id(self, embedding_id: int, vector: Any) -> int:
        """Return an embedding's id in the file: -1 for the first, -2 for the second, and so on."""
        entry = -1 - len(self._embeddings), vector
        return self._embeddings.setdefault(embedding_id, entry)[0]


class Reader:
    """Fills a new search from a file. Anyone can write a good checksum, so all is checked."""

    def __init__(
        self, search: Search, state: Settings, stored: StoredTensors, is_stale: bool
    ) -> None:
        """With `is_stale`, drop the K/V and logits: their weights were rounded in another way."""
        runtime = search.core.runtime
        self._search = search
        self._state = state
        self._stored = stored
        self._is_stale = is_stale
        self._rows = runtime.rows
        self._vocab_size = runtime.architecture.vocab_size
        self._pages = PageReader(runtime, stored)
        self._images = ImageReader(runtime.architecture, state, stored)
        vectors = stored.floats("embeddings", None, runtime.architecture.hidden_size)
        self._vectors = [] if vectors is None else list(vectors)
        self._embedding_ids = runtime.rows.embedding_ids(len(self._vectors))

    def restore(self) -> None:
        search = self._search
        rows = self._state.items("rows", len(search.jobs)).sections()
        for index, (job, values) in enumerate(zip(search.jobs, rows, strict=True)):
            self._job(index, job, values)
        search.stream_stop = self._state.choice("paused_by", "", _STREAM_STOPS)
        given_logits = self._stored.floats("given_logits", None, self._vocab_size)
        if given_logits is not None:
            search.set_logits(given_logits)
        self._pages.restore()

    def _job(self, index: int, job: Job, values: Settings) -> None:
        num_beams = job.options.num_beams
        entries = values.items("sequences").sections()
        if not 0 < len(entries) <= 2 * num_beams:
            raise values.error(f"there are {len(entries)} sequences, for {num_beams} beams")
        sequences = [self._sequence(f"{index}.{n}", entry) for n, entry in enumerate(entries)]
        job.random.resume(values.section("random"))
        if not job.beams:
            job.sequence = sequences[0]
            job.next_token = self._token(values, "next_token")
            job.has_shown_end = values.flag("has_shown_end", False)
            return
        stored = values.items("log_probabilities", len(sequences))
        totals = [stored.number(key, low=-math.inf) for key in stored.values]
        beams = tuple(map(Beam, sequences, totals))
        n_live = values.size("n_live", high=min(len(beams), num_beams))
        stop_reason = values.choice("stop_reason", None, _BEAM_STOPS)
        job.set_beams(Beams(beams[:n_live], beams[n_live:], stop_reason))
        job.next_token = job.core.token_ids.pad if values.flag("is_resting", False) else None

    def _sequence(self, name: str, values: Settings) -> Sequence:
        sequence = Sequence(self._rows)
        self._read_tokens(name, sequence)
        self._images.restore(name, sequence)
        self._read_history(name, sequence, values)
        row = sequence.row
        row.adapter = self._search.options.adapter
        row.regime = values.size("regime", low=0, high=1)
        n_cached = values.size("n_cached", low=0, high=len(row.tokens))
        logits = self._stored.floats(f"{name}.logits", self._vocab_size)
        # K/V that is only too coarse stays in a compacted row, which could not compute it again.
        if not self._is_stale and (row.gaps or not self._pages.is_too_coarse):
            self._pages.add(name, row, n_cached)
            sequence.logits = None if logits is None else RowLogits(logits)
        sequence.ended_by = self._token(values, "ended_by")
        sequence.is_full = values.flag("is_full", False)
        start = values.size("last_pass_start", low=0, high=len(sequence))
        end = values.size("last_pass_end", low=0, high=len(sequence))
        sequence.last_pass = range(start, end)
        return sequence

    def _read_tokens(self, name: str, sequence: Sequence) -> None:
        tokens = self._stored.ints(f"{name}.tokens", None, -len(self._vectors), self._vocab_size)
        limit = self._search.options.max_length
        if len(tokens) > limit:
            raise self._state.error(f"{name} has {len(tokens)} tokens, but max_length is {limit}")
        sequence.tokens = array("i", np.maximum(tokens, EMBEDDING).tolist())
        sequence.padding = self._stored.ascending(f"{name}.padding", None, len(tokens))
        if np.any(tokens[sequence.padding] < 0):
            raise self._state.error(f"{name} has an embedding as padding")
        real = np.delete(tokens, sequence.padding).tolist()
        row = sequence.row
        row.tokens.extend(t if t >= 0 else self._embedding_ids[-1 - t] for t in real)
        row.embeddings = {index: self._vectors[-1 - t] for index, t in enumerate(real) if t < 0}
        positions = self._stored.ascending(f"{name}.positions", len(real), self._rows.n_positions)
        row.set_positions(positions)

    def _read_history(self, name: str, sequence: Sequence, values: Settings) -> None:
        history = self._stored.ints(f"{name}.trail", None, APPENDED, self._vocab_size).tolist()
        n_real = len(sequence.row.tokens)
        indices = self._stored.ascending(f"{name}.trail_indices", n_real, len(history))
        sequence.history = array("i", history)
        sequence.history_indices = array("i", indices)
        if "grammar_starts" in values:  # Version 1 has none.
            stored = values.items("grammar_starts")
            starts = [stored.size(key, low=0, high=len(history)) for key in stored.values]
            sequence.grammar_starts = tuple(sorted(starts)) or (0,)

    def _token(self, values: Settings, key: str) -> int | None:
        return values.size(key, low=0, high=self._vocab_size - 1) if key in values else None
