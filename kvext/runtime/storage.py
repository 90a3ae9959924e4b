"""The contents of a model's pages."""

import itertools
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvext.checks import ceil_div
from kvext.errors import InputError
from kvext.ops.backend import CELL, Backend, Int8Pages, LayerPages
from kvext.runtime.layout import PAGE_SIZE, LayerCache, grouped


class OverflowFlags:
    """Holds a flag for each layer, which its append kernel sets when it has to clamp a value."""

    def __init__(self, n_layers: int, device: torch.device) -> None:
        self._flags = torch.zeros(n_layers, dtype=torch.int32, device=device)
        self.by_layer = self._flags.split(1)
        # It is read after each step, and an array is quicker to read than a tensor.
        self._readable = self._flags if self._flags.is_cuda else self._flags.numpy()

    def take(self) -> list[int]:
        """Return the layers whose flags are set, and clear those. On a GPU, this waits."""
        flags = self._readable.tolist()
        if not any(flags):
            return []
        self._flags.zero_()
        return [layer for layer, flag in enumerate(flags) if flag]


class PageCopy(NamedTuple):
    """A page's bytes in host memory, and the types that its layers had at the time."""

    contents: Tensor
    caches: Mapping[int, LayerCache]


class _Views(NamedTuple):
    """A block and all views of it. One assignment replaces them, so they always agree."""

    caches: Mapping[int, LayerCache]
    block: Tensor
    n_pages: int
    cells: Tensor
    layers: dict[int, tuple[int, LayerPages]]
    parts: dict[int, list[Tensor]]  # each layer's, as `LayerCache.parts` lists them
    # For each group, the parts of each run of equal layers, as [n_pages, n_layers, 2, ...].
    runs: list[list[list[Tensor]]]


