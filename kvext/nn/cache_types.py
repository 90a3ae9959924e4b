"""Chooses the type in which each layer keeps K and V, from an estimate of what rounding would do.

Some models have biases of several hundred in their keys, whose rounding would drown the differences
between scores. A few fixed inputs go through each layer's matrices to find such layers: random
signs, and tokens' embeddings, which show any residual channel that is always large.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from kvext.nn.adapter import Adapter
from kvext.nn.architecture import Architecture
from kvext.nn.layers.attention import HeadViews
from kvext.nn.weights import Weights
from kvext.ops.backend import Backend

_N_PROBES = 4  # of each kind
# The most noise that rounding may add: to a score, or as a share of the layer's result. Beyond it
# the logits move by more than the type moves them in an ordinary model.
_MOST_NOISE = {torch.float16: 0.004, torch.bfloat16: 0.032, torch.int8: 0.04}
_ADAPTER_SLACK = 2  # so that an ordinary adapter on a layer near the limit is not reported


class _Samples(NamedTuple):
    """[n_probes, n_kv_heads, heads in a group or 1, head_dim]. Q and k have the sizes that rope
    would give them, and q has attention's scale."""

    q: Tensor
    k: Tensor
    v: Tensor


class CacheTypes:
    def __init__(
        self, arch: Architecture, weights: Weights, backend: Backend, asks_int8: bool
    ) -> None:
        self._arch, self._weights, self._backend = arch, weights, backend
        choices = [torch.int8] * asks_int8 + [backend.kv_dtype, torch.float32]
        self.chosen = {i: torch.float32 for i, kind in enumerate(arch.layers) if kind.keeps_kv}
        if choices[0] == torch.float32:
            return
        ids = np.random.default_rng(0).integers(0, arch.vocab_size, _N_PROBES)
        tokens = torch.empty(
            _N_PROBES, arch.hidden_size, dtype=torch.float32, device=backend.device
        )
        on_device = torch.tensor(ids, dtype=torch.int32, device=backend.device)
        backend.queue().look_up(tokens, weights.embedding.weights, on_device, 1)
        tokens = rms_norm(tokens, [arch.hidden_size], eps=1e-20)
        self._probes = torch.cat([_signs(_N_PROBES, arch.hidden_size).to(tokens), tokens])
        for index in self.chosen:
            samples = self._samples(index)
            self.chosen[index] = next(t for t in choices if self._holds(index, t, samples))
        n_wider = sum(dtype != torch.int8 for dtype in self.chosen.values())
        if asks_int8 and 2 * n_wider > len(self.chosen):
            message = (
                f"{n_wider} of {len(self.chosen)} layers have keys or values that int8 cannot hold"
            )
            warnings.warn(f"{message}, so they keep a wider type", stacklevel=2)

    def check(self, adapter: Adapter, name: str) -> None:
        """The types are fixed by now, so all that can be done is to warn."""
        for index, dtype in self.chosen.items():
            is_at_risk = dtype != torch.float32 and (index, "qkv") in adapter.parts
            if is_at_risk and not self._holds(
                index, dtype, self._samples(index, adapter), _ADAPTER_SLACK
            ):
                return _warn(f"with {name}, layer {index}'s keys and values", dtype)

    @torch.inference_mode()
    def _samples(self, index: int, adapter: Adapter | None = None) -> _Samples:
        arch, layer, backend = self._arch, self._weights.layers[index], self._backend
        heads, n_pairs = arch.layers[index].heads, arch.layers[index].rope.n_pairs
        norm, queue = layer.attention_norm, backend.queue()
        x = self._probes * norm.weight + (0 if norm.bias is None else norm.bias)
        x, qkv = x.to(backend.activation_dtype), x.new_empty(len(x), sum(arch.input_sizes(index)))
        backend.multiply(queue, qkv, x, layer.qkv)
        if adapter:
            down, ups, rank = adapter.parts[index, "qkv"]
            backend.multiply(
                queue, low := x.new_empty(len(x), -(-rank // 8) * 8)[:, :rank], x, down
            )
            for matrix, ranks, outputs in ups:
                backend.multiply(queue, qkv[:, outputs], low[:, ranks], matrix, adds=True)
        views, parts = HeadViews.of(qkv.cpu().double(), heads, arch.has_attention_gate), []
        for name, part in zip("qkv", views[:3], strict=True):
            if own := layer.head_norms.get(name):
                part = rms_norm(part, [heads.head_dim], own.weight.cpu().double())
            parts.append(part.unflatten(1, (heads.n_kv_heads, -1)))
        q, k, v = parts
        for part in q, k:  # rope mixes the two elements of each pair
            pairs = part[..., : 2 * n_pairs].unflatten(3, (2, n_pairs))
            pairs[:] = pairs.square().mean(3, keepdim=True).sqrt()
        return _Samples(q * arch.attention[index].scale, k, v)

    def _holds(self, index: int, dtype: torch.dtype, samples: _Samples, slack: float = 1) -> bool:
        if dtype == torch.float32:
            return True
        q, k, v = samples
        # A GPU's prefill also rounds the queries to the type of the keys.
        rounded = [k, v] if self._backend.is_host else [k, v, q / self._arch.attention[index].scale]
        if dtype != torch.int8 and not all(self._is_in_range(dtype, part) for part in rounded):
            return False
        in_scores = (q * _noise(dtype, k)).square().sum(3).mean(0).sqrt().max()
        most = slack * _MOST_NOISE[dtype]
        return bool(in_scores <= most) and self._share_of_result(index, v, _noise(dtype, v)) <= most

    @torch.inference_mode()
    def _share_of_result(self, index: int, v: Tensor, noise: Tensor) -> float:
        """The output matrix may cancel what is large in the values, or magnify what is small."""
        heads, backend = self._arch.layers[index].heads, self._backend
        both = torch.stack([v, noise * _signs(*v.shape)])
        sizes = (
            both.flatten(1).abs().amax(1).clamp(min=1e-30)
        )  # so that any activation type holds both
        x = (both.flatten(1) / sizes[:, None]).view(-1, *v.shape[1:])
        x = x.expand(-1, -1, heads.n_heads // heads.n_kv_heads, -1).flatten(1)
        x = x.to(backend.device, backend.activation_dtype).contiguous()
        out = x.new_empty(len(x), self._arch.hidden_size, dtype=torch.float32)
        matrix = self._weights.layers[index].attention_out._replace(bias=None)
        backend.multiply(backend.queue(), out, x, matrix)
        result, error = (out.cpu().double().view(2, -1).norm(dim=1) * sizes).tolist()
        return float(error / result) if result else 0.0

    def _is_in_range(self, dtype: torch.dtype, samples: Tensor) -> bool:
        """An input that lines up with a row of weights gives sqrt(hidden_size) times the usual."""
        largest, limits = float(samples.square().mean(0).sqrt().max()), torch.finfo(dtype)
        is_tiny = 0 < largest < 4 * limits.smallest_normal
        return not (is_tiny or largest * math.sqrt(self._arch.hidden_size) > limits.max)


def _signs(*shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(0, 2, shape) * 2.0 - 1)


def _noise(dtype: torch.dtype, heads: Tensor) -> Tensor:
    """The deviation of each element's rounding error."""
    if dtype == torch.int8:
        steps = (heads.abs().amax(3, keepdim=True) / 127).expand_as(heads)
    else:
        limits = torch.finfo(dtype)
        steps = heads.abs().clamp(min=limits.smallest_normal) * limits.eps * 0.75
    return steps / math.sqrt(12)


def _warn(what: str, dtype: torch.dtype) -> None:
    warnings.warn(
        f"{what} are too large or too small for {str(dtype).removeprefix('torch.')}, so the logits "
        "may be off: load the model with dtype='float32' and cache_dtype='auto'",
        RuntimeWarning,
        stacklevel=2,
    )
