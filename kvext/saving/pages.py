"""Rows' K/V as stored tensors, and back. The file has a tensor for each layer and a page table for
each window, so it does not depend on how a model packs its layers into pages."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvext.cache.row import FREED, Row
from kvext.ops.backend import CELL
from kvext.runtime.runtime import Runtime
from kvext.saving.state_file import Streamed
from kvext.saving.stored import Ints, StoredTensors

_PARTS = ("kv", "kv_scales")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _groups_by_window(runtime: Runtime) -> dict[int, list[int]]:
    found = defaultdict(list)
    for group, window in enumerate(runtime.rows.windows):
        found[window].append(group)
    return found


class PageWriter:
    """Pages that rows share are stored once."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._groups = runtime, _groups_by_window(runtime)
        # For each window, by its groups' pages for the same tokens: their number in the file.
        self._numbers: dict[int, dict[tuple[int, ...], int]] = {w: {} for w in self._groups}
        self._n_used: dict[tuple[int, ...], int] = {}  # slots
        self._snapshots: dict[tuple[int, ...], int] = {}  # by its pages: its number in the file

    def tables(self, row: Row) -> dict[str, list[int]]:
        rows, found = self._runtime.rows, {}
        for window, groups in self._groups.items():
            numbers, table = self._numbers[window], []
            columns = (row.pages[group :: rows.n_groups] for group in groups)
            for index, pages in enumerate(zip(*columns, strict=True)):
                table.append(FREED if FREED in pages else numbers.setdefault(pages, len(numbers)))
                n_slots = min(row.n_cached - index * rows.page_size, rows.page_size)
                self._n_used[pages] = max(self._n_used.get(pages, 0), n_slots)
            found[f"pages.{window}"] = table
        # The last two, since a row that has lost its logits runs its last token again.
        kept = sorted({*sorted(row.snapshots)[-2:], *row.snapshots.keys() & row.resume_points[-1:]})
        if rows.snapshot_pages:
            known = self._snapshots
            found["checkpoints"] = [
                known.setdefault(tuple(row.snapshots[at]), len(known)) for at in kept
            ]
            found["checkpoint_lengths"] = kept
        return found

    def tensors(self) -> dict[str, Streamed]:
        """They read the pool, so the model must be held until they are written."""
        storage, found = self._runtime.storage, {}

        def fetch(layer: int, part: int, pages: list[int], used: list[int], at: slice) -> Tensor:
            return storage.read(layer, part, pages[at], used[at])

        for window, groups in self._groups.items():
            used = [self._n_used[pages] for pages in self._numbers[window]]
            for column, group in enumerate(groups):
                own = [pages[column] for pages in self._numbers[window]]
                for layer in storage.groups[group].layers:
                    for part, (shape, dtype) in enumerate(storage.caches[layer].parts):
                        read = partial(fetch, layer, part, own, used)
                        found[f"{_PARTS[part]}.{layer}"] = Streamed(dtype, (len(own), *shape), read)
        for snapshot, number in self._snapshots.items():
            read = partial(storage.read_cells, snapshot)
            found[f"state.{number}"] = Streamed(torch.float32, (storage.n_cells, CELL), read)
        return found


