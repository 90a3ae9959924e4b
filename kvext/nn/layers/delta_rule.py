"""Qwen3.5's linear attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvext.checks import ceil_div
from kvext.nn.layers.context import LayerContext
from kvext.nn.layers.convolution import convolution_cells, declare_taps
from kvext.nn.names import TensorNames
from kvext.nn.specs import FixedNormSpec, MatrixSpec, Specs, StateCache, VectorSpec
from kvext.ops.backend import CELL
from kvext.ops.blocks import Role

MOST_KEY_DIM = 128
_L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class DeltaRule:
    """A mixer that runs a convolution, then the gated delta rule, and then a gated norm."""

    n_key_heads: int
    n_heads: int
    key_dim: int
    value_dim: int
    convolution_length: int

    @property
    def _width(self) -> int:
        return self.n_heads * self.value_dim

    @property
    def _qkv_sizes(self) -> list[int]:
        key_size = self.n_key_heads * self.key_dim
        return [key_size, key_size, self._width]

    @property
    def _projected_sizes(self) -> list[int]:
        """The first matrix's parts: q, k and v together; the gate; each head's beta; its dt."""
        return [sum(self._qkv_sizes), self._width, self.n_heads, self.n_heads]

    @property
    def cache(self) -> StateCache:
        n_tiles = self.n_heads * ceil_div(self.value_dim, CELL)
        return StateCache(convolution_cells(sum(self._qkv_sizes)) + n_tiles * self.key_dim)

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        return {
            "recurrent_in": MatrixSpec(
                names.recurrent_in, self._projected_sizes, hidden_size, n_sensitive=2 * self.n_heads
            ),
            "recurrent_out": MatrixSpec(
                [names.recurrent_out], [hidden_size], self._width, Role.SENSITIVE
            ),
            "taps": declare_taps(names, sum(self._qkv_sizes), self.convolution_length),
            "decay_rates": VectorSpec(names.a_log, (self.n_heads,), torch.exp),
            "dt_bias": VectorSpec(names.dt_bias, (self.n_heads,)),
            # This is no NormSpec, because the checkpoint's `norm_offset` does not apply to it.
            "output_gain": VectorSpec(names.delta_norm, (self.value_dim,)),
            # With these gains, an RMSNorm gives k a length of 1, and q one of key_dim ** -0.5.
            "q_norm": FixedNormSpec(self.key_dim, self.key_dim**-1),
            "k_norm": FixedNormSpec(self.key_dim, self.key_dim**-0.5),
        }

    def run(self, context: LayerContext, out: Tensor, x: Tensor) -> None:
        queue = context.queue
        buffer = context.activations.buffer
        vectors = context.weights.vectors
        states = context.cache.states
        projected = buffer("projected", sum(self._projected_sizes))
        context.multiply("recurrent_in", projected, x)
        qkv, gate, beta, dt = projected.split(self._projected_sizes, 1)

        convolved = buffer("convolved", qkv.shape[1])
        queue.convolve(convolved, qkv, vectors["taps"], None, True, states, context.first_cell)
        q, k, v = convolved.split(self._qkv_sizes, 1)
        q, k = (part.unflatten(1, (-1, self.key_dim)) for part in (q, k))
        v = v.unflatten(1, (-1, self.value_dim))
        for key, part in ("q_norm", q), ("k_norm", k):
            gain = context.weights.norms[key].weight
            queue.norm(part, part, None, gain, None, _L2_NORM_EPS / self.key_dim, False, 1)

        mixed = buffer("mixed", self._width)
        heads = mixed.view(v.shape)
        first_cell = context.first_cell + convolution_cells(qkv.shape[1])
        queue.delta_rule(
            heads, q, k, v, beta, dt, vectors["decay_rates"], vectors["dt_bias"], states, first_cell
        )
        queue.norm(heads, heads, None, vectors["output_gain"], None, context.norm_eps, False, 1)
        queue.activate(mixed, gate, "gated_silu", 0, mixed)
        context.multiply("recurrent_out", out, mixed)
