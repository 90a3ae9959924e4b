"""A KV cache for a model that its user wrote."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvext import ops
from kvext.checks import INT32_MAX, checked_float, checked_int, checked_type
from kvext.errors import InputError, shown
from kvext.ops import dense, sdpa
from kvext.ops.kernels import refuse_autograd
from kvext.system.memory import reserve

_FIRST_CAPACITY = 64
_HUGE_PAGE = 2 << 20


class RowPages:
    """K or V, in one page for each row: [batch, heads, capacity, head_dim]."""

    def __init__(self, like: Tensor, dtype: torch.dtype | None = None) -> None:
        batch, heads, _, head_dim = like.shape
        self.block = like.new_empty(batch, heads, 0, head_dim, dtype=dtype)
        self.length = 0

    def used(self) -> Tensor:
        return self.block.narrow(2, 0, self.length)

    def reserve(self, length: int) -> None:
        batch, heads, capacity, head_dim = self.block.shape
        if length > capacity:
            # Room beyond a prompt, or its first new token would copy it all.
            capacity = max(_FIRST_CAPACITY, length * 3 // 2)
            with torch.inference_mode(False):  # or it could be written only in inference mode
                block = _empty(self.block, batch, heads, capacity, head_dim)
            block[:, :, : self.length] = self.used()
            self.block = block

    def append(self, new: Tensor, count: int) -> None:
        """Into room that has been reserved."""
        self.block.narrow(2, self.length, count).copy_(new)
        self.length += count


def _empty(like: Tensor, *shape: int) -> Tensor:
    """On the CPU, in huge pages once it fills one: small ones cost a long row a TLB miss each."""
    n_bytes = math.prod(shape) * like.itemsize
    if not like.is_cpu or n_bytes < _HUGE_PAGE or torch.compiler.is_compiling():
        return like.new_empty(shape)
    return reserve(-(-n_bytes // _HUGE_PAGE) * _HUGE_PAGE)[:n_bytes].view(like.dtype).view(shape)


class PagedLayer:
    """One layer's K and V. All tensors are [batch, heads, tokens, head_dim]."""

    def __init__(self) -> None:
        # What a PagedCache demands of its layers. The shape is batch, KV heads and head size.
        self._shape: tuple[int, int, int] | None = None
        self._dtype: torch.dtype | None = None
        self._device: torch.device | None = None
        self._pages: tuple[RowPages, ...] = ()  # K's and V's, from the first append on
        self._checked: list[Any] = []  # the kinds of tensor that were last found good
        self._recorded: dense.RecordedStep | None = None

    @property
    def seq_len(self) -> int:
        """How many tokens are stored, which is the next one's position."""
        return self._pages[0].length if self._pages else 0

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append, and return all of K and V as views. They hold until the cache is edited."""
        self._check(k=k, v=v)
        keys, values = self._append(k, v)
        return keys.used().to(k.dtype), values.used().to(v.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
        """Append, and return q's causal attention over all that is stored, shaped like q."""
        if scale is not None and type(scale) is not float:
            scale = checked_float("scale", scale, -1e30, 1e30)
        if (step := self._recorded) and self._pages:
            keys, values = self._pages
            if step.serves(q, k, v, scale, keys.block, values.block, keys.length):
                out = step.run(q, k, v, keys.length)
                keys.length = values.length = keys.length + 1
                return out
        self._check(q=q, k=k, v=v)
        scale = None if scale is None else checked_float("scale", scale, -1e30, 1e30)
        length = self.seq_len
        try:
            keys, values = self._append(k, v)
            self._recorded = dense.RecordedStep.of(q, k, v, scale, keys.block, values.block)
            return _causal_attention(q, keys, values, scale)
        except BaseException:
            truncate(self, length)
            raise

    def __getstate__(self) -> dict[str, Any]:
        """A recording holds addresses, so a copy makes its own."""
        return vars(self) | {"_recorded": None}

    def _check(self, **given: Tensor) -> None:
        refuse_autograd(**given)
        # Decoding repeats these, and checking them costs more than attending to a short row.
        if (kinds := [(x.shape, x.dtype, x.device) for x in given.values()]) != self._checked:
            self._check_entries(given["k"], given["v"])
            if "q" in given:
                _check_queries(given["q"], given["k"])
            self._checked = kinds if self._pages else []

    def _check_entries(self, k: Tensor, v: Tensor) -> None:
        for index, (name, new) in enumerate({"k": k, "v": v}.items()):
            if not new.is_floating_point():
                raise TypeError(f"{name} must hold floats, not {new.dtype}")
            block = self._pages[index].block if self._pages else None
            shape = self._shape if block is None else (*block.shape[:2], block.shape[3])
            if new.ndim != 4 or (shape and (*new.shape[:2], new.shape[3]) != shape):
                sizes = " = [{}, {}, any, {}]".format(*shape) if shape else ""
                raise InputError(
                    f"{name} has shape {list(new.shape)}, but must be "
                    f"[batch_size, n_kv_heads, new, head_dim]{sizes}"
                )
            if new.device != (device := self._device or (k if block is None else block).device):
                raise InputError(f"{name} is on {new.device}, but the cache is on {device}")
        if k.shape[2] != v.shape[2]:
            raise InputError(f"k has {k.shape[2]} tokens, but v has {v.shape[2]}")

    def _append(self, k: Tensor, v: Tensor) -> tuple[RowPages, RowPages]:
        self._recorded = None  # it would keep blocks alive that these pages outgrow
        if self._pages and k.shape[2] > 1:  # they may be views of trimmed entries, about to go
            k, v = k.clone(), v.clone()
        self._pages = self._pages or (RowPages(k, self._dtype), RowPages(v, self._dtype))
        (keys, values), count = self._pages, k.shape[2]
        for pages in self._pages:  # first, so that running out of memory changes neither
            pages.reserve(pages.length + count)
        keys.append(k, count)
        values.append(v, count)
        return keys, values