class PageReader:
    """Versions 1 and 2 have one tensor for all layers, and one page table for each row."""

    def __init__(self, runtime: Runtime, stored: StoredTensors) -> None:
        self._runtime, self._stored, caches = runtime, stored, runtime.storage.caches
        self._rows: list[tuple[Row, int, Mapping[int, Ints]]] = []  # its n_cached and tables
        self._counts: dict[int, int] = {}  # of stored pages, by window
        # Each tensor, and the layers and the part that it holds.
        self._sources: list[tuple[Streamed, range, int]] = []
        self._snapshots: list[tuple[Row, int, int]] = []  # its length, and its number in the file
        self._states: dict[int, Streamed] = {}
        are_alike = len({cache[1:3] for cache in caches.values()}) == 1
        self._is_one = "kv" in stored and are_alike and len(caches) == runtime.architecture.n_layers
        if self._is_one:
            if any(cache.dtype == torch.int8 for cache in caches.values()):
                raise stored.error("its K/V is not int8")
            kv = stored.tensor("kv", _FLOATS, None, len(caches), *caches[0].parts[0][0])
            self._sources.append((kv, range(len(caches)), 0))
            self._counts = dict.fromkeys(runtime.rows.windows, kv.shape[0])
        for layer, cache in () if self._is_one else caches.items():
            for part, (shape, dtype) in enumerate(cache.parts):
                types = _FLOATS if dtype.is_floating_point else (dtype,)
                count = self._counts.get(cache.window)
                tensor = stored.tensor(f"{_PARTS[part]}.{layer}", types, count, *shape)
                self._counts[cache.window] = tensor.shape[0]
                self._sources.append((tensor, range(layer, layer + 1), part))
        # Whether a layer that needs float32 was stored with less.
        self.is_too_coarse = any(
            caches[layer].dtype == torch.float32 != tensor.dtype
            for tensor, layers, _ in self._sources
            for layer in layers
        )

    def add(self, name: str, row: Row, n_cached: int) -> None:
        tables, n_pages = {}, self._runtime.rows.pages_for(n_cached)
        for window, count in self._counts.items():
            key = f"{name}.pages" if self._is_one else f"{name}.pages.{window}"
            table = self._stored.ints(key, n_pages, FREED if window else 0, count)
            if np.any(np.diff((table == FREED).astype(int)) > 0):
                raise self._stored.error(f"{key} lacks a page in its middle")
            tables[window] = table
        self._rows.append((row, n_cached, tables))
        if n_cells := self._runtime.storage.n_cells:
            lengths = self._stored.ascending(f"{name}.checkpoint_lengths", None, n_cached + 1)
            numbers = self._stored.ints(f"{name}.checkpoints", len(lengths), 0, 2**31 - 1).tolist()
            for length, number in zip(lengths, numbers, strict=True):
                state = self._stored.tensor(f"state.{number}", (torch.float32,), n_cells, CELL)
                self._states[number] = state
                self._snapshots += [(row, length, number)] if length else []

    def restore(self) -> None:
        rows, storage = self._runtime.rows, self._runtime.storage
        # Each row's entries as a group and a stored page, without those behind its windows.
        wanted = []
        for row, n_cached, tables in self._rows:
            firsts = [rows.first_kept(row, group, n_cached) for group in range(rows.n_groups)]
            wanted.append(
                [
                    (group, int(tables[window][index]) if index >= firsts[group] else FREED)
                    for index in range(rows.pages_for(n_cached))
                    for group, window in enumerate(rows.windows)
                ]
            )
        needed = sorted({entry for entries in wanted for entry in entries if entry[1] != FREED})
        rows.collect()
        pages = dict(zip(needed, rows.pool.take(len(needed)), strict=True))
        states = {number: rows.pool.take(rows.snapshot_pages) for number in self._states}
        for number, state in self._states.items():
            for piece, contents in state.pieces():
                storage.write_cells(states[number], piece, contents)
        for tensor, layers, part in self._sources:
            for piece, contents in tensor.pieces():
                by_layer = contents.unbind(1) if self._is_one else [contents]
                for layer, own in zip(layers, by_layer, strict=True):
                    group = storage.layers[layer][0]
                    kept = [i for i in range(len(own)) if (group, piece.start + i) in pages]
                    targets = [pages[group, piece.start + i] for i in kept]
                    storage.write(layer, part, targets, own if len(kept) == len(own) else own[kept])
        for (row, n_cached, _), entries in zip(self._rows, wanted, strict=True):
            row.pages.extend(pages.get(entry, FREED) for entry in entries)
            row.n_cached, row.is_loaded = n_cached, n_cached > 0
            rows.pool.share(row.pages)
        for row, length, number in self._snapshots:
            rows.pool.share(states[number])
            row.snapshots[length] = states[number]
            row.add_resume_point(length)
        rows.pool.release(itertools.chain(pages.values(), *states.values()))
