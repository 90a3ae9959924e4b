"""What the decoder and the loader need of a layer that keeps a state in place of K/V."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor
from torch.nn.functional import pad

from kvext.ops.backend import CELL, States
from kvext.ops.native import Kernels

TAPS = 4  # the longest convolution

Read = Callable[[int, tuple[int, ...]], Tensor]  # by its index in the layout's list, and its shape


class Recurrent(Protocol):
    """It lies between two matrices, where attention would."""

    @property
    def input_sizes(self) -> list[int]:
        """Of the first matrix's parts."""

    @property
    def n_outputs(self) -> int: ...

    @property
    def n_cells(self) -> int:
        """Of its state."""

    def load(self, read: Read) -> list[Tensor]:
        """Its own small weights, in float32."""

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
        """`scratch` is as large as x."""


def cells_of_convolution(width: int) -> int:
    return -(-width // CELL) * (TAPS - 1)


def taps_of(weight: Tensor) -> Tensor:
    """From [width, 1, length] to [TAPS, width]."""
    return pad(weight[:, 0], (TAPS - weight.shape[2], 0)).T.contiguous()
