"""Weights in 4-bit and 8-bit blocks, for the CPU. csrc/cpu/blocks.h has the layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from kvext.ops.native import BLOCK_INPUTS, PANEL_WIDTH, Kernels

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


def fill_panels(panels: Tensor, rows: Tensor) -> Tensor:
    """[n_outputs, ...] into zeroed [n_panels, ..., PANEL_WIDTH]."""
    n_whole, n_left = divmod(len(rows), PANEL_WIDTH)
    whole, left = rows.split([n_whole * PANEL_WIDTH, n_left])
    panels[:n_whole] = whole.unflatten(0, (n_whole, PANEL_WIDTH)).movedim(1, -1)
    panels[n_whole:, ..., :n_left] = left.movedim(0, -1)
    return panels


def n_panels_of(n_outputs: int) -> int:
    return -(-n_outputs // PANEL_WIDTH)


class _Records:
    """Panels of one width of code."""

    def __init__(
        self, allocate: Allocate, n_outputs: int, n_inputs: int, bits: int, scale: torch.dtype
    ) -> None:
        self._bits, n_words = bits, bits * PANEL_WIDTH
        size = n_words + PANEL_WIDTH * scale.itemsize // 4
        shape = n_panels_of(n_outputs), -(-n_inputs // BLOCK_INPUTS), size
        self.all = allocate(shape, torch.int32)
        self.words = self.all[..., :n_words].unflatten(2, (bits, PANEL_WIDTH))
        self.scales = self.all.view(scale)[..., -PANEL_WIDTH:]
        # NumPy picks out a few rows several times as fast as torch.
        self._word_array = self.words.numpy()
        self._scale_bits = self.all.numpy().view(f"i{scale.itemsize}")[..., -PANEL_WIDTH:]
        inputs = np.arange(BLOCK_INPUTS)
        self._rows, place = np.divmod(inputs // 8 * 4 + inputs % 4, 16 // bits)
        self._shifts = (place * bits + inputs // 4 % 2 * 16).astype(np.int32)

    def weights(self, outputs: Sequence[int]) -> Tensor:
        panels, lanes = np.divmod(outputs, PANEL_WIDTH)
        words = self._word_array[panels, :, :, lanes][..., self._rows]
        codes = (words >> self._shifts & 2**self._bits - 1) - 2 ** (self._bits - 1)
        scales = torch.from_numpy(self._scale_bits[panels, :, lanes, None]).view(self.scales.dtype)
        return torch.from_numpy(codes.astype(np.float32)).mul_(scales).flatten(1)


@dataclass(frozen=True)
class BlockMatrix:
    """The first outputs have 4-bit codes, and the rest 8-bit ones."""

    narrow: _Records
    wide: _Records
    n_inputs: int
    input_scales: Tensor | None
    bias: Tensor | None

    def multiply(self, queue: Kernels, out: Tensor, x: Tensor) -> None:
        cast("Queue", queue).block_linear(
            out, x, self.narrow.all, self.wide.all, self.input_scales, self.bias
        )

    def rows(self, ids: Sequence[int]) -> Tensor:
        """Only of a table, which has one width of code and no input scales."""
        return (self.wide if len(self.wide.all) else self.narrow).weights(ids)[:, : self.n_inputs]


def _input_sizes(weight: Tensor) -> Tensor:
    squares = torch.zeros(weight.shape[1], dtype=torch.float32, device="cpu")
    for rows in weight.split(256):
        squares += rows.to(torch.float32, copy=True).square_().sum(0)
    return squares.div_(len(weight)).sqrt_().clamp_(min=1e-20)


def quantized(
    queue: "Queue",
    allocate: Allocate,
    weight: Tensor,
    bias: Tensor | None,
    n_narrow: int,
    is_table: bool,
) -> BlockMatrix:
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

    def records(rows: Tensor, bits: int) -> _Records:
        found = _Records(allocate, len(rows), n_inputs, bits, torch.bfloat16)
        for first in range(0, len(found.all), _PANELS_AT_ONCE):
            target = found.all[first : first + _PANELS_AT_ONCE]
            part = rows[first * PANEL_WIDTH :][: len(target) * PANEL_WIDTH]
            panels = fill_panels(part.new_zeros(len(target), n_inputs, PANEL_WIDTH), part)
            queue.quantize(target, panels, input_scales)
        return found

    narrow, wide = records(weight[:n_narrow], 4), records(weight[n_narrow:], 8)
    return BlockMatrix(narrow, wide, n_inputs, None if is_table else input_scales, bias)


def repacked(allocate: Allocate, weight: Int4Weight, bias: Tensor | None) -> BlockMatrix:
    """The same codes and scales."""
    narrow = _Records(allocate, *weight.shape, 4, torch.float32)
    fill_panels(narrow.words, weight.codes.view(torch.int32))
    fill_panels(narrow.scales, weight.scales)
    wide = _Records(allocate, 0, weight.n_inputs, 8, torch.bfloat16)
    return BlockMatrix(narrow, wide, weight.n_inputs, None, bias)
