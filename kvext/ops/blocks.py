"""Converts weights to the quantised layout that the kernels read.

csrc/blocks.h describes that layout, and defines the words panel, block, group and record.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kvext.checks import ceil_div
from kvext.ops.native import BLOCK_INPUTS, PANEL_WIDTH
from kvext.ops.quantized import Format, Groups, QuantizedWeight, Stack, common_format

if TYPE_CHECKING:
    from kvext.ops._cpu import Queue

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_PANELS_AT_ONCE = 32  # bounds the scratch memory of a load


class Role(Enum):
    """What a matrix is for, which decides how it is quantised."""

    LAYER = auto()
    SENSITIVE = auto()  # Rounding it costs more accuracy, so under int4 it gets 5 bits.
    TABLE = auto()  # An embedding or a head always gets 8 bits.
    ROUTER = auto()  # It is tiny, so it is not quantised.
    ADAPTER = auto()  # It is not quantised either.


class Records(NamedTuple):
    """Consecutive panels of a quantised matrix that all have one format."""

    words: Tensor  # int32 [n_panels, words]
    format: Format


class Blocks(NamedTuple):
    """A quantised matrix. Its first panels may have a different format from the rest."""

    first: Records
    rest: Records
    input_scales: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.first.words.nbytes + self.rest.words.nbytes

    def to(self, device: torch.device) -> "Blocks":
        first = Records(self.first.words.to(device), self.first.format)
        rest = Records(self.rest.words.to(device), self.rest.format)
        input_scales = None if self.input_scales is None else self.input_scales.to(device)
        return Blocks(first, rest, input_scales)


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _fill_panels(panels: Tensor, rows: Tensor) -> None:
    """Copy rows [n_outputs, ...] into zeroed panels [n_panels, ..., PANEL_WIDTH]."""
    n_whole, n_left = divmod(len(rows), PANEL_WIDTH)
    whole, left = rows.split([n_whole * PANEL_WIDTH, n_left])
    panels[:n_whole] = whole.unflatten(0, (n_whole, PANEL_WIDTH)).movedim(1, -1)
    panels[n_whole:, ..., :n_left] = left.movedim(0, -1)


def dense_panels(queue: "Queue", allocate: Allocate, weight: Tensor) -> Tensor:
    """Return a dense matrix in the CPU's layout, which is [n_panels, n_inputs, PANEL_WIDTH]."""
    n_outputs, n_inputs = weight.shape
    panels = allocate((n_panels_of(n_outputs), n_inputs, PANEL_WIDTH), weight.dtype)
    queue.fill_panels(panels, weight.contiguous())
    return panels


def n_panels_of(n_outputs: int) -> int:
    return ceil_div(n_outputs, PANEL_WIDTH)


def _word_counts(kind: Format) -> tuple[int, int, int]:
    """Return how many 32-bit words one record has for its scales, its offsets and its codes."""
    n_scales = kind.span // kind.group * PANEL_WIDTH
    scale_bytes = n_scales * kind.scale_type.itemsize
    offset_bytes = n_scales * torch.float16.itemsize if kind.has_offsets else 0
    code_words = kind.span // BLOCK_INPUTS * kind.bits * PANEL_WIDTH
    return scale_bytes // 4, offset_bytes // 4, code_words


def _new_records(allocate: Allocate, n_outputs: int, n_inputs: int, kind: Format) -> Records:
    scale_words, offset_words, _ = _word_counts(kind)
    n_records = ceil_div(n_inputs, kind.span)
    n_blocks = ceil_div(n_inputs, BLOCK_INPUTS)  # The last record may hold fewer than the others.
    n_words = n_records * (scale_words + offset_words) + n_blocks * kind.bits * PANEL_WIDTH
    return Records(allocate((n_panels_of(n_outputs), n_words), torch.int32), kind)


def _pieces(records: Records) -> Iterator[tuple[Records, slice]]:
    """Yield a few panels at a time, each with the range of outputs that it covers."""
    for first in range(0, len(records.words), _PANELS_AT_ONCE):
        end = first + _PANELS_AT_ONCE
        yield (
            Records(records.words[first:end], records.format),
            slice(first * PANEL_WIDTH, end * PANEL_WIDTH),
        )


def _rms_of_each_input(queue: "Queue", weight: Tensor) -> Tensor:
    squares = torch.empty(weight.shape[1], dtype=torch.float32, device="cpu")
    queue.sum_squares(squares, weight)
    return squares.div_(len(weight)).sqrt_().clamp_(min=1e-20)


