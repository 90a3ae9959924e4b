"""Chooses the type in which each layer keeps K and V, from an estimate of what rounding would do.

Some models have biases of several hundred in their keys, whose rounding would drown the differences
between scores. A few fixed inputs go through each layer's matrices to find such layers: random
signs, and tokens' embeddings, which show any residual channel that is always large.

The estimate can miss a value beyond float16's range. The runtime widens a layer that meets one.
"""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from kvext.nn.adapter import Adapter, padded_rank
from kvext.nn.architecture import Architecture
from kvext.nn.rope import LONG, SHORT, Rope
from kvext.nn.weights import Weights
from kvext.ops.backend import Backend

_N_PROBES = 4  # of each kind
# The most noise that rounding may add: to a score, or as a share of the layer's result. Beyond it
# the logits move by more than the type moves them in an ordinary model.
_MOST_NOISE = {torch.float16: 0.004, torch.bfloat16: 0.032, torch.int8: 0.04}
_ADAPTER_SLACK = 2  # so that an ordinary adapter on a layer near the limit is not reported
_BOUND_SLACK = 1.5  # Rope can put the length of a pair into one element, and products are rounded.
_HEAD_NORMS = "q_norm", "k_norm", "v_norm"


class _Samples(NamedTuple):
    """A layer's q, k and v for the probes: [n_probes, n_kv_heads, group size or 1, head_dim].

    The elements of q and k have the magnitudes that rope would give them, and q is multiplied by
    attention's scale.
    """

    q: Tensor
    k: Tensor
    v: Tensor


