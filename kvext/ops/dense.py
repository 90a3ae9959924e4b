"""Attention over K and V of shape [batch, n_kv_heads, n_keys, head_dim]: one page for each row."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.ops import native, queues

# On CUDA, reading the pages once a token beats a prefill kernel up to here.
MOST_DECODE_TOKENS = 16
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Spans(NamedTuple):
    """The keys that each query sees. Tensors are int32, [batch * n_queries] but for `table`."""

    table: Tensor
    rows: Tensor | None  # None: one query a row
    starts: Tensor | None
    ends: Tensor

    @classmethod
    def between(cls, starts: Tensor | None, ends: Tensor) -> "Spans":
        """From [batch, n_queries] int32."""
        rows = torch.arange(len(ends), dtype=torch.int32, device=ends.device)
        return cls(
            rows.view(-1, 1),
            rows.repeat_interleave(ends.shape[1]) if ends.shape[1] != 1 else None,
            None if starts is None else starts.flatten().contiguous(),
            ends.flatten().contiguous(),
        )

    @classmethod
    def causal(cls, batch: int, n_queries: int, n_keys: int, device: torch.device) -> "Spans":
        # Every layer of a step asks for the same. On CUDA, another stream might not see them yet.
        return (_recent if device.type == "cpu" else _causal)(batch, n_queries, n_keys, device)


def _causal(batch: int, n_queries: int, n_keys: int, device: torch.device) -> Spans:
    ends = torch.arange(n_keys - n_queries + 1, n_keys + 1, dtype=torch.int32, device=device)
    return Spans.between(None, ends.expand(batch, -1))


_recent = functools.lru_cache(maxsize=4)(_causal)


def are_pages(k: Tensor, v: Tensor) -> bool:
    """Whether the kernels take these as they lie."""
    head_dim = k.shape[3]
    if k.shape != v.shape or k.dtype != v.dtype or k.dtype not in _TYPES or not k.numel():
        return False
    if head_dim % 8 or head_dim > native.MAX_HEAD_DIM or k.stride(3) != 1 or v.stride(3) != 1:
        return False
    if k.is_cuda and native.has_kernels_for(k.device):
        return not any(n % 8 for x in (k, v) for n in (x.storage_offset(), *x.stride()[:3]))
    return k.is_cpu


def attend(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float | None) -> Tensor:
    """q [batch, n_heads, n_queries, head_dim] gives the same shape, with tokens before heads in
    memory. Each view costs microseconds, which a decode step notices."""
    batch, _, n_queries, _ = q.shape
    flat = q.squeeze(2) if n_queries == 1 else q.transpose(1, 2).flatten(0, 1)
    flat = flat.contiguous() if q.dtype == k.dtype else flat.float().contiguous()
    if flat.is_cuda and flat.storage_offset() % 8:  # the kernel loads 16 bytes at a time
        flat = flat.clone()
    out = torch.empty_like(flat)
    table, rows, starts, ends = spans
    queues.queue(k.device).attention(
        out, None, flat, k, v, table, ends, starts, rows, scale, 0, None
    )
    out = out.unsqueeze(2) if n_queries == 1 else out.unflatten(0, (batch, -1)).transpose(1, 2)
    return out if out.dtype == q.dtype else out.to(q.dtype)


class RecordedStep:
    """The append and attention of one new token in each row, on the CPU. On a short row, checking
    the kernels' arguments anew would cost more than running them."""

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, v: Tensor, scale: float | None, keys: Tensor, values: Tensor
    ) -> "RecordedStep | None":
        is_plain = q.is_cpu and q.shape[2] == 1 and q.dtype == k.dtype == v.dtype == keys.dtype
        if not is_plain or torch.compiler.is_compiling() or not are_pages(keys, values):
            return None
        with torch.inference_mode(False):  # or its buffers could be written only in inference mode
            return cls(q, k, v, scale, keys, values) if len(keys) * keys.shape[2] < 2**31 else None

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, keys: Tensor, values: Tensor
    ) -> None:
        self._kinds, self._scale = _kinds(q, k, v), scale
        self._keys, self._values, self._capacity = keys, values, keys.shape[2]
        self._q, self._k, self._v, self._out = (q.new_empty(x.shape) for x in (q, k, v, q))
        rows = torch.arange(len(q), dtype=torch.int32, device="cpu")
        self._held = table, indices = rows[:, None], torch.stack([rows, rows])
        self._indices, self._firsts = (
            indices.numpy(),
            np.array([rows.numpy() * self._capacity, [1] * len(q)], np.int32),
        )
        q, k, v, out = (x[:, :, 0] for x in (self._q, self._k, self._v, self._out))
        self._recorder = native.cpu_recorder()
        self._recorder.append(keys, values, k, v, indices[0])
        self._recorder.attention(
            out, None, q, keys, values, table, indices[1], None, None, scale, 0, None
        )

    def serves(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        keys: Tensor,
        values: Tensor,
        length: int,
    ) -> bool:
        return (
            not torch.compiler.is_compiling()
            and keys is self._keys
            and values is self._values
            and length < self._capacity
            and type(q) is type(k) is type(v) is Tensor
            and scale == self._scale
            and _kinds(q, k, v) == self._kinds
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, length: int) -> Tensor:
        self._q.copy_(q)
        self._k.copy_(k)
        self._v.copy_(v)
        np.add(self._firsts, length, out=self._indices)  # each row's slot, then its new length
        self._recorder.replay(torch.get_num_threads())
        return self._out.clone()


def _kinds(*tensors: Tensor) -> list[tuple[object, ...]]:
    wants_grad = torch.is_grad_enabled()
    return [(x.shape, x.dtype, x.is_cpu, wants_grad and x.requires_grad) for x in tensors]
