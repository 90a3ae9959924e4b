"""Random weights in each format that a file can have, with their values in float64."""

import itertools

import torch

from kvext.checks import ceil_div
from kvext.ops.quantized import MXFP4, Format, Groups, QuantizedWeight

HALF, SINGLE = torch.float16, torch.float32
FORMATS = [
    Format(4, 32, SINGLE),
    Format(4, 16, HALF, True),
    Format(4, 128, SINGLE, True),
    Format(4, 256, torch.bfloat16),
    Format(5, 32, HALF, True),
    Format(6, 16, HALF),
    Format(8, 16, SINGLE, True),
    Format(8, 64, HALF),
]
# CUDA's tensor-core kernel has a loop for each of these.
EVERY_LOOP = [MXFP4] + [
    Format(bits, group, HALF, has_offsets)
    for bits, group, has_offsets in itertools.product((4, 5, 6, 8), (16, 32), (False, True))
    if (bits, group) != (5, 16)
]
# As q, k and v may be: the parts after the first must share a format.
STACKS = [
    [Format(4, 32, HALF, True), Format(6, 16, HALF)],
    [Format(8, 128, HALF), Format(5, 32, torch.bfloat16), Format(4, 16, HALF, True)],
]


def _random_weight(kind, n_outputs, n_inputs):
    shape = n_outputs, ceil_div(n_inputs, kind.group)
    numbers = torch.arange(-kind.zero, kind.zero)
    if kind.is_float:  # These are the values of E2M1, doubled.
        numbers = torch.tensor([-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12])
    codes = torch.randint(len(numbers), (*shape, kind.group), dtype=torch.uint8)
    codes[:1], codes[1:2] = 0, len(numbers) - 1
    scales = (torch.randn(shape) / kind.zero / n_inputs**0.5).to(kind.scale_type)
    offsets = torch.randint(-kind.zero, kind.zero, shape).half() * kind.has_offsets
    values = (numbers[codes.long()].double() - offsets[..., None]) * scales[..., None]
    stored = (codes, scales, offsets)[: 2 + kind.has_offsets]
    return QuantizedWeight(kind, n_inputs, stored, Groups), values.flatten(1)[:, :n_inputs]


def random_stack(formats, n_outputs, n_inputs):
    sizes = map(len, torch.arange(n_outputs).tensor_split(len(formats)))
    found = [_random_weight(kind, n, n_inputs) for kind, n in zip(formats, sizes, strict=True) if n]
    return [part for part, _ in found], torch.cat([values for _, values in found])
