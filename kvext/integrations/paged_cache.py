"""A KV cache for a torch model that its user wrote. It is not the page pool of a `Model`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvext.checks import checked_float, checked_int, checked_type
from kvext.errors import InputError, shown
from kvext.integrations.layer_storage import LayerStorage, RowPages
from kvext.ops import dense, sdpa


class PagedLayer:
    """Caches one layer's K and V. All tensors are [batch, heads, tokens, head_dim]."""

    def __init__(self) -> None:
        self.storage = LayerStorage()
        self._recorded: dense.RecordedStep | None = None  # replays a decode step of these shapes

    @property
    def seq_len(self) -> int:
        """The number of tokens that are stored, which is the next token's position."""
        return self.storage.length

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append, and return all of K and V as views, which are valid until the cache is edited."""
        self.storage.check(k=k, v=v)
        keys, values = self._append(k, v)
        return keys.used().to(k.dtype), values.used().to(v.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
        """Append, and return q's causal attention over all that is stored, shaped like q."""
        # A float's range is checked later, off the fast path: a recorded step is replayed only for
        # the scale that it was recorded with, and that scale has passed the check.
        if scale is not None and type(scale) is not float:
            scale = _checked_scale(scale)
        step = self._recorded
        if step and self.storage.pages:
            keys, values = self.storage.pages
            if step.serves(q, k, v, scale, keys.block, values.block, keys.length):
                out = step.run(q, k, v, keys.length)
                keys.length = values.length = keys.length + 1
                return out
        self.storage.check(q=q, k=k, v=v)
        if scale is not None:
            _checked_scale(scale)
        length = self.seq_len
        try:
            keys, values = self._append(k, v)
            self._recorded = dense.RecordedStep.of(q, k, v, scale, keys.block, values.block)
            return _causal_attention(q, keys, values, scale)
        except BaseException:
            self.storage.truncate(length)
            raise

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the recorded step: it holds addresses, so a copy must record its own."""
        return vars(self) | {"_recorded": None}

    def _append(self, k: Tensor, v: Tensor) -> tuple[RowPages, RowPages]:
        self._recorded = None  # it would keep alive the blocks that the pages outgrow
        return self.storage.append(k, v)


class PagedCache:
    """Holds a `PagedLayer` for each of a model's layers: `cache[i]` is layer i.

    Without a `dtype` or a `device`, it takes those of the first K.
    """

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
            # A tensor's device has an index, so this resolves "cuda" to "cuda:0".
            resolved = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"device is {shown(device)}, which torch cannot use") from error
        n_layers = checked_int("n_layers", n_layers, low=1, high=1 << 16)
        self._layers = [PagedLayer() for _ in range(n_layers)]
        for layer in self._layers:
            layer.storage = LayerStorage(shape, dtype, resolved)

    def __getitem__(self, index: int) -> PagedLayer:
        return self._layers[index]

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[PagedLayer]:
        return iter(self._layers)


def _checked_scale(scale: float) -> float:
    return checked_float("scale", scale, -1e30, 1e30)


def _causal_attention(q: Tensor, keys: RowPages, values: RowPages, scale: float | None) -> Tensor:
    batch, _, n_new, _ = q.shape
    k, v = keys.block, values.block
    if n_new and dense.are_pages(k, v) and (q.is_cpu or n_new <= dense.MOST_DECODE_TOKENS):
        spans = dense.Spans.causal(batch, n_new, keys.length, q.device)
        return dense.attend(q, k, v, spans, scale)
    return sdpa.attend(q, keys.used().to(q.dtype), values.used().to(q.dtype), scale)
