"""Qwen3.5's linear attention: a convolution, then the gated delta rule, then a gated norm."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kvext.nn.layers.recurrent import Read, cells_of_convolution, taps_of
from kvext.ops.backend import CELL, States
from kvext.ops.native import Kernels

MOST_KEY_DIM = 128
_LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class DeltaRule:
    n_key_heads: int
    n_heads: int
    key_dim: int
    value_dim: int
    length: int  # of the convolution
    norm_eps: float

    @property
    def n_outputs(self) -> int:
        return self.n_heads * self.value_dim

    @property
    def input_sizes(self) -> list[int]:
        """Q, K and V together; the gate; each head's strength; each head's step."""
        return [sum(self._qkv_sizes), self.n_outputs, self.n_heads, self.n_heads]

    @property
    def _qkv_sizes(self) -> list[int]:
        return [self.n_key_heads * self.key_dim] * 2 + [self.n_outputs]

    @property
    def n_cells(self) -> int:
        n_tiles = self.n_heads * -(-self.value_dim // CELL)
        return cells_of_convolution(sum(self._qkv_sizes)) + n_tiles * self.key_dim

    def load(self, read: Read) -> list[Tensor]:
        taps = taps_of(read(0, (sum(self._qkv_sizes), 1, self.length)))
        rates, biases = read(1, (self.n_heads,)).exp(), read(2, (self.n_heads,))
        # With these gains an RMSNorm gives k a length of 1, and q one of key_dim ** -0.5.
        gains = (taps.new_full([self.key_dim], self.key_dim**power) for power in (-1, -0.5))
        return [taps, rates, biases, read(3, (self.value_dim,)), *gains]

    def run(
        self,
        queue: Kernels,
        out: Tensor,
        x: Tensor,
        scratch: Tensor,
        weights: Sequence[Tensor],
        states: States,
        first_cell: int,
    ) -> None:
        taps, rates, biases, gain, *qk_gains = weights
        qkv, gate, strengths, steps = x.split(self.input_sizes, 1)
        mixed = scratch[:, : qkv.shape[1]]
        queue.convolve(mixed, qkv, taps, None, True, states, first_cell)
        q, k, v = mixed.split(self._qkv_sizes, 1)
        q, k = (part.unflatten(1, (-1, self.key_dim)) for part in (q, k))
        v, heads = (part.unflatten(1, (-1, self.value_dim)) for part in (v, out))
        for part, own in zip((q, k), qk_gains, strict=True):
            queue.norm(part, part, None, own, None, _LENGTH_EPS / self.key_dim, False, 1)
        first_cell += cells_of_convolution(qkv.shape[1])
        queue.delta_rule(heads, q, k, v, strengths, steps, rates, biases, states, first_cell)
        queue.norm(heads, heads, None, gain, None, self.norm_eps, False, 1)
        queue.activate(out, gate, "gated_silu", 0, out)
