"""The contents of a model's pages."""

import math
import sys

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.nn.architecture import Architecture
from kvext.ops.backend import Backend

PAGE_SIZE = 16


class PageStorage:
    def __init__(self, arch: Architecture, backend: Backend, most_bytes: int | None) -> None:
        self._backend = backend
        page_shape = (arch.n_layers, 2, arch.n_kv_heads, PAGE_SIZE, arch.head_dim)
        self.page_bytes = math.prod(page_shape) * backend.kv_dtype.itemsize
        self.most_pages = (sys.maxsize if most_bytes is None else most_bytes) // self.page_bytes
        if not self.most_pages:
            raise InputError(
                f"max_cache_bytes is {most_bytes}, but one page of {PAGE_SIZE} tokens "
                f"takes {self.page_bytes}"
            )
        self._hold(torch.empty(0, *page_shape, dtype=backend.kv_dtype, device=backend.device))

    def grow(self, n_pages: int) -> None:
        if n_pages > len(self.block):
            self._hold(self._backend.grow_block(self.block, n_pages, self.most_pages))

    def shrink(self, n_pages: int) -> None:
        self._hold(self._backend.shrink_block(self.block, n_pages))
        self._backend.release_memory()

    @torch.inference_mode()  # a block made in that mode can be written in no other
    def copy(self, source: int, target: int) -> None:
        self.block[target] = self.block[source]

    def move_slots(self, sources: list[int], targets: list[int]) -> None:
        slots = torch.tensor([sources, targets], dtype=torch.int32, device=self.block.device)
        self._backend.queue().compact(*self.block.transpose(0, 1).unbind(2), *slots)

    def read(self, n_used: dict[int, int]) -> Tensor:
        """Those pages on the CPU, with zeros behind each one's used slots."""
        pages = self.block.index_select(0, self._index(list(n_used))).cpu()
        for page, n_slots in zip(pages, n_used.values(), strict=True):
            if n_slots < PAGE_SIZE:
                page[..., n_slots:, :] = 0
        return pages

    @torch.inference_mode()
    def write(self, pages: list[int], contents: Tensor) -> None:
        self.block.index_copy_(0, self._index(pages), contents.to(self.block))

    def _index(self, pages: list[int]) -> Tensor:
        return torch.tensor(pages, dtype=torch.int64, device=self.block.device)

    def _hold(self, block: Tensor) -> None:
        # Each layer's K and V, as [n_pages, n_kv_heads, page_size, head_dim].
        layers = [(kv[:, 0], kv[:, 1]) for kv in block.unbind(1)]
        self.block, self.layers = block, layers
