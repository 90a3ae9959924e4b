"""The contents of a model's pages."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.ops.backend import CELL, Backend, Int8Pages, LayerPages
from kvext.runtime.layout import PAGE_SIZE, LayerCache, grouped


class PageStorage:
    """One block of bytes, [n_pages, page_bytes], which each layer views in its own shape."""

    def __init__(
        self,
        caches: Mapping[int, LayerCache],
        n_cells: int,
        context_length: int,
        backend: Backend,
        most_bytes: int | None,
    ) -> None:
        """`caches` has the layers that keep K/V, and `n_cells` is the size of a recurrent state."""
        self.caches, self.n_cells, self._backend = caches, n_cells, backend
        self.groups, self.page_bytes = grouped(caches, context_length)
        self.most_pages = (sys.maxsize if most_bytes is None else most_bytes) // self.page_bytes
        self.snapshot_pages = -(-n_cells * CELL * 4 // self.page_bytes)
        if self.most_pages < (least := len(self.groups) + 2 * self.snapshot_pages):
            states = " and two snapshots of the state take" if n_cells else " takes"
            raise InputError(
                f"max_cache_bytes is {most_bytes}, but one page of {PAGE_SIZE} tokens{states} "
                f"{self.page_bytes * least}"
            )
        self._hold(torch.empty(0, self.page_bytes, dtype=torch.uint8, device=backend.device))

    def grow(self, n_pages: int) -> None:
        if n_pages > len(self.block):
            self._hold(self._backend.grow_block(self.block, n_pages, self.most_pages))

    def shrink(self, n_pages: int) -> None:
        self._hold(self._backend.shrink_block(self.block, n_pages))
        self._backend.release_memory(self.block)

    @torch.inference_mode()  # a block made in that mode can be written in no other
    def copy(self, source: int, target: int) -> None:
        self.block[target] = self.block[source]

    @torch.inference_mode()
    def move_slots(self, group: int, sources: list[int], targets: list[int]) -> None:
        slots = torch.tensor([sources, targets], dtype=torch.int32, device=self.block.device)
        for parts in self._runs[group]:
            if len(parts) == 1:
                self._backend.queue().compact(*parts[0].transpose(0, 1).unbind(2), *slots)
                continue
            # The kernel moves whole 16-byte pieces, which int8's scales are not.
            pages, offsets = slots // PAGE_SIZE, slots % PAGE_SIZE
            for layer in (layer for part in parts for layer in part.unbind(1)):
                layer[pages[1], :, :, offsets[1]] = layer[pages[0], :, :, offsets[0]]

    def read(self, layer: int, part: int, pages: list[int], n_used: list[int]) -> Tensor:
        """Those pages on the CPU, with zeros behind each one's used slots."""
        found = self._parts[layer][part].index_select(0, self._index(pages)).cpu()
        for index, n_slots in enumerate(n_used):
            if n_slots < PAGE_SIZE:
                found[index, ..., n_slots:, :] = 0
        return found

    @torch.inference_mode()
    def write(self, layer: int, part: int, pages: list[int], contents: Tensor) -> None:
        target = self._parts[layer][part]
        target.index_copy_(0, self._index(pages), contents.to(target))

    def read_cells(self, snapshot: Sequence[int], cells: slice) -> Tensor:
        found: Tensor = self.cells[self._cell_index(snapshot, cells)]
        return found.cpu()

    @torch.inference_mode()
    def write_cells(self, snapshot: Sequence[int], cells: slice, contents: Tensor) -> None:
        self.cells[self._cell_index(snapshot, cells)] = contents.to(self.cells)

    def _cell_index(self, snapshot: Sequence[int], cells: slice) -> tuple[Tensor, Tensor]:
        at, size = (
            torch.arange(cells.start, cells.stop, device=self.block.device),
            self.cells.shape[1],
        )
        return self._index(list(snapshot))[at // size], at % size

    def _index(self, pages: list[int]) -> Tensor:
        return torch.tensor(pages, dtype=torch.int64, device=self.block.device)

    def _hold(self, block: Tensor) -> None:
        # For each group, each run of like layers: its parts, [n_pages, n_layers, 2, ...].
        runs: list[list[list[Tensor]]] = [[] for _ in self.groups]
        parts: dict[int, list[Tensor]] = {}
        layers: dict[int, tuple[int, LayerPages]] = {}
        for number, group in enumerate(self.groups):
            start = 0
            for cache, run in itertools.groupby(group.layers, self.caches.__getitem__):
                indices = list(run)
                end = start + len(indices) * cache.n_bytes
                views = _views(block[:, start:end].unflatten(1, (len(indices), -1)), cache)
                runs[number].append(views)
                for place, index in enumerate(indices):
                    parts[index] = own = [view[:, place] for view in views]
                    k, v = (
                        Int8Pages(*(x[:, i] for x in own)) if own[1:] else own[0][:, i]
                        for i in (0, 1)
                    )
                    layers[index] = number, (k, v)
                start = end
        cells = block.view(torch.float32).unflatten(1, (-1, CELL))
        # A layer has its group, and its K and V as [n_pages, n_kv_heads, page_size, head_dim].
        self.block, self.layers, self.cells, self._runs, self._parts = (
            block,
            layers,
            cells,
            runs,
            parts,
        )


def _views(layers: Tensor, cache: LayerCache) -> list[Tensor]:
    """From bytes, [n_pages, n_layers, cache.n_bytes]."""
    pieces = layers.split([math.prod(shape) * dtype.itemsize for shape, dtype in cache.parts], 2)
    return [
        piece.view(dtype).unflatten(2, shape)
        for piece, (shape, dtype) in zip(pieces, cache.parts, strict=True)
    ]
