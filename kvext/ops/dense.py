"""Attention over a dense cache, whose K and V are [batch, n_kv_heads, n_keys, head_dim].

The kernels treat such a cache as a pool with one page for each row.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.ops import native, queues

# On CUDA, up to this many new tokens, reading the pages once for each token is faster than SDPA.
MOST_DECODE_TOKENS = 16
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Spans(NamedTuple):
    """The range of keys that each query sees. All tensors are int32."""

    table: Tensor  # [batch, 1]: the page table
    rows: Tensor | None  # [batch * n_queries]: each query's row; None if each row has one query
    starts: Tensor | None  # [batch * n_queries]; None if every query starts at key 0
    ends: Tensor  # [batch * n_queries]

    @classmethod
    def between(cls, starts: Tensor | None, ends: Tensor) -> "Spans":
        """Build the spans from each query's first key and end, both int32 [batch, n_queries]."""
        rows = torch.arange(len(ends), dtype=torch.int32, device=ends.device)
        return cls(
            rows.view(-1, 1),
            rows.repeat_interleave(ends.shape[1]) if ends.shape[1] != 1 else None,
            None if starts is None else starts.flatten().contiguous(),
            ends.flatten().contiguous(),
        )

    @classmethod
    def causal(cls, batch: int, n_queries: int, n_keys: int, device: torch.device) -> "Spans":
        # Every layer of a step asks for the same spans, so the CPU caches them. CUDA does not,
        # because a caller on another stream might read them before they have been written.
        build = _cached_causal if device.type == "cpu" else _causal
        return build(batch, n_queries, n_keys, device)


def _causal(batch: int, n_queries: int, n_keys: int, device: torch.device) -> Spans:
    ends = torch.arange(n_keys - n_queries + 1, n_keys + 1, dtype=torch.int32, device=device)
    return Spans.between(None, ends.expand(batch, -1))


_cached_causal = functools.lru_cache(maxsize=4)(_causal)


def are_pages(k: Tensor, v: Tensor) -> bool:
    """Return whether the kernels can read this K and V in place, as pages."""
    head_dim = k.shape[3]
    if k.shape != v.shape or k.dtype != v.dtype or k.dtype not in _TYPES or not k.numel():
        return False
    if head_dim % 8 or head_dim > native.MAX_HEAD_DIM or k.stride(3) != 1 or v.stride(3) != 1:
        return False
    if k.is_cuda and native.has_kernels_for(k.device):
        return not any(n % 8 for x in (k, v) for n in (x.storage_offset(), *x.stride()[:3]))
    return k.is_cpu


def attend(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float | None) -> Tensor:
    """Attend with q [batch, n_heads, n_queries, head_dim], and return a tensor of that shape.

    In the result's memory, tokens come before heads. The code makes as few views as it can, because
    each costs microseconds, which matters in a decode step.
    """
    batch, _, n_queries, _ = q.shape
    flat = q.squeeze(2) if n_queries == 1 else q.transpose(1, 2).flatten(0, 1)
    flat = flat.contiguous() if q.dtype == k.dtype else flat.float().contiguous()
    if flat.is_cuda and flat.storage_offset() % 8:  # The kernel loads 16 bytes at a time.
        flat = flat.clone()
    out = torch.empty_like(flat)
    table, rows, starts, ends = spans
    queues.queue(k.device).attention(
        out, None, flat, k, v, table, ends, starts, rows, scale, 0, None, None
    )
    out = out.unsqueeze(2) if n_queries == 1 else out.unflatten(0, (batch, -1)).transpose(1, 2)
    return out if out.dtype == q.dtype else out.to(q.dtype)


class RecordedStep:
    """A recording of the append and the attention for one new token in each row, on the CPU.

    On a short row, checking the kernels' arguments at every step would cost more than running them.
    """

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, v: Tensor, scale: float | None, keys: Tensor, values: Tensor
    ) -> "RecordedStep | None":
        """Record a step for tensors like these, or return None if they cannot be recorded."""
        is_plain = q.is_cpu and q.shape[2] == 1 and q.dtype == k.dtype == v.dtype == keys.dtype
        if not is_plain or torch.compiler.is_compiling() or not are_pages(keys, values):
            return None
        if len(keys) * keys.shape[2] >= 2**31:  # Slots are int32.
            return None
        # Buffers that are made in inference mode could not be written outside it.
        # torch.inference_mode() wraps this in Python, where Ctrl-C could leave the mode changed.
        with torch._C._InferenceMode(False):
            return cls(q, k, v, scale, keys, values)

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, keys: Tensor, values: Tensor
    ) -> None:
        self._signature = _signature(q, k, v)
        self._scale = scale
        self._keys = keys
        self._values = values
        self._capacity = keys.shape[2]
        self._q, self._k, self._v, self._out = (q.new_empty(x.shape) for x in (q, k, v, q))
        rows = torch.arange(len(q), dtype=torch.int32, device="cpu")
        table = rows[:, None]
        indices = torch.stack([rows, rows])  # `run` writes each row's slot, then its new length.
        self._held = table, indices  # The recorder has only their addresses.
        self._indices = indices.numpy()
        self._indices_when_empty = np.array([rows.numpy() * self._capacity, [1] * len(q)], np.int32)
        q, k, v, out = (x[:, :, 0] for x in (self._q, self._k, self._v, self._out))
        self._recorder = native.cpu_recorder()
        self._recorder.append(keys, values, k, v, indices[0])
        self._recorder.attention(
            out, None, q, keys, values, table, indices[1], None, None, scale, 0, None, None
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
        """Return whether this recording can run these inputs on rows of that length."""
        return (
            not torch.compiler.is_compiling()
            and keys is self._keys
            and values is self._values
            and length < self._capacity
            and type(q) is type(k) is type(v) is Tensor
            and scale == self._scale
            and _signature(q, k, v) == self._signature
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, length: int) -> Tensor:
        self._q.copy_(q)
        self._k.copy_(k)
        self._v.copy_(v)
        np.add(self._indices_when_empty, length, out=self._indices)
        self._recorder.replay(torch.get_num_threads())
        return self._out.clone()


def _signature(*tensors: Tensor) -> list[tuple[object, ...]]:
    wants_grad = torch.is_grad_enabled()
    return [(x.shape, x.dtype, x.is_cpu, wants_grad and x.requires_grad) for x in tensors]
