"""Weights that a file has already quantised, in one form for all file formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvext.checks import ceil_div
from kvext.ops.native import BLOCK_INPUTS

FLOAT_VALUES = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)  # MXFP4's, doubled


class Format(NamedTuple):
    """How a quantised matrix encodes its weights."""

    bits: int  # 4, 5, 6 or 8
    group: int  # the inputs that share a scale: a power of two from 16 to 256
    scale_type: torch.dtype
    has_offsets: bool = False
    is_float: bool = False  # whether the codes index FLOAT_VALUES

    @property
    def zero(self) -> int:
        """The code that stands for a weight of zero."""
        return 1 << (self.bits - 1)

    @property
    def span(self) -> int:
        """The fewest inputs that make both whole blocks and whole groups."""
        return max(self.group, BLOCK_INPUTS)


def common_format(formats: Sequence[Format]) -> Format:
    """Return the smallest format that can hold each of these exactly."""
    if len(set(formats)) == 1:
        return formats[0]
    bits, groups, scale_types, offsets, _ = zip(*formats, strict=True)
    scale_type = scale_types[0] if len(set(scale_types)) == 1 else torch.float32
    # The kernels do not support 5-bit codes in groups that are smaller than a block.
    n_bits = 6 if max(bits) == 5 and min(groups) < BLOCK_INPUTS else max(bits)
    return Format(n_bits, min(groups), scale_type, any(offsets))


class Groups(NamedTuple):
    """Unpacked quantised weights, where weight = (code - zero - offset) * scale."""

    codes: Tensor  # [n_outputs, n_groups, group] uint8
    scales: Tensor  # [n_outputs, n_groups]
    offsets: Tensor | None = None  # [n_outputs, n_groups]


@dataclass(frozen=True)
class QuantizedWeight:
    """A quantised matrix, still in the layout of its file.

    It is unpacked a few outputs at a time, so that loading never holds a larger copy of it.
    """

    format: Format
    n_inputs: int
    stored: tuple[Tensor, ...]  # as the file has them, each with the outputs as its first axis
    decode: Callable[..., Groups]  # unpacks `stored`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_inputs

    @property
    def dtype(self) -> torch.dtype:
        return self.format.scale_type

    def __len__(self) -> int:
        return len(self.stored[0])

    def __getitem__(self, outputs: slice | Tensor) -> "QuantizedWeight":
        return replace(self, stored=tuple(part[outputs] for part in self.stored))

    def dense(self) -> Tensor:
        codes, scales, offsets = self.decode(*self.stored)
        if self.format.is_float:
            values = torch.tensor(FLOAT_VALUES, dtype=torch.float32, device="cpu")[codes.int()]
        else:
            values = codes.float().sub_(self.format.zero)
        if offsets is not None:
            values -= offsets[..., None]
        return values.mul_(scales[..., None]).flatten(1)[:, : self.n_inputs]

    def groups(self, wider: Format) -> Groups:
        """Unpack the weights into `wider`, a format that can hold this one's values.

        The codes are padded to whole blocks, and the scales and offsets to whole spans.
        """
        codes, scales, offsets = self.decode(*self.stored)
        if wider.bits > self.format.bits:
            codes = codes + (wider.zero - self.format.zero)
        if wider.has_offsets and offsets is None:
            offsets = torch.zeros_like(scales)
        n_blocks = ceil_div(self.n_inputs, BLOCK_INPUTS)
        n_groups = ceil_div(self.n_inputs, wider.span) * wider.span // wider.group

        def fitted(x: Tensor, length: int, repeats: int = 1) -> Tensor:
            if repeats > 1:
                x = x.repeat_interleave(repeats, 1)
            if x.shape[1] != length:
                x = torch.nn.functional.pad(x, (0, length - x.shape[1]))
            return x

        repeats = self.format.group // wider.group
        return Groups(
            fitted(codes.flatten(1), n_blocks * BLOCK_INPUTS).unflatten(1, (n_blocks, -1)),
            fitted(scales, n_groups, repeats).to(wider.scale_type),
            None if offsets is None else fitted(offsets, n_groups, repeats).half(),
        )


Weight = Tensor | QuantizedWeight
Stack = Tensor | list[QuantizedWeight]  # one matrix; a list's parts are stacked along the outputs


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dense()


def stacked(parts: list[Weight], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Stack:
    """Stack the parts along their outputs, into one matrix.

    If any part is dense, or only some have MXFP4's codes, all of them are dequantised and
    given to `join`.
    """
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(quantized) == len(parts) and len({part.format.is_float for part in quantized}) == 1:
        return quantized
    return join(list(map(dense, parts))) if len(parts) > 1 else dense(parts[0])


MXFP4 = Format(4, 32, torch.bfloat16, is_float=True)


def mxfp4_groups(floats: Tensor, exponents: Tensor) -> Groups:
    """Convert MXFP4 values and their groups' exponents to codes and scales.

    `floats` has a byte for each weight, with a sign bit above three bits of magnitude.
    """
    sizes = floats & 7
    middle = FLOAT_VALUES.index(0)
    scales = torch.exp2(exponents.float() - 128).bfloat16()
    return Groups(torch.where(floats > 7, middle - sizes, middle + sizes), scales)


def nibbles(packed: Tensor) -> Tensor:
    """Split each byte of the last axis into two: its low four bits, then its high four."""
    wide = packed.to(torch.int16, memory_format=torch.contiguous_format)
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
