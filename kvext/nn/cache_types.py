"""Chooses the type in which each layer keeps K and V, from how large they come out.

Some models have biases of several hundred in their keys, whose rounding would drown the differences
between scores. A few fixed random inputs go through each layer's projection to find such layers.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.nn.adapter import Adapter
from kvext.nn.architecture import Architecture
from kvext.nn.weights import Layer
from kvext.ops.backend import Backend

_N_PROBES = 8
# The most noise that rounding the keys may add to a score. Beyond it the logits move by more than
# the type's own rounding moves them in a model without large keys.
_MOST_NOISE = {torch.float16: 0.004, torch.bfloat16: 0.032, torch.int8: 0.04}
_MOST_INT8_SPREAD = 24  # a head's largest value, over its median one


class _Sizes(NamedTuple):
    """Each element's root mean square, as [n_kv_heads, n_heads in a group or 1, head_dim]."""

    q: Tensor  # with attention's scale
    k: Tensor
    v: Tensor


class CacheTypes:
    def __init__(
        self, arch: Architecture, layers: Sequence[Layer], backend: Backend, asks_int8: bool
    ) -> None:
        self._arch, self._layers, self._backend = arch, layers, backend
        signs = np.random.default_rng(0).integers(0, 2, (_N_PROBES, arch.hidden_size)) * 2 - 1
        self._probes = torch.tensor(signs, dtype=torch.float32, device=backend.device)
        choices = [torch.int8] * asks_int8 + [backend.kv_dtype, torch.float32]
        self.chosen = [torch.float32] * arch.n_layers
        for index in range(arch.n_layers) if choices[0] != torch.float32 else ():
            sizes = self._sizes(index)
            self.chosen[index] = next(dtype for dtype in choices if self._holds(dtype, sizes))
            if not self._is_in_range(backend.activation_dtype, sizes.v):
                _warn(f"layer {index}'s values", backend.activation_dtype)

    def check(self, adapter: Adapter, name: str) -> None:
        """The types are fixed by now, so all that can be done is to warn."""
        for index, dtype in enumerate(self.chosen):
            if (index, "qkv") in adapter.parts and not self._holds(
                dtype, self._sizes(index, adapter), slack=2
            ):
                return _warn(f"with {name}, layer {index}'s keys and values", dtype)

    @torch.inference_mode()
    def _sizes(self, index: int, adapter: Adapter | None = None) -> _Sizes:
        layer, heads, backend = self._layers[index], self._arch.heads(index), self._backend
        norm, queue = layer.attention_norm, backend.queue()
        x = self._probes * norm.weight + (0 if norm.bias is None else norm.bias)
        x, qkv = x.to(backend.activation_dtype), x.new_empty(len(x), sum(heads.qkv_sizes))
        backend.multiply(queue, qkv, x, layer.qkv)
        if adapter:
            down, ups, rank = adapter.parts[index, "qkv"]
            backend.multiply(
                queue, low := x.new_empty(len(x), -(-rank // 8) * 8)[:, :rank], x, down
            )
            for matrix, ranks, outputs in ups:
                backend.multiply(queue, qkv[:, outputs], low[:, ranks], matrix, adds=True)
        shape = heads.n_kv_heads, -1, heads.head_dim
        q, k, v = (
            part.unflatten(1, shape) for part in qkv.cpu().double().split(heads.qkv_sizes, 1)
        )
        if layer.qk_norms:
            q, k = (
                torch.nn.functional.rms_norm(part, [heads.head_dim], own.weight.cpu().double())
                for part, own in zip((q, k), layer.qk_norms, strict=True)
            )
        q, k, v = (part.square().mean(0) for part in (q, k, v))
        for part in q, k:  # rope mixes the two elements of each pair
            pairs = part[..., : 2 * self._arch.rope.n_pairs].unflatten(
                2, (2, self._arch.rope.n_pairs)
            )
            pairs[:] = pairs.mean(2, keepdim=True)
        return _Sizes(q.sqrt() * abs(self._arch.attention[index].scale), k.sqrt(), v.sqrt())

    def _holds(self, dtype: torch.dtype, sizes: _Sizes, slack: float = 1) -> bool:
        if dtype == torch.float32:
            return True
        q, k, v = sizes
        if dtype == torch.int8:
            steps = k.amax(2, keepdim=True) / 127
            fits = bool((v.amax(2) <= slack * _MOST_INT8_SPREAD * v.median(2).values).all())
        else:
            limits = torch.finfo(dtype)
            steps = k.clamp(min=limits.smallest_normal) * limits.eps * 0.75
            fits = self._is_in_range(dtype, k) and self._is_in_range(dtype, v)
        noise = (q * steps).norm(dim=2).max() / math.sqrt(12)
        return fits and bool(noise <= slack * _MOST_NOISE[dtype])

    def _is_in_range(self, dtype: torch.dtype, sizes: Tensor) -> bool:
        """An input that lines up with a row of weights gives sqrt(hidden_size) times the usual."""
        largest, limits = float(sizes.max()), torch.finfo(dtype)
        is_tiny = 0 < largest < 4 * limits.smallest_normal
        return not (is_tiny or largest * math.sqrt(self._arch.hidden_size) > limits.max)


def _warn(what: str, dtype: torch.dtype) -> None:
    warnings.warn(
        f"{what} are too large or too small for {str(dtype).removeprefix('torch.')}, so the logits "
        "may be off: load the model with dtype='float32' and cache_dtype='auto'",
        RuntimeWarning,
        stacklevel=2,
    )
