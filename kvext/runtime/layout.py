"""Which layers share a page, and where in it each one's K and V lie."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from kvext.cache.geometry import MARGIN
from kvext.checks import ceil_div
from kvext.nn.architecture import Architecture

PAGE_SIZE = 16
_MOST_SPLITS = 8  # the most groups that the layers with one window are meant to form
_GROUP_COST = 0.01  # each group adds to a step's bookkeeping, so it must save this share of memory


class LayerCache(NamedTuple):
    """The K and V that one layer keeps, and the type in which it keeps them."""

    window: int  # 0 keeps every token
    n_kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def parts(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of a page's K and V, and for int8 also of their scales."""
        heads = 2, self.n_kv_heads, PAGE_SIZE
        parts: list[tuple[tuple[int, ...], torch.dtype]] = [((*heads, self.head_dim), self.dtype)]
        if self.dtype == torch.int8:
            parts.append(((*heads, 1), torch.float32))
        return parts

    @property
    def n_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts)


class Group(NamedTuple):
    """Layers that have the same window, and that lie end to end in a page."""

    window: int
    layers: list[int]


def grouped(layers: Mapping[int, LayerCache], context_length: int) -> tuple[list[Group], int]:
    """Divide the layers into groups. Return those, and the size of a page in bytes.

    All groups draw on one pool, so their pages have the same size. It is the size at which a row of
    full length takes the least memory.
    """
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
        groups = packed(page_bytes)
        return page_bytes * _n_slots(groups, context_length) * (1 + _GROUP_COST * len(groups))

    # Each candidate is the size of a page that holds an n-th of the layers with one window.
    choices = set()
    for indices, n in itertools.product(by_window.values(), range(1, _MOST_SPLITS + 1)):
        in_one_page = indices[: ceil_div(len(indices), n)]
        choices.add(max(*sizes.values(), sum(sizes[index] for index in in_one_page)))
    best = min(sorted(choices), key=cost)
    return packed(best), best


def _n_slots(groups: list[Group], context_length: int) -> int:
    """Return how many slots a row of full length holds, in all groups."""
    spans = [group.window + MARGIN if group.window else context_length for group in groups]
    return sum(min(span, context_length) for span in spans)


def row_sizes(arch: Architecture, types: Mapping[int, torch.dtype]) -> tuple[int, int]:
    """Return the bytes that a row takes if its layers have those types: at one page, and full."""
    groups, page_bytes = grouped(layer_caches(arch, types), arch.context_length)
    return page_bytes * len(groups), page_bytes * _n_slots(groups, arch.context_length) // PAGE_SIZE


def layer_caches(arch: Architecture, types: Mapping[int, torch.dtype]) -> dict[int, LayerCache]:
    return {index: LayerCache(*arch.kv_caches[index], dtype) for index, dtype in types.items()}