def pages_of(layer: PagedLayer) -> tuple[RowPages, ...]:
    """K's and V's, or none before the first append."""
    return layer._pages  # noqa: SLF001


def replace_pages(layer: PagedLayer, pages: tuple[RowPages, ...]) -> None:
    layer._pages, layer._checked = pages, []  # noqa: SLF001


def truncate(layer: PagedLayer, length: int) -> None:
    for pages in pages_of(layer):
        pages.length = length


def gather(layer: PagedLayer, index: Tensor) -> None:
    for pages in pages_of(layer):
        pages.reserve(len(index))
    if len(index):
        blocks = [pages.block for pages in pages_of(layer)]
        _move(blocks, index.to(blocks[0].device))
    truncate(layer, len(index))


class PagedCache:
    """`cache[i]` is layer i. Without a `dtype` or a `device`, it takes those of the first K."""

    def __init__(
        self,
        n_layers: int,
        n_kv_heads: int,
        head_dim: int,
        batch_size: int = 1,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        shape = (
            checked_int("batch_size", batch_size, low=1),
            checked_int("n_kv_heads", n_kv_heads, low=1),
            checked_int("head_dim", head_dim, low=1),
        )
        if dtype is not None:
            checked_type("dtype", dtype, torch.dtype, "a torch.dtype")
            if not dtype.is_floating_point:
                raise InputError(f"dtype is {dtype}, but must be a floating-point type")
        checked_type("device", device, str | torch.device | None, "a string")
        try:
            # By way of a tensor, which gives the device its index.
            place = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"device is {shown(device)}, which torch cannot use") from error
        n_layers = checked_int("n_layers", n_layers, low=1, high=1 << 16)
        self._layers = [PagedLayer() for _ in range(n_layers)]
        for layer in self._layers:
            layer._shape, layer._dtype, layer._device = shape, dtype, place  # noqa: SLF001

    def __getitem__(self, index: int) -> PagedLayer:
        return self._layers[index]

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[PagedLayer]:
        return iter(self._layers)


def _check_queries(q: Tensor, k: Tensor) -> None:
    batch, n_kv_heads, n_new, head_dim = k.shape
    if q.ndim != 4 or q.shape != (batch, q.shape[1], n_new, head_dim) or q.shape[1] % n_kv_heads:
        raise InputError(
            f"q has shape {list(q.shape)}, but must be [batch_size, n_heads, new, head_dim] = "
            f"[{batch}, a multiple of {n_kv_heads}, {n_new}, {head_dim}]"
        )
    if not q.is_floating_point():
        raise TypeError(f"q must hold floats, not {q.dtype}")
    if q.device != k.device:
        raise InputError(f"q is on {q.device}, but the cache is on {k.device}")


def _causal_attention(q: Tensor, keys: RowPages, values: RowPages, scale: float | None) -> Tensor:
    (batch, _, n_new, _), n_keys, k, v = q.shape, keys.length, keys.block, values.block
    if n_new and dense.are_pages(k, v) and (q.is_cpu or n_new <= dense.MOST_DECODE_TOKENS):
        return dense.attend(q, k, v, dense.Spans.causal(batch, n_new, n_keys, q.device), scale)
    return sdpa.attend(q, keys.used().to(q.dtype), values.used().to(q.dtype), scale)


def _move(blocks: list[Tensor], index: Tensor) -> None:
    """Token index[i] of each row becomes its token i. Those already in place are not touched."""
    k, v = blocks
    [targets] = torch.where(index != torch.arange(len(index), device=index.device))
    batch, _, capacity, _ = k.shape
    if dense.are_pages(k, v) and batch * capacity <= INT32_MAX:
        firsts = torch.arange(batch, device=index.device)[:, None] * capacity
        ops.compact(k, v, *((firsts + at).flatten().int() for at in (index[targets], targets)))
    else:
        for block in blocks:
            block[:, :, targets] = block[:, :, index[targets]]