class CacheTypes:
    """Chooses the narrowest safe type for each layer's K/V. The result is in `chosen`."""

    def __init__(self, arch: Architecture, weights: Weights, backend: Backend) -> None:
        self._arch = arch
        self._weights = weights
        self._backend = backend
        self.chosen = dict.fromkeys(arch.kv_caches, backend.kv_dtype)
        if backend.kv_dtype != torch.float32:
            for index, dtype in self.chosen.items():
                if not self._holds(index, dtype, self._samples(index)):
                    self.chosen[index] = torch.float32

    def use_int8(self, sizes_of: Callable[[Mapping[int, torch.dtype]], tuple[int, ...]]) -> None:
        """Choose int8 for each layer that it can hold, and where it saves memory.

        All pages have one size, so a narrower layer may only leave a gap in its page. `sizes_of`
        gives the bytes that rows of some lengths take, if the layers have those types.
        """
        wider = self.chosen
        fitting = [index for index in wider if self._holds(index, torch.int8, self._samples(index))]
        chosen = wider | dict.fromkeys(fitting, torch.int8)
        for layers in fitting, *([index] for index in fitting):  # all at once, and then each alone
            without = chosen | {index: wider[index] for index in layers}
            if all(map(operator.le, sizes_of(without), sizes_of(chosen))):
                chosen = without
        self.chosen = chosen
        n_unfit = len(wider) - len(fitting)
        message = f"{n_unfit} of {len(wider)} layers have keys or values that int8 cannot hold"
        if fitting and chosen == wider:
            warnings.warn(f"{message}, and in the others it would save no memory", stacklevel=2)
        elif 2 * n_unfit > len(wider):
            warnings.warn(f"{message}, so they keep a wider type", stacklevel=2)

    def may_overflow(self, adapter: Adapter | None = None) -> bool:
        """Return False only if no input can take a float16 layer's q, k or v out of range.

        On the host it costs nothing to watch for that, so no proof is attempted there.
        """
        narrow = {index for index, dtype in self.chosen.items() if dtype == torch.float16}
        if self._backend.is_host or not narrow:
            return bool(narrow)
        layers = [
            index
            for index, attention in self._arch.attentions.items()
            if (index in narrow or attention.kv_source in narrow)
            and (adapter is None or (index, "qkv") in adapter.parts)
        ]
        largest = torch.finfo(torch.float16).max
        return not all(self._bound(index, adapter) < largest for index in layers)

    @torch.inference_mode()
    def _bound(self, index: int, adapter: Adapter | None) -> float:
        """Return a magnitude that no element of the layer's q, k or v can pass.

        Before its gain, a normed vector of n elements has a length of at most sqrt(n). So an output
        is at most that times the length of its row of weights, plus its value for a zero vector.
        """
        attention = self._arch.attentions[index]
        norms = self._weights.layers[index].norms
        gain, bias = norms["mixer_norm"].weight, norms["mixer_norm"].bias
        zero = torch.zeros_like(gain)[None]
        offsets = self._qkv(index, zero if bias is None else bias[None], adapter)[0]
        rows = self._qkv(index, gain.diag(), adapter) - self._qkv(index, zero, adapter)
        bounds = rows.norm(dim=0) * math.sqrt(len(gain)) + offsets.abs()
        largest = []
        for key, part in zip(_HEAD_NORMS, bounds.split(attention.qkv_sizes), strict=True):
            if key in norms:
                part = norms[key].weight.abs() * math.sqrt(attention.head_dim)
                part += 0 if (head_bias := norms[key].bias) is None else head_bias.abs()
            largest.append(part.max())
        factor = _magnitude(attention.rope, 0)
        if attention.query_scale:
            factor *= _magnitude(attention.query_scale, self._arch.context_length - 1)
        return float(torch.stack(largest).max()) * factor * _BOUND_SLACK

    def _qkv(self, index: int, x: Tensor, adapter: Adapter | None) -> Tensor:
        """Return the layer's q, k and v for inputs that are already normed, end to end."""
        attention = self._arch.attentions[index]
        backend = self._backend
        queue = backend.queue()
        qkv = x.new_zeros(len(x), sum(attention.qkv_sizes))
        out = qkv if attention.kv_source is None else qkv[:, : attention.qkv_sizes[0]]
        x = x.to(backend.activation_dtype)
        backend.multiply(queue, out, x, self._weights.layers[index].matrices["qkv"])
        if adapter:
            update = adapter.parts[index, "qkv"]
            low = x.new_empty(len(x), padded_rank(update.rank))[:, : update.rank]
            backend.multiply(queue, low, x, update.down)
            update.add_ups(backend, queue, out, low, None)
        return qkv

    def check(self, adapter: Adapter, name: str) -> None:
        """Warn if the adapter's K/V do not fit a layer's type, which can no longer change."""
        for index, dtype in self.chosen.items():
            if dtype == torch.float32 or (index, "qkv") not in adapter.parts:
                continue
            if not self._holds(index, dtype, self._samples(index, adapter), _ADAPTER_SLACK):
                warnings.warn(
                    f"with {name}, layer {index}'s keys and values are too large or too small for "
                    f"{str(dtype).removeprefix('torch.')}, so the logits may be off: "
                    "load the model with dtype='float32' and cache_dtype='auto'",
                    RuntimeWarning,
                    stacklevel=1,
                )
                return

    @functools.cached_property
    def _probes(self) -> Tensor:
        """The fixed inputs, [2 * _N_PROBES, hidden_size], each with an RMS of 1."""
        hidden_size = self._arch.hidden_size
        device = self._backend.device
        ids = np.random.default_rng(0).integers(0, self._arch.vocab_size, _N_PROBES)
        on_device = torch.tensor(ids, dtype=torch.int32, device=device)
        embeddings = torch.empty(_N_PROBES, hidden_size, dtype=torch.float32, device=device)
        self._backend.queue().look_up(embeddings, self._weights.embedding.weights, on_device, 1)
        embeddings = rms_norm(embeddings, [hidden_size], eps=1e-20)
        return torch.cat([_signs(_N_PROBES, hidden_size).to(embeddings), embeddings])

    @torch.inference_mode()
    def _samples(self, index: int, adapter: Adapter | None = None) -> _Samples:
        attention = self._arch.attentions[index]
        weights = self._weights.layers[index]
        norm = weights.norms["mixer_norm"]
        x = self._probes * norm.weight + (0 if norm.bias is None else norm.bias)
        qkv = self._qkv(index, x, adapter)

        def normed(key: str, heads: Tensor) -> Tensor:
            if key in weights.norms:
                gain = weights.norms[key].weight.cpu().double()
                heads = rms_norm(heads, [attention.head_dim], gain)
            return torch.unflatten(heads, 1, (attention.n_kv_heads, -1))

        views = attention.split(qkv.cpu().double())
        q = normed("q_norm", views.q)
        k = normed("k_norm", views.k)
        n_pairs = attention.rope.n_pairs
        for part in q, k:  # rope mixes the two elements of each pair
            pairs = part[..., : 2 * n_pairs].unflatten(3, (2, n_pairs))
            pairs[:] = pairs.square().mean(3, keepdim=True).sqrt()
        return _Samples(q * attention.rule.scale, k, normed("v_norm", views.v))

    def _holds(self, index: int, dtype: torch.dtype, samples: _Samples, slack: float = 1) -> bool:
        """Return whether the layer's K and V can be rounded to that type without harm."""
        if dtype == torch.float32:
            return True
        q, k, v = samples
        rounded = [k, v]
        if not self._backend.is_host:  # a GPU's prefill also rounds the queries to the keys' type
            rounded.append(q / self._arch.attentions[index].rule.scale)
        if dtype != torch.int8 and not all(self._is_in_range(dtype, part) for part in rounded):
            return False
        in_scores = (q * _noise(dtype, k)).square().sum(3).mean(0).sqrt().max()
        most = slack * _MOST_NOISE[dtype]
        return bool(in_scores <= most) and self._share_of_result(index, v, _noise(dtype, v)) <= most

    @torch.inference_mode()
    def _share_of_result(self, index: int, v: Tensor, noise: Tensor) -> float:
        """Return the size of the noise relative to the values, after the output matrix.

        That matrix may cancel what is large in the values, or magnify what is small.
        """
        attention = self._arch.attentions[index]
        backend = self._backend
        both = torch.stack([v, noise * _signs(*v.shape)])
        # Each is divided by its largest element, so that any activation type can hold it.
        sizes = both.flatten(1).abs().amax(1).clamp(min=1e-30)
        x = (both.flatten(1) / sizes[:, None]).view(-1, *v.shape[1:])
        x = x.expand(-1, -1, attention.n_heads // attention.n_kv_heads, -1).flatten(1)
        x = x.to(backend.device, backend.activation_dtype).contiguous()
        out = x.new_empty(len(x), self._arch.hidden_size, dtype=torch.float32)
        matrix = self._weights.layers[index].matrices["attention_out"]._replace(bias=None)
        backend.multiply(backend.queue(), out, x, matrix)
        result, error = (out.cpu().double().view(2, -1).norm(dim=1) * sizes).tolist()
        return float(error / result) if result else 0.0

    def _is_in_range(self, dtype: torch.dtype, samples: Tensor) -> bool:
        """Return whether such values would neither overflow nor underflow that type."""
        limits = torch.finfo(dtype)
        largest = float(samples.square().mean(0).sqrt().max())
        is_tiny = 0 < largest < 4 * limits.smallest_normal
        # An input that lines up with a row of weights gives sqrt(hidden_size) times the usual size.
        may_overflow = largest * math.sqrt(self._arch.hidden_size) > limits.max
        return not (is_tiny or may_overflow)


def _magnitude(rope: Rope, position: int) -> float:
    """Return the most by which the rope lengthens a vector at that position, and at least 1."""
    regimes = [SHORT] if rope.threshold is None else [SHORT, LONG]
    rotation = np.empty((len(regimes), 2, rope.n_pairs), np.float32)
    rope.rotate(rotation, [position] * len(regimes), regimes)
    return float(np.hypot(rotation[:, 0], rotation[:, 1]).max(initial=1))


def _signs(*shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(0, 2, shape) * 2.0 - 1)


def _noise(dtype: torch.dtype, heads: Tensor) -> Tensor:
    """Return the standard deviation of each element's rounding error."""
    if dtype == torch.int8:
        spacing = (heads.abs().amax(3, keepdim=True) / 127).expand_as(heads)
    else:
        limits = torch.finfo(dtype)
        spacing = heads.abs().clamp(min=limits.smallest_normal) * limits.eps * 0.75
    return spacing / math.sqrt(12)
