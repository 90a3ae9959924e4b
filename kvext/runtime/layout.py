"""Which layers share a page, and where in it each one's K and V lie."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from kvext.cache.rows import MARGIN

PAGE_SIZE = 16
_MOST_SPLITS = 8  # of the layers that have one window
_GROUP_COST = 0.01  # each group adds to a step's bookkeeping, so it must save this share of memory


class LayerCache(NamedTuple):
    """What one layer keeps."""

    window: int  # 0: every token
    n_kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def parts(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of a page's K and V, and for int8 also of their scales."""
        heads = 2, self.n_kv_heads, PAGE_SIZE
        scales = [((*heads, 1), torch.float32)] if self.dtype == torch.int8 else []
        return [((*heads, self.head_dim), self.dtype), *scales]

    @property
    def n_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts)


class Group(NamedTuple):
    """Layers with one window, which lie end to end in a page."""

    window: int
    layers: list[int]


def grouped(layers: Mapping[int, LayerCache], context_length: int) -> tuple[list[Group], int]:
    """The groups, and the bytes of a page. All groups draw on one pool, so their pages are of one
    size: the size at which a row of full length takes the least memory."""
    by_window = defaultdict(list)
    for index, layer in layers.items():
        by_window[layer.window].append(index)
    sizes = {index: layer.n_bytes for index, layer in layers.items()}

    def packed(page_bytes: int) -> list[Group]:
        groups = []
        for window, indices in sorted(by_window.items()):
            room = 0
            for index in indices:
                if sizes[index] > room:
                    groups.append(Group(window, []))
                    room = page_bytes
                groups[-1].layers.append(index)
                room -= sizes[index]
        return groups

    def cost(page_bytes: int) -> float:
        spans = [g.window + MARGIN if g.window else context_length for g in packed(page_bytes)]
        n_tokens = sum(min(span, context_length) for span in spans)
        return page_bytes * n_tokens * (1 + _GROUP_COST * len(spans))

    n_splits = range(1, _MOST_SPLITS + 1 if len(by_window) > 1 else 2)
    choices = {
        max(*sizes.values(), sum(sizes[index] for index in indices[: -(-len(indices) // n)]))
        for indices, n in itertools.product(by_window.values(), n_splits)
    }
    best = min(sorted(choices), key=cost)
    return packed(best), best
