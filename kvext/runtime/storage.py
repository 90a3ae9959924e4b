"""The contents of a model's pages."""

import math

import torch
from torch import Tensor

from kvext.nn.architecture import Architecture
from kvext.ops.backend import Backend

PAGE_SIZE = 16


class PageStorage:
    def __init__(self, arch: Architecture, backend: Backend) -> None:
        self._backend = backend
        page_shape = (arch.n_layers, 2, arch.n_kv_heads, PAGE_SIZE, arch.head_dim)
        self.page_bytes = math.prod(page_shape) * backend.kv_dtype.itemsize
        self.block = torch.empty(0, *page_shape, dtype=backend.kv_dtype, device=backend.device)
        # Each layer's K and V, as [n_pages, n_kv_heads, page_size, head_dim]. Growth replaces it.
        self.layers: list[tuple[Tensor, Tensor]] = []

    def grow(self, n_pages: int) -> None:
        if n_pages > len(self.block):
            block = self._backend.grow_block(self.block, n_pages)
            self.block, self.layers = block, [(kv[:, 0], kv[:, 1]) for kv in block.unbind(1)]

    def copy(self, source: int, target: int) -> None:
        self.block[target] = self.block[source]