def stored(
    queue: "Queue",
    allocate: Allocate,
    weight: Stack,
    quantize: str | None,
    role: Role,
    n_sensitive: int,
) -> Blocks | Tensor:
    """Return the weight as blocks in host memory, or unchanged if it is not to be quantised.

    The last `n_sensitive` outputs get at least 6 bits.
    """
    if isinstance(weight, list):
        return _repacked(queue, allocate, weight)
    if not quantize or role in (Role.ROUTER, Role.ADAPTER):
        return weight
    if quantize == "int8" or role is Role.TABLE:
        return _quantized(queue, allocate, weight, 0, (8, 8), is_table=role is Role.TABLE)
    narrow_bits = 5 if role is Role.SENSITIVE else 4
    n_narrow = len(weight) - n_sensitive
    return _quantized(queue, allocate, weight, n_narrow, (narrow_bits, 6), is_table=False)


def _quantized(
    queue: "Queue",
    allocate: Allocate,
    weight: Tensor,
    n_narrow: int,
    widths: tuple[int, int],
    is_table: bool,
) -> Blocks:
    """Quantise the first `n_narrow` outputs to `widths[0]` bits, and the rest to `widths[1]`."""
    weight = weight.contiguous()
    n_outputs, n_inputs = weight.shape
    if n_narrow < n_outputs:
        n_narrow -= n_narrow % PANEL_WIDTH
    # Each input's weights are first scaled to the same size. An input with small weights often has
    # large activations, and would otherwise get the rounding error of its neighbours' weights. An
    # embedding or a head is left unscaled, because there the same step doubles the divergence.
    if is_table:
        input_scales = torch.ones(n_inputs, dtype=torch.float32, device="cpu")
    else:
        input_scales = _rms_of_each_input(queue, weight)

    def records(rows: Tensor, bits: int) -> Records:
        kind = Format(bits, BLOCK_INPUTS, torch.bfloat16)
        found = _new_records(allocate, len(rows), n_inputs, kind)
        queue.quantize(found, rows, input_scales)
        return found

    narrow = records(weight[:n_narrow], widths[0])
    wide = records(weight[n_narrow:], widths[1])
    return Blocks(narrow, wide, None if is_table else input_scales)


def _repacked(queue: "Queue", allocate: Allocate, parts: list[QuantizedWeight]) -> Blocks:
    """Repack weights that a file has already quantised, without changing any value.

    The parts after the first change of format share one format that can hold them all.
    """
    n_outputs = sum(map(len, parts))
    n_first = sum(map(len, takewhile(lambda part: part.format == parts[0].format, parts)))
    if n_first < n_outputs:
        n_first -= n_first % PANEL_WIDTH

    def records(own: list[QuantizedWeight]) -> Records:
        kind = common_format([part.format for part in own or parts])
        found = _new_records(allocate, sum(map(len, own)), parts[0].n_inputs, kind)
        for piece, outputs in _pieces(found):
            groups = [part.groups(kind) for part in _sliced(own, outputs.start, outputs.stop)]
            _fill(queue, piece, groups)
        return found

    first = _sliced(parts, 0, n_first)
    rest = _sliced(parts, n_first, n_outputs)
    return Blocks(records(first), records(rest), None)


def _sliced(parts: list[QuantizedWeight], start: int, end: int) -> list[QuantizedWeight]:
    """Return the outputs from `start` up to `end` of the matrix that the parts make together."""
    found = []
    for part in parts:
        if start < len(part) and end > max(start, 0):
            found.append(part[max(start, 0) : end])
        start -= len(part)
        end -= len(part)
    return found


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()


def _fill(queue: "Queue", records: Records, parts: list[Groups]) -> None:
    """Write the parts' codes, scales and offsets into the records."""
    words, kind = records
    codes = _joined([part.codes for part in parts])
    queue.pack(records, codes.view(torch.int32))

    # Each record starts with a header, which holds its scales and then its offsets.
    scale_words, offset_words, code_words = _word_counts(kind)
    header_words = scale_words + offset_words
    n_records = ceil_div(codes.shape[1] * BLOCK_INPUTS, kind.span)
    headers = words.as_strided(
        (len(words), n_records, header_words), (words.shape[1], header_words + code_words, 1)
    )

    def write(target: Tensor, pieces: list[Tensor]) -> None:
        values = _joined(pieces).unflatten(1, (n_records, -1))
        _fill_panels(target.view(values.dtype).unflatten(2, (-1, PANEL_WIDTH)), values)

    write(headers[..., :scale_words], [part.scales for part in parts])
    if kind.has_offsets:
        offsets = [part.offsets for part in parts if part.offsets is not None]
        write(headers[..., scale_words:], offsets)
