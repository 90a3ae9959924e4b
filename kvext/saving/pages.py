"""Turns rows' K/V and recurrent snapshots into a saved file's tensors, and back.

The file has a tensor for each layer and a page table for each window size, so it does not depend on
how a model packs its layers into pages. Its keys call a snapshot a "checkpoint" or a "state".
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.cache.row import FREED, Row
from kvext.checks import INT32_MAX, ceil_div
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
    """Numbers the pages and snapshots that rows use, so that the file holds shared ones once."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._groups = _groups_by_window(runtime)
        # A page in the file stands for one page of the pool in each of a window's layer groups.
        # For each window, this maps such a tuple of the pool's pages to its number in the file.
        self._page_numbers: dict[int, dict[tuple[int, ...], int]] = {w: {} for w in self._groups}
        self._n_used_slots: dict[tuple[int, ...], int] = {}
        self._snapshot_numbers: dict[tuple[int, ...], int] = {}  # by the snapshot's pages

    def tables(self, row: Row) -> dict[str, list[int]]:
        """Add a row, and return its page tables and snapshots in the file's numbering."""
        self._runtime.rows.swap_in(row)
        tables = {f"pages.{window}": self._page_table(row, window) for window in self._groups}
        if self._runtime.rows.snapshot_pages:
            lengths = sorted(row.snapshots)
            numbers = self._snapshot_numbers
            tables["checkpoints"] = [
                numbers.setdefault(tuple(row.snapshots[length]), len(numbers)) for length in lengths
            ]
            tables["checkpoint_lengths"] = lengths
            tables["resume_points"] = list(row.resume_points)
        return tables

    def _page_table(self, row: Row, window: int) -> list[int]:
        rows = self._runtime.rows
        numbers = self._page_numbers[window]
        columns = [row.pages[group :: rows.n_groups] for group in self._groups[window]]
        table = []
        for index, pages in enumerate(zip(*columns, strict=True)):
            table.append(FREED if FREED in pages else numbers.setdefault(pages, len(numbers)))
            n_slots = min(row.n_cached - index * rows.page_size, rows.page_size)
            self._n_used_slots[pages] = max(self._n_used_slots.get(pages, 0), n_slots)
        return table

    def tensors(self) -> dict[str, Streamed]:
        """Return the tensors of all rows that were added.

        They read from the pool as they are written, so hold the model's lock until then.
        """
        storage = self._runtime.storage
        tensors = {}

        def fetch(layer: int, part: int, pages: list[int], used: list[int], at: slice) -> Tensor:
            return storage.read(layer, part, pages[at], used[at])

        for window, groups in self._groups.items():
            used = [self._n_used_slots[each] for each in self._page_numbers[window]]
            for column, group in enumerate(groups):
                pages = [each[column] for each in self._page_numbers[window]]
                for layer in storage.groups[group].layers:
                    for part, (shape, dtype) in enumerate(storage.caches[layer].parts):
                        name = f"{_PARTS[part]}.{layer}"
                        read = partial(fetch, layer, part, pages, used)
                        tensors[name] = Streamed(dtype, (len(pages), *shape), read)
        for snapshot, number in self._snapshot_numbers.items():
            read = partial(storage.read_cells, snapshot)
            tensors[f"state.{number}"] = Streamed(torch.float32, (storage.n_cells, CELL), read)
        return tensors


class _KvTensor(NamedTuple):
    """One of the file's tensors, with the layers whose pages it holds."""

    tensor: Streamed
    layers: range
    part: int  # an index into _PARTS


def _dequantised(codes: Streamed, scales: Streamed) -> Streamed:
    return Streamed(torch.float32, codes.shape, lambda at: codes.fetch(at) * scales.fetch(at))


class _SavedRow(NamedTuple):
    """A row that is to be restored, with what the file says about it."""

    row: Row
    n_cached: int
    tables: dict[int, Ints]  # by window
    snapshots: dict[int, int]  # by length: the snapshot's number in the file


