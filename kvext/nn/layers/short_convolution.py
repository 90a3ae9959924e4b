"""LFM2's layer: a convolution over the last few tokens, with a gate on each side."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kvext.nn.layers.recurrent import Read, cells_of_convolution, taps_of
from kvext.ops.backend import States
from kvext.ops.native import Kernels


@dataclass(frozen=True)
class ShortConvolution:
    n_outputs: int
    length: int
    has_bias: bool

    @property
    def input_sizes(self) -> list[int]:
        return [3 * self.n_outputs]

    @property
    def n_cells(self) -> int:
        return cells_of_convolution(self.n_outputs)

    def load(self, read: Read) -> list[Tensor]:
        taps = taps_of(read(0, (self.n_outputs, 1, self.length)))
        return [taps, read(1, (self.n_outputs,))] if self.has_bias else [taps]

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
        (before, after, values), (gated, mixed, _) = x.chunk(3, 1), scratch.chunk(3, 1)
        queue.activate(gated, before, "product", 0, values)
        bias = weights[1] if self.has_bias else None
        queue.convolve(mixed, gated, weights[0], bias, False, states, first_cell)
        queue.activate(out, after, "product", 0, mixed)
