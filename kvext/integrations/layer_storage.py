"""The storage behind a `PagedLayer`: one growing page of K, and one of V, for each row."""

import math
from typing import Any

import torch
from torch import Tensor

from kvext import ops
from kvext.checks import INT32_MAX, ceil_div
from kvext.errors import InputError
from kvext.ops import dense
from kvext.ops.kernels import refuse_autograd
from kvext.system.memory import reserve

_FIRST_CAPACITY = 64
_HUGE_PAGE = 2 << 20


class RowPages:
    """Holds either K or V, in one page for each row: [batch, heads, capacity, head_dim]."""

    def __init__(self, like: Tensor, dtype: torch.dtype | None = None) -> None:
        batch, heads, _, head_dim = like.shape
        self.block = like.new_empty(batch, heads, 0, head_dim, dtype=dtype)
        self.length = 0

    def used(self) -> Tensor:
        return self.block.narrow(2, 0, self.length)

    def reserve(self, length: int) -> None:
        batch, heads, capacity, head_dim = self.block.shape
        if length > capacity:
            # Leave room beyond a prompt, or else its first new token would copy all of it.
            capacity = max(_FIRST_CAPACITY, length * 3 // 2)
            # A tensor that is made in inference mode could be written only in that mode.
            with torch.inference_mode(False):
                block = _empty(self.block, batch, heads, capacity, head_dim)
            block[:, :, : self.length] = self.used()
            self.block = block

    def append(self, new: Tensor, count: int) -> None:
        """Copy `count` tokens into room that has been reserved."""
        self.block.narrow(2, self.length, count).copy_(new)
        self.length += count


def _empty(like: Tensor, *shape: int) -> Tensor:
    """Allocate a tensor. A large one on the CPU gets huge pages, to spare long rows TLB misses."""
    n_bytes = math.prod(shape) * like.itemsize
    if not like.is_cpu or n_bytes < _HUGE_PAGE or torch.compiler.is_compiling():
        return like.new_empty(shape)
    memory = reserve(ceil_div(n_bytes, _HUGE_PAGE) * _HUGE_PAGE)
    return memory[:n_bytes].view(like.dtype).view(shape)


class LayerStorage:
    """Holds one layer's K and V, checks new entries against them, and edits them."""

    def __init__(
        self,
        shape: tuple[int, ...] = (),
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        """Start empty. `shape` is (batch, heads, head_dim).

        Whatever is not given here is taken from the first entries that are appended.
        """
        self._shape = shape
        self._dtype = dtype
        self._device = device
        self.pages: tuple[RowPages, ...] = ()  # K's and V's, from the first append on
        self._checked: list[Any] = []  # the shapes, types and devices that last passed `check`

    @property
    def length(self) -> int:
        return self.pages[0].length if self.pages else 0

    def check(self, **given: Tensor) -> None:
        """Raise unless the tensors `k`, `v` and any `q` suit each other and what is stored."""
        refuse_autograd(**given)
        # Each decode step repeats these, and the checks cost more than attending to a short row.
        kinds = [(x.shape, x.dtype, x.device) for x in given.values()]
        if kinds != self._checked:
            self._check_entries(given["k"], given["v"])
            if "q" in given:
                _check_queries(given["q"], given["k"])
            self._checked = kinds if self.pages else []

    def append(self, k: Tensor, v: Tensor) -> tuple[RowPages, RowPages]:
        count = k.shape[2]
        k_dtype, v_dtype = (p.block.dtype for p in self.pages) if self.pages else [self._dtype] * 2
        _check_range("k", k, k_dtype)
        _check_range("v", v, v_dtype)
        if not self.pages:
            self.pages = RowPages(k, self._dtype), RowPages(v, self._dtype)
        elif count > 1:
            # They may be views of entries that were trimmed, which this append overwrites.
            k, v = k.clone(), v.clone()
        for pages in self.pages:  # first, so that running out of memory changes neither
            pages.reserve(pages.length + count)
        keys, values = self.pages
        keys.append(k, count)
        values.append(v, count)
        return keys, values

    def replace(self, index: int, entries: Tensor) -> None:
        """Replace all of K (index 0) or of V (index 1) with a copy of `entries`."""
        pages = list(self.pages or (RowPages(entries), RowPages(entries)))
        pages[index] = RowPages(entries)
        pages[index].reserve(entries.shape[2])
        pages[index].append(entries, entries.shape[2])
        self.pages = tuple(pages)
        self._checked = []

    def truncate(self, length: int) -> None:
        for pages in self.pages:
            pages.length = length

    def gather(self, index: Tensor) -> None:
        """Keep the tokens at `index`, in that order."""
        for pages in self.pages:
            pages.reserve(len(index))
        if len(index):
            k, v = (pages.block for pages in self.pages)
            _move_tokens(k, v, index.to(k.device))
        self.truncate(len(index))

    def _check_entries(self, k: Tensor, v: Tensor) -> None:
        for index, (name, new) in enumerate({"k": k, "v": v}.items()):
            if self.pages:
                block = self.pages[index].block
                shape, device = _without_tokens(block), block.device
            else:
                shape, device = self._shape, self._device or k.device
            _check_floats_on(device, name, new)
            if new.ndim != 4 or (shape and _without_tokens(new) != shape):
                sizes = " = [{}, {}, any, {}]".format(*shape) if shape else ""
                raise InputError(
                    f"{name} has shape {list(new.shape)}, but must be "
                    f"[batch_size, n_kv_heads, new, head_dim]{sizes}"
                )
        if k.shape[2] != v.shape[2]:
            raise InputError(f"k has {k.shape[2]} tokens, but v has {v.shape[2]}")


def _without_tokens(entries: Tensor) -> tuple[int, ...]:
    """Return the tensor's shape without its axis of tokens."""
    batch, heads, _, head_dim = entries.shape
    return batch, heads, head_dim


def _check_range(name: str, new: Tensor, dtype: torch.dtype | None) -> None:
    """Raise if the cache's type is narrower than that of the entries, and cannot hold them."""
    if dtype is None or dtype == new.dtype or not new.numel():
        return
    limit = torch.finfo(dtype).max
    # Bfloat16 has the range of float32 but for its rounding, which is not worth a wait on a GPU.
    if limit < torch.finfo(new.dtype).max / 2:
        largest = float(new.abs().max())
        if largest > limit:
            raise InputError(
                f"{name} has a value of magnitude {largest:g}, but the cache is {dtype}, which "
                f"holds at most {limit:g}: make the cache with dtype={new.dtype}"
            )


def _check_queries(q: Tensor, k: Tensor) -> None:
    batch, n_kv_heads, n_new, head_dim = k.shape
    if q.ndim != 4 or q.shape != (batch, q.shape[1], n_new, head_dim) or q.shape[1] % n_kv_heads:
        raise InputError(
            f"q has shape {list(q.shape)}, but must be [batch_size, n_heads, new, head_dim] = "
            f"[{batch}, a multiple of {n_kv_heads}, {n_new}, {head_dim}]"
        )
    _check_floats_on(k.device, "q", q)


def _check_floats_on(device: torch.device, name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {tensor.dtype}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the cache is on {device}")


def _move_tokens(k: Tensor, v: Tensor, index: Tensor) -> None:
    """Make token index[i] of each row its token i. Tokens that are in place are not touched."""
    [targets] = torch.where(index != torch.arange(len(index), device=index.device))
    sources = index[targets]
    batch, _, capacity, _ = k.shape
    if dense.are_pages(k, v) and batch * capacity <= INT32_MAX:
        first_slots = torch.arange(batch, device=index.device)[:, None] * capacity
        source_slots = (first_slots + sources).flatten().int()
        target_slots = (first_slots + targets).flatten().int()
        ops.compact(k, v, source_slots, target_slots)
    else:
        for block in k, v:
            block[:, :, targets] = block[:, :, sources]
