"""Lays quantised weights out for the kernels. csrc/blocks.h has the layout."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kvext.ops.native import BLOCK_INPUTS, PANEL_WIDTH
from kvext.ops.quantized import Format, Groups, QuantizedWeight, Stack, common_format

if TYPE_CHECKING:
    from kvext.ops._cpu import Queue

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_PANELS_AT_ONCE = 32  # bounds the scratch memory of a load


class Role(Enum):
    """What a matrix is for, which decides how it is quantised."""

    LAYER = auto()
    SENSITIVE = auto()  # a layer's, whose rounding costs more: under int4 it takes 5 bits
    TABLE = auto()  # an embedding or a head: it keeps 8 bits
    ROUTER = auto()  # it is tiny, and stays whole
    ADAPTER = auto()  # it stays whole too


class Records(NamedTuple):
    words: Tensor  # int32 [n_panels, words]
    format: Format


class Blocks(NamedTuple):
    """The first panels may have another format than the rest."""

    first: Records
    rest: Records
    input_scales: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.first.words.nbytes + self.rest.words.nbytes

    def to(self, device: torch.device) -> "Blocks":
        first, rest = (Records(words.to(device), kind) for words, kind in (self.first, self.rest))
        return Blocks(
            first, rest, None if self.input_scales is None else self.input_scales.to(device)
        )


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


def _word_counts(kind: Format) -> list[int]:
    """Of a record's scales, its offsets and its codes."""
    n_scales = kind.span // kind.group * PANEL_WIDTH
    n_bytes = n_scales * kind.scale_type.itemsize, n_scales * 2 * kind.has_offsets
    return [*(n // 4 for n in n_bytes), kind.span // BLOCK_INPUTS * kind.bits * PANEL_WIDTH]


def _records(allocate: Allocate, n_outputs: int, n_inputs: int, kind: Format) -> Records:
    n_records, n_blocks = -(-n_inputs // kind.span), -(-n_inputs // BLOCK_INPUTS)
    n_words = n_records * sum(_word_counts(kind)[:2]) + n_blocks * kind.bits * PANEL_WIDTH
    return Records(allocate((n_panels_of(n_outputs), n_words), torch.int32), kind)


def _pieces(records: Records) -> Iterator[tuple[Records, slice]]:
    """A few panels at a time, with their outputs."""
    for first in range(0, len(records.words), _PANELS_AT_ONCE):
        end = first + _PANELS_AT_ONCE
        yield (
            Records(records.words[first:end], records.format),
            slice(first * PANEL_WIDTH, end * PANEL_WIDTH),
        )


def _input_sizes(weight: Tensor) -> Tensor:
    squares = torch.zeros(weight.shape[1], dtype=torch.float32, device="cpu")
    for rows in weight.split(256):
        squares += rows.to(torch.float32, copy=True).square_().sum(0)
    return squares.div_(len(weight)).sqrt_().clamp_(min=1e-20)


def stored(
    queue: "Queue",
    allocate: Allocate,
    weight: Stack,
    quantize: str | None,
    role: Role,
    n_sensitive: int,
) -> Blocks | Tensor:
    """In blocks on the host, or else the weight as it is. The last `n_sensitive` outputs keep 6
    bits or more."""
    if isinstance(weight, list):
        return _repacked(queue, allocate, weight)
    if not quantize or role in (Role.ROUTER, Role.ADAPTER):
        return weight
    if quantize == "int8" or role is Role.TABLE:
        return _quantized(queue, allocate, weight, 0, (8, 8), role is Role.TABLE)
    bits = 5 if role is Role.SENSITIVE else 4, 6
    return _quantized(queue, allocate, weight, len(weight) - n_sensitive, bits, is_table=False)


def _quantized(
    queue: "Queue",
    allocate: Allocate,
    weight: Tensor,
    n_narrow: int,
    widths: tuple[int, int],
    is_table: bool,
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

    def records(rows: Tensor, bits: int) -> Records:
        found = _records(allocate, len(rows), n_inputs, Format(bits, BLOCK_INPUTS, torch.bfloat16))
        for piece, outputs in _pieces(found):
            panels = rows.new_zeros(len(piece.words), n_inputs, PANEL_WIDTH)
            queue.quantize(piece, fill_panels(panels, rows[outputs]), input_scales)
        return found

    narrow, wide = map(records, (weight[:n_narrow], weight[n_narrow:]), widths)
    return Blocks(narrow, wide, None if is_table else input_scales)


def _repacked(queue: "Queue", allocate: Allocate, parts: list[QuantizedWeight]) -> Blocks:
    """The same values. The parts after the first change of format share one that holds them all."""
    n_outputs = sum(map(len, parts))
    n_first = sum(map(len, takewhile(lambda part: part.format == parts[0].format, parts)))
    if n_first < n_outputs:
        n_first -= n_first % PANEL_WIDTH

    def records(own: list[QuantizedWeight]) -> Records:
        kind = common_format([part.format for part in own or parts])
        found = _records(allocate, sum(map(len, own)), parts[0].n_inputs, kind)
        for piece, outputs in _pieces(found):
            groups = [part.groups(kind) for part in _sliced(own, outputs.start, outputs.stop)]
            _fill(queue, piece, groups)
        return found

    first, rest = _sliced(parts, 0, n_first), _sliced(parts, n_first, n_outputs)
    return Blocks(records(first), records(rest), None)


def _sliced(parts: list[QuantizedWeight], start: int, end: int) -> list[QuantizedWeight]:
    """Those outputs of the stacked parts."""
    found = []
    for part in parts:
        if start < len(part) and end > max(start, 0):
            found.append(part[max(start, 0) : end])
        start, end = start - len(part), end - len(part)
    return found


def _fill(queue: "Queue", records: Records, parts: list[Groups]) -> None:
    def joined(index: int) -> Tensor:
        pieces = [piece for part in parts if (piece := part[index]) is not None]
        return torch.cat(pieces) if pieces[1:] else pieces[0].contiguous()

    (words, kind), codes = records, joined(0)
    queue.pack(records, codes.view(torch.int32))
    counts, n_records = _word_counts(kind), -(-codes.shape[1] * BLOCK_INPUTS // kind.span)
    heads = words.as_strided(
        (len(words), n_records, sum(counts[:2])), (words.shape[1], sum(counts), 1)
    )
    for index, head in enumerate(heads.split(counts[: 1 + kind.has_offsets], 2), 1):
        values = joined(index).unflatten(1, (n_records, -1))
        fill_panels(head.view(values.dtype).unflatten(2, (-1, PANEL_WIDTH)), values)