class PageStorage:
    """Holds one block of bytes, [n_pages, page_bytes], which each layer views in its own shape.

    The block can be written only in torch's inference mode, which a transaction turns on.
    """

    def __init__(
        self,
        caches: Mapping[int, LayerCache],
        n_cells: int,
        context_length: int,
        backend: Backend,
        most_bytes: int | None,
    ) -> None:
        """Lay out the pages, without allocating any.

        `caches` has the layers that keep K/V, and `n_cells` is the size of a recurrent state.
        """
        self.n_cells = n_cells
        self._backend = backend
        self.overflow_flags = OverflowFlags(max(caches) + 1, backend.device)
        self._most_bytes = sys.maxsize if most_bytes is None else most_bytes
        self.groups, page_bytes = grouped(caches, context_length)
        self._hold_nothing(caches, page_bytes)
        self.snapshot_pages = ceil_div(n_cells * CELL * torch.float32.itemsize, self.page_bytes)
        least = len(self.groups) + 2 * self.snapshot_pages
        if self.most_pages < least:
            states = " and two snapshots of the state take" if n_cells else " takes"
            raise InputError(
                f"max_cache_bytes is {most_bytes}, but one page of {PAGE_SIZE} tokens{states} "
                f"{self.page_bytes * least}"
            )

    @property
    def caches(self) -> Mapping[int, LayerCache]:
        """What each layer keeps. `widen` replaces it with another object."""
        return self._views.caches

    @property
    def page_bytes(self) -> int:
        return self._views.block.shape[1]

    @property
    def most_pages(self) -> int:
        return self._most_bytes // self.page_bytes

    @property
    def block(self) -> Tensor:
        return self._views.block

    @property
    def n_pages(self) -> int:
        return self._views.n_pages

    @property
    def cells(self) -> Tensor:
        """The block as snapshots use it: float32 [n_pages, cells in a page, CELL]."""
        return self._views.cells

    @property
    def layers(self) -> dict[int, tuple[int, LayerPages]]:
        """Each layer's group, and its K and V as [n_pages, n_kv_heads, page_size, head_dim]."""
        return self._views.layers

    def grow(self, n_pages: int) -> None:
        if n_pages > len(self.block):
            self._hold(self.caches, self._backend.grow_block(self.block, n_pages, self.most_pages))

    def shrink(self, n_pages: int) -> None:
        self._hold(self.caches, self._backend.shrink_block(self.block, n_pages))
        self._backend.release_memory(self.block)

    def copy(self, source: int, target: int) -> None:
        self.block[target] = self.block[source]

    def read_page(self, page: int) -> Tensor:
        """Return a copy of a page's bytes in host memory."""
        return self.block[page].to("cpu", copy=True)

    def write_page(self, page: int, contents: Tensor) -> None:
        self.block[page].copy_(contents)

    def page_out(self, page: int) -> PageCopy:
        """Return a copy of a page of K/V that stays valid even if layers are widened."""
        return PageCopy(self.read_page(page), self.caches)

    def page_in(self, page: int, group: int, copy: PageCopy) -> None:
        if copy.caches is self.caches:
            return self.write_page(page, copy.contents)
        start = 0
        for layer in self.groups[group].layers:
            cache = copy.caches[layer]
            parts = _as_parts(copy.contents[None, None, start : start + cache.n_bytes], cache)
            for index, part in enumerate(parts):
                self.write(layer, index, [page], part[0])
            start += cache.n_bytes

    def page_bytes_if_widened(self, layers: Collection[int]) -> int:
        caches = self._widened(layers)
        sizes = [sum(caches[layer].n_bytes for layer in group.layers) for group in self.groups]
        return max(self.page_bytes, *sizes)

    def widen(self, layers: Collection[int]) -> None:
        """Give those float16 layers float32, and drop all pages.

        The groups and the number of pages in a snapshot stay, so page tables keep their form.
        """
        self._hold_nothing(self._widened(layers), self.page_bytes_if_widened(layers))

    def _widened(self, layers: Collection[int]) -> dict[int, LayerCache]:
        return {
            layer: cache._replace(dtype=torch.float32) if layer in layers else cache
            for layer, cache in self.caches.items()
        }

    def move_slots(self, group: int, sources: list[int], targets: list[int]) -> None:
        """Copy K/V from each source slot to its target, in all layers of a group."""
        slots = torch.tensor([sources, targets], dtype=torch.int32, device=self.block.device)
        for parts in self._views.runs[group]:
            if len(parts) == 1:
                self._backend.queue().compact(*parts[0].transpose(0, 1).unbind(2), *slots)
                continue
            # The kernel moves whole 16-byte pieces, which int8's scales are not.
            pages = slots // PAGE_SIZE
            offsets = slots % PAGE_SIZE
            for layer in (layer for part in parts for layer in part.unbind(1)):
                layer[pages[1], :, :, offsets[1]] = layer[pages[0], :, :, offsets[0]]

    def read(self, layer: int, part: int, pages: list[int], n_used: list[int]) -> Tensor:
        """Copy one part of a layer's pages to the CPU, with zeros in each one's unused slots."""
        found = self._views.parts[layer][part].index_select(0, self._index(pages)).cpu()
        for index, n_slots in enumerate(n_used):
            if n_slots < PAGE_SIZE:
                found[index, ..., n_slots:, :] = 0
        return found

    def write(self, layer: int, part: int, pages: list[int], contents: Tensor) -> None:
        target = self._views.parts[layer][part]
        target.index_copy_(0, self._index(pages), contents.to(target))

    def read_cells(self, snapshot: Sequence[int], cells: slice) -> Tensor:
        found: Tensor = self.cells[self._cell_index(snapshot, cells)]
        return found.cpu()

    def write_cells(self, snapshot: Sequence[int], cells: slice, contents: Tensor) -> None:
        self.cells[self._cell_index(snapshot, cells)] = contents.to(self.cells)

    def _cell_index(self, snapshot: Sequence[int], cells: slice) -> tuple[Tensor, Tensor]:
        indices = torch.arange(cells.start, cells.stop, device=self.block.device)
        per_page = self.cells.shape[1]
        return self._index(list(snapshot))[indices // per_page], indices % per_page

    def _index(self, pages: list[int]) -> Tensor:
        return torch.tensor(pages, dtype=torch.int64, device=self.block.device)

    def _hold_nothing(self, caches: Mapping[int, LayerCache], page_bytes: int) -> None:
        device = self._backend.device
        self._hold(caches, torch.empty(0, page_bytes, dtype=torch.uint8, device=device))

    def _hold(self, caches: Mapping[int, LayerCache], block: Tensor) -> None:
        """Make `block` the storage of those layers."""
        runs: list[list[list[Tensor]]] = [[] for _ in self.groups]
        parts: dict[int, list[Tensor]] = {}
        layers: dict[int, tuple[int, LayerPages]] = {}
        for number, group in enumerate(self.groups):
            start = 0
            for cache, run in itertools.groupby(group.layers, caches.__getitem__):
                indices = list(run)
                end = start + len(indices) * cache.n_bytes
                views = _as_parts(block[:, start:end].unflatten(1, (len(indices), -1)), cache)
                runs[number].append(views)
                for place, index in enumerate(indices):
                    parts[index] = [view[:, place] for view in views]
                    layers[index] = number, _k_and_v(parts[index])
                start = end
        cells = block.view(torch.float32).unflatten(1, (-1, CELL))
        self._views = _Views(caches, block, len(block), cells, layers, parts, runs)


def _k_and_v(parts: list[Tensor]) -> LayerPages:
    if len(parts) == 1:
        return parts[0][:, 0], parts[0][:, 1]
    codes, scales = parts
    return Int8Pages(codes[:, 0], scales[:, 0]), Int8Pages(codes[:, 1], scales[:, 1])


def _as_parts(layers: Tensor, cache: LayerCache) -> list[Tensor]:
    """View bytes [n_pages, n_layers, cache.n_bytes] in the shapes and types of `cache.parts`."""
    pieces = layers.split([math.prod(shape) * dtype.itemsize for shape, dtype in cache.parts], 2)
    return [
        piece.view(dtype).unflatten(2, shape)
        for piece, (shape, dtype) in zip(pieces, cache.parts, strict=True)
    ]