class PageReader:
    """Checks a file's pages and snapshots, and then copies those that rows need into the pool."""

    def __init__(self, runtime: Runtime, stored: StoredTensors) -> None:
        self._runtime = runtime
        self._stored = stored
        self._rows: list[_SavedRow] = []
        self._n_pages: dict[int, int] = {}  # in the file, by window
        self._kv: list[_KvTensor] = []
        self._snapshots: dict[int, Streamed] = {}  # by their numbers in the file
        caches = runtime.storage.caches
        are_alike = len({(cache.n_kv_heads, cache.head_dim) for cache in caches.values()}) == 1
        all_have_kv = len(caches) == runtime.architecture.n_layers
        # Versions 1 and 2 have one tensor for all layers, and one page table for each row.
        self._is_joint = "kv" in stored and are_alike and all_have_kv
        if self._is_joint:
            self._find_joint_tensor()
        else:
            self._find_layer_tensors()
        # Whether a layer that needs float32 was stored in a narrower type.
        self.is_too_coarse = any(
            caches[layer].dtype == torch.float32 and kv.tensor.dtype != torch.float32
            for kv in self._kv
            for layer in kv.layers
        )

    def _find_joint_tensor(self) -> None:
        caches = self._runtime.storage.caches
        if any(cache.dtype == torch.int8 for cache in caches.values()):
            raise self._stored.error("its K/V is not int8")
        page_shape, _ = caches[0].parts[0]
        tensor = self._stored.tensor("kv", _FLOATS, None, len(caches), *page_shape)
        self._kv.append(_KvTensor(tensor, range(len(caches)), part=0))
        self._n_pages = dict.fromkeys(self._runtime.rows.windows, tensor.shape[0])

    def _find_layer_tensors(self) -> None:
        for layer, cache in self._runtime.storage.caches.items():
            # An earlier release used int8 even in layers where that saved no memory.
            was_int8 = f"{_PARTS[1]}.{layer}" in self._stored
            stored_cache = cache._replace(dtype=torch.int8) if was_int8 else cache
            tensors = []
            for part, (shape, dtype) in enumerate(stored_cache.parts):
                types = _FLOATS if dtype.is_floating_point else (dtype,)
                n_pages = self._n_pages.get(cache.window)  # a window's first tensor sets it
                tensor = self._stored.tensor(f"{_PARTS[part]}.{layer}", types, n_pages, *shape)
                self._n_pages[cache.window] = tensor.shape[0]
                tensors.append(tensor)
            if stored_cache != cache:
                tensors = [_dequantised(*tensors)]
            for part, tensor in enumerate(tensors):
                self._kv.append(_KvTensor(tensor, range(layer, layer + 1), part))

    def add(self, name: str, row: Row, n_cached: int) -> None:
        """Check the tables that the file has under `name`, and have `restore` fill that row."""
        tables = {}
        table_length = ceil_div(n_cached, self._runtime.rows.page_size)
        for window, n_pages in self._n_pages.items():
            key = f"{name}.pages" if self._is_joint else f"{name}.pages.{window}"
            table = self._stored.ints(key, table_length, FREED if window else 0, n_pages)
            is_freed = table == FREED
            if np.any(is_freed[1:] & ~is_freed[:-1]):
                raise self._stored.error(f"{key} lacks a page in its middle")
            tables[window] = table
        snapshots = {}
        if n_cells := self._runtime.storage.n_cells:
            lengths = self._stored.ascending(f"{name}.checkpoint_lengths", None, n_cached + 1)
            numbers = self._stored.ints(f"{name}.checkpoints", len(lengths), 0, INT32_MAX).tolist()
            for length, number in zip(lengths, numbers, strict=True):
                key = f"state.{number}"
                self._snapshots[number] = self._stored.tensor(key, (torch.float32,), n_cells, CELL)
                if length:
                    snapshots[length] = number
            resume_points = list(snapshots)  # Earlier releases saved no others.
            if (key := f"{name}.resume_points") in self._stored:
                resume_points = self._stored.ints(key, None, 0, INT32_MAX).tolist()
            for index in resume_points:
                row.add_resume_point(min(index, len(row.tokens)))
        self._rows.append(_SavedRow(row, n_cached, tables, snapshots))

    def restore(self) -> None:
        """Take pages from the pool, fill them from the file, and give them to the added rows."""
        rows = self._runtime.rows
        if self._rows and (layers := self._overflowing_layers()):
            self._runtime.widen(layers)
        tables = [self._wanted_pages(saved) for saved in self._rows]
        needed = sorted({(group, at) for table in tables for group, at in table if at != FREED})
        rows.collect()
        kv_pages = dict(zip(needed, rows.pool.take(len(needed)), strict=True))
        snapshot_pages = self._restore_snapshots()
        for kv in self._kv:
            self._copy_kv(kv, kv_pages)
        for saved, table in zip(self._rows, tables, strict=True):
            row = saved.row
            row.pages.extend(kv_pages.get(entry, FREED) for entry in table)
            row.n_cached = saved.n_cached
            row.is_loaded = saved.n_cached > 0
            rows.pool.share(row.pages)
            for length, number in saved.snapshots.items():
                if number in snapshot_pages:
                    rows.pool.share(snapshot_pages[number])
                    row.snapshots[length] = snapshot_pages[number]
        rows.pool.release(itertools.chain(kv_pages.values(), *snapshot_pages.values()))

    def _overflowing_layers(self) -> set[int]:
        """Return the float16 layers for which the file has values beyond that type's range."""
        caches = self._runtime.storage.caches
        largest = torch.finfo(torch.float16).max
        found = set()
        for kv in self._kv:
            layers = [layer for layer in kv.layers if caches[layer].dtype == torch.float16]
            if layers and kv.tensor.dtype != torch.float16:
                pieces = (contents.float().abs() for _, contents in kv.tensor.pieces())
                if any((magnitudes > largest).any() for magnitudes in pieces):
                    found.update(layers)
        return found

    def _restore_snapshots(self) -> dict[int, list[int]]:
        """Copy snapshots into the pool, and return their pages by their numbers in the file.

        A row needs only its furthest one. The spares are taken as far as there is room, starting
        with those that are nearest to a row's end.
        """
        rows = self._runtime.rows
        ranked = sorted(
            (rank, saved.snapshots[length])
            for saved in self._rows
            for rank, length in enumerate(sorted(saved.snapshots, reverse=True))
        )
        pages: dict[int, list[int]] = {}
        for rank, number in ranked:
            if number in pages or (rank and not rows.pool.has_room(rows.snapshot_pages)):
                continue
            pages[number] = rows.pool.take(rows.snapshot_pages)
            for piece, contents in self._snapshots[number].pieces():
                self._runtime.storage.write_cells(pages[number], piece, contents)
        return pages

    def _wanted_pages(self, saved: _SavedRow) -> list[tuple[int, int]]:
        """Return a layer group and a page of the file for each entry of the row's page table.

        A page that lies behind its group's window is FREED.
        """
        rows = self._runtime.rows
        groups = range(rows.n_groups)
        first_kept = [
            rows.geometry.first_kept(saved.row, group, saved.n_cached) for group in groups
        ]
        return [
            (group, int(saved.tables[window][index]) if index >= first_kept[group] else FREED)
            for index in range(ceil_div(saved.n_cached, rows.page_size))
            for group, window in enumerate(rows.windows)
        ]

    def _copy_kv(self, kv: _KvTensor, pool_pages: Mapping[tuple[int, int], int]) -> None:
        """Copy each page that `pool_pages` maps from a group and a page of the file to the pool."""
        storage = self._runtime.storage
        for piece, contents in kv.tensor.pieces():
            by_layer = contents.unbind(1) if self._is_joint else [contents]
            for layer, pages in zip(kv.layers, by_layer, strict=True):
                group, _ = storage.layers[layer]
                kept = [i for i in range(len(pages)) if (group, piece.start + i) in pool_pages]
                targets = [pool_pages[group, piece.start + i] for i in kept]
                if len(kept) < len(pages):
                    pages = pages[kept]
                storage.write(layer, kv.part, targets, pages)
