"""Decodes the kinds of GGUF block that kvext keeps quantised.

Each kind's function takes the bytes of rows that consist of whole blocks.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvext.ops.quantized import MXFP4, Format, Groups, mxfp4_groups

_MOST_OFFSET = 2.0**15


def _fields(rows: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """Split each block into fields of those sizes in bytes. Each is [n_rows, n_blocks, size]."""
    return tuple(rows.unflatten(1, (-1, sum(sizes))).split(sizes, 2))


def _floats(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16).float()


def _spread(field: Tensor, run: int, bits: int) -> Tensor:
    """Unpack values of `bits` bits, which are packed in runs of `run` bytes.

    A run's first values are in the lowest bits of its bytes, the next ones in the bits above those,
    and so on.
    """
    runs = field.unflatten(2, (-1, run))
    return torch.stack([runs >> n & 2**bits - 1 for n in range(0, 8, bits)], 3).flatten(2)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _spread(low, 16, 4) | _spread(high, 1, 1) << 4


def _groups(codes: Tensor, scales: Tensor, lowest: Tensor | None = None, zero: int = 0) -> Groups:
    """Convert to kvext's form. If given, `lowest` is the weight that the code 0 stands for."""
    scales = scales.flatten(1).half()
    codes = codes.flatten(1).unflatten(1, (scales.shape[1], -1))
    if lowest is None:
        return Groups(codes, scales)
    lowest = lowest.flatten(1)
    offsets = -lowest / scales - zero
    # If a group's scale is zero, or nearly so, all its weights equal its lowest.
    is_flat = (scales == 0) | (offsets.abs() > _MOST_OFFSET)
    if is_flat.any():
        codes = codes.masked_fill(is_flat[..., None], zero + 1)
        scales = torch.where(is_flat, lowest.half(), scales)
        offsets = offsets.masked_fill(is_flat, 0)
    return Groups(codes, scales, offsets)


def _q8_0(rows: Tensor) -> Groups:
    scale, codes = _fields(rows, 2, 32)
    return _groups(codes ^ 128, _floats(scale))


def _q4_0(rows: Tensor) -> Groups:
    scale, codes = _fields(rows, 2, 16)
    return _groups(_spread(codes, 16, 4), _floats(scale))


def _q4_1(rows: Tensor) -> Groups:
    scale, lowest, codes = _fields(rows, 2, 2, 16)
    return _groups(_spread(codes, 16, 4), _floats(scale), _floats(lowest), 8)


def _q5_0(rows: Tensor) -> Groups:
    scale, high, low = _fields(rows, 2, 4, 16)
    return _groups(_five_bits(high, low), _floats(scale))


def _q5_1(rows: Tensor) -> Groups:
    scale, lowest, high, low = _fields(rows, 2, 2, 4, 16)
    return _groups(_five_bits(high, low), _floats(scale), _floats(lowest), 16)


def _scales_and_lowest(factors: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the lowest weight of each of a K block's eight groups.

    Each is a 6-bit multiple of one of the block's two factors. The first four groups' multiples are
    in the low bits of eight bytes. The others' are nibbles, completed by those bytes' top bits.
    """
    early, late = packed.split([8, 4], 2)
    halves = early & 63, _spread(late, 4, 4) | early >> 6 << 4
    multiples = torch.cat([half.unflatten(2, (2, 4)) for half in halves], 3)
    scales, minima = (multiples * _floats(factors)[..., None]).unbind(2)
    return scales, -minima


def _q4_k(rows: Tensor) -> Groups:
    factors, packed, codes = _fields(rows, 4, 12, 128)
    return _groups(_spread(codes, 32, 4), *_scales_and_lowest(factors, packed), 8)


def _q5_k(rows: Tensor) -> Groups:
    factors, packed, high, low = _fields(rows, 4, 12, 32, 128)
    codes = _spread(low, 32, 4) | _spread(high, 32, 1) << 4
    return _groups(codes, *_scales_and_lowest(factors, packed), 16)


def _q6_k(rows: Tensor) -> Groups:
    low, high, multiples, factor = _fields(rows, 128, 64, 16, 2)
    codes = _spread(low, 64, 4) | _spread(high, 32, 2) << 4
    return _groups(codes, multiples.view(torch.int8) * _floats(factor))


def _mxfp4(rows: Tensor) -> Groups:
    exponents, floats = _fields(rows, 1, 16)
    return mxfp4_groups(_spread(floats, 16, 4), exponents[..., 0])


KEPT: dict[str, tuple[Format, Callable[[Tensor], Groups]]] = {
    "Q8_0": (Format(8, 32, torch.float16), _q8_0),
    "Q4_0": (Format(4, 32, torch.float16), _q4_0),
    "Q4_1": (Format(4, 32, torch.float16, True), _q4_1),
    "Q5_0": (Format(5, 32, torch.float16), _q5_0),
    "Q5_1": (Format(5, 32, torch.float16, True), _q5_1),
    "Q4_K": (Format(4, 32, torch.float16, True), _q4_k),
    "Q5_K": (Format(5, 32, torch.float16, True), _q5_k),
    "Q6_K": (Format(6, 16, torch.float16), _q6_k),
    "MXFP4": (MXFP4, _mxfp4),
}
