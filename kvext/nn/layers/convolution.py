"""The weights and the state of the causal convolution, which both recurrent mixers use."""

from torch import Tensor
from torch.nn.functional import pad

from kvext.checks import ceil_div
from kvext.nn.names import TensorNames
from kvext.nn.specs import VectorSpec
from kvext.ops.backend import CELL

TAPS = 4  # the kernel's length; a shorter convolution is padded with zeros


def convolution_cells(width: int) -> int:
    """Return the number of cells that hold the inputs of the last few tokens."""
    return ceil_div(width, CELL) * (TAPS - 1)


def declare_taps(names: TensorNames, width: int, length: int) -> VectorSpec:
    return VectorSpec(f"{names.convolution}.weight", (width, 1, length), _as_taps)


def _as_taps(weight: Tensor) -> Tensor:
    """Convert a Conv1d's weight, [width, 1, length], to the kernel's [TAPS, width]."""
    return pad(weight[:, 0], (TAPS - weight.shape[2], 0)).T.contiguous()
