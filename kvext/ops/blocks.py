"""Weights in 4-bit and 8-bit blocks. csrc/blocks.h has the layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kvext.ops.native import BLOCK_INPUTS, PANEL_WIDTH

if TYPE_CHECKING:
    from kvext.ops._cpu import Queue

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_PANELS_AT_ONCE = 32  # bounds the scratch memory of a load


@dataclass(frozen=True)
class Int4Weight:
    """As onnxruntime-genai exports one: weight = (code - 8) * scale."""

    codes: Tensor  # [n_outputs, n_blocks, 16] uint8, low bits first
    scales: Tensor  # [n_outputs, n_blocks]
    n_inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.n_inputs

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    def __getitem__(self, outputs: slice) -> "Int4Weight":
        return Int4Weight(self.codes[outputs], self.scales[outputs], self.n_inputs)

    def dense(self) -> Tensor:
        codes = torch.stack([self.codes & 15, self.codes >> 4], 3).flatten(2)
        return (codes.float().sub_(8).mul_(self.scales[..., None])).flatten(1)[:, : self.n_inputs]

    @classmethod
    def stacked(cls, parts: Sequence["Int4Weight"]) -> "Int4Weight":
        codes, scales = zip(*((part.codes, part.scales) for part in parts), strict=True)
        return cls(torch.cat(codes), torch.cat(scales), parts[0].n_inputs)


Weight = Tensor | Int4Weight


class Role(Enum):
    """What a matrix is for, which decides how it is quantised."""

    LAYER = auto()
    TABLE = auto()  # an embedding or a head: it keeps 8 bits
    ROUTER = auto()  # it is tiny, and stays whole
    ADAPTER = auto()  # it stays whole too


class Blocks(NamedTuple):
    """Records, int32 [n_panels, n_blocks, words]: the first outputs' in 4 bits, the rest in 8."""

    narrow: Tensor
    wide: Tensor
    input_scales: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.narrow.nbytes + self.wide.nbytes

    def to(self, device: torch.device) -> "Blocks":
        scales = None if self.input_scales is None else self.input_scales.to(device)
        return Blocks(self.narrow.to(device), self.wide.to(device), scales)


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


def fill_panels(panels: Tensor, rows: Tensor) -> Tensor:
    """[n_outputs, ...] into zeroed [n_panels, ..., PANEL_WIDTH]."""
    n_whole, n_left = divmod(len(rows), PANEL_WIDTH)
    whole, left = rows.split([n_whole * PANEL_WIDTH, n_left])
    panels[:n_whole] = whole.unflatten(0, (n_whole, PANEL_WIDTH)).movedim(1, -1)
    panels[n_whole:, ..., :n_left] = left.movedim(0, -1)
    return panels


def n_panels_of(n_outputs: int) -> int:
    return -(-n_outputs // PANEL_WIDTH)


def _records(
    allocate: Allocate, n_outputs: int, n_inputs: int, bits: int, scale: torch.dtype
) -> Tensor:
    n_words = bits * PANEL_WIDTH + PANEL_WIDTH * scale.itemsize // 4
    return allocate((n_panels_of(n_outputs), -(-n_inputs // BLOCK_INPUTS), n_words), torch.int32)


def _input_sizes(weight: Tensor) -> Tensor:
    squares = torch.zeros(weight.shape[1], dtype=torch.float32, device="cpu")
    for rows in weight.split(256):
        squares += rows.to(torch.float32, copy=True).square_().sum(0)
    return squares.div_(len(weight)).sqrt_().clamp_(min=1e-20)


def stored(
    queue: "Queue",
    allocate: Allocate,
    weight: Weight,
    quantize: str | None,
    role: Role,
    n_sensitive: int,
) -> Blocks | Tensor:
    """In blocks on the host, or else the weight as it is. The last `n_sensitive` outputs keep 8
    bits."""
    if isinstance(weight, Int4Weight):
        return _repacked(allocate, weight)
    if not quantize or role in (Role.ROUTER, Role.ADAPTER):
        return weight
    n_narrow = len(weight) - n_sensitive if quantize == "int4" and role is Role.LAYER else 0
    return quantized(queue, allocate, weight, n_narrow, role is Role.TABLE)


def quantized(
    queue: "Queue", allocate: Allocate, weight: Tensor, n_narrow: int, is_table: bool
) -> Blocks:
    n_outputs, n_inputs = weight.shape
    if n_narrow < n_outputs:
        n_narrow -= n_narrow % PANEL_WIDTH
    # Each input's weights are brought to one size first. An input with small weights is often one
    # with large values, and would otherwise take the rounding error of its neighbours. In an
    # embedding or a head, the same step doubles the divergence.
    input_scales = (
        torch.ones(n_inputs, dtype=torch.float32, device="cpu")
        if is_table
        else _input_sizes(weight)
    )

    def records(rows: Tensor, bits: int) -> Tensor:
        found = _records(allocate, len(rows), n_inputs, bits, torch.bfloat16)
        for first in range(0, len(found), _PANELS_AT_ONCE):
            target = found[first : first + _PANELS_AT_ONCE]
            part = rows[first * PANEL_WIDTH :][: len(target) * PANEL_WIDTH]
            panels = fill_panels(part.new_zeros(len(target), n_inputs, PANEL_WIDTH), part)
            queue.quantize(target, panels, input_scales)
        return found

    narrow, wide = records(weight[:n_narrow], 4), records(weight[n_narrow:], 8)
    return Blocks(narrow, wide, None if is_table else input_scales)


def _repacked(allocate: Allocate, weight: Int4Weight) -> Blocks:
    """The same codes and scales."""
    narrow = _records(allocate, *weight.shape, 4, torch.float32)
    words, scales = narrow.unflatten(2, (5, PANEL_WIDTH)).split(4, 2)
    fill_panels(words, weight.codes.view(torch.int32))
    fill_panels(scales[:, :, 0].view(torch.float32), weight.scales)
    return Blocks(narrow, _records(allocate, 0, weight.n_inputs, 8, torch.bfloat16), None)
