"""Recognises the ways in which the exporter stores a matrix.

It is either plain, in MatMulNBits' blocks, or behind a DequantizeLinear node.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvext.checks import ceil_div
from kvext.loading.onnx.graph import ANY, FLOAT_TYPES, INT4, INT8, UINT4, UINT8, Graph, Node
from kvext.ops.quantized import Format, Groups, QuantizedWeight, Weight, nibbles

GROUPS = (16, 32, 64, 128, 256)
_BITS = {INT4: 4, UINT4: 4, INT8: 8, UINT8: 8}


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix in the graph, which is read only when `read` is called."""

    n_outputs: int
    read: Callable[[], Weight]


def plain(graph: Graph, node: Node) -> StoredMatrix:
    """Return the weight of a MatMul node."""
    value = node.input[1]
    is_transposed = graph.is_made_by(value, "Transpose")
    if is_transposed:
        value = graph.node(value, "Transpose", 1, perm=[[1, 0]]).input[0]
    if graph.is_made_by(value, "DequantizeLinear"):
        axes = [1, -1] if is_transposed else [0, -2]
        inner = graph.node(value, "DequantizeLinear", 3, axis=axes, block_size=GROUPS)
        if graph.attribute(inner, "axis", 1) not in axes:
            raise graph.refuse(inner, "its blocks do not run along the inputs")
        return elementwise(graph, inner, list(inner.input), is_transposed)
    stored = graph.stored(value)
    if len(stored.dims) != 2:
        raise graph.refuse(node, "its weight is not a matrix")
    if is_transposed:
        return StoredMatrix(stored.dims[0], partial(graph.tensor, stored))
    return StoredMatrix(stored.dims[1], lambda: graph.tensor(stored).T)


def elementwise(graph: Graph, node: Node, names: list[str], outputs_first: bool) -> StoredMatrix:
    """Read a matrix from codes, scales and any zero points in ONNX's 4-bit or 8-bit types."""
    codes, scales, *zeros = (graph.stored(name) for name in names if name)
    if (group := graph.attribute(node, "block_size")) not in GROUPS:
        raise graph.refuse(node, f"its block_size is {group}, but must be from 16 to 256")
    order = 1 if outputs_first else -1
    n_outputs, n_inputs = list(codes.dims)[::order]
    n_groups = ceil_div(n_inputs, group)
    if (
        codes.data_type not in _BITS
        or any(list(x.dims)[::order] != [n_outputs, n_groups] for x in (scales, *zeros))
        or any(x.data_type != codes.data_type for x in zeros)
    ):
        raise graph.refuse(node, "its codes, scales or zero points do not fit each other")
    is_signed = codes.data_type in (INT4, INT8)
    scale_type = _scale_type(graph, node, scales)
    kind = Format(_BITS[codes.data_type], group, scale_type, bool(zeros) or not is_signed)

    # Rows of whole bytes can be unpacked a few at a time.
    stays_packed = outputs_first and kind.bits == 4 and n_inputs % 2 == 0
    sign = kind.zero if is_signed else 0  # flipping this bit makes a signed code unsigned

    def decode(own_codes: Tensor, own_scales: Tensor, offsets: Tensor) -> Groups:
        flat = (nibbles(own_codes) if stays_packed else own_codes.contiguous()) ^ sign
        padded = torch.nn.functional.pad(flat, (0, n_groups * group - n_inputs))
        return Groups(
            padded.unflatten(1, (n_groups, group)),
            own_scales,
            offsets if kind.has_offsets else None,
        )

    def read() -> Weight:
        own_codes = graph.raw(codes, 4).view(n_outputs, -1) if stays_packed else graph.codes(codes)
        own_scales = graph.tensor(scales)
        points = graph.codes(zeros[0]) ^ sign if zeros else torch.full_like(own_scales, sign)
        parts = own_codes, own_scales, points.half() - kind.zero
        stored = tuple(x if outputs_first else x.T for x in parts)
        return QuantizedWeight(kind, n_inputs, stored, decode)

    return StoredMatrix(n_outputs, read)


def n_bits_node(graph: Graph, value: str) -> Node:
    # accuracy_level lets onnxruntime round the inputs to 8 bits. We never do.
    sizes = {"K": ANY, "N": ANY, "bits": [4, 8], "block_size": GROUPS}
    return graph.node(value, "MatMulNBits", 6, accuracy_level=ANY, weight_prepacked=[0], **sizes)


def n_bits(graph: Graph, node: Node) -> StoredMatrix:
    """Return the weight of a MatMulNBits node."""
    n_inputs, n_outputs, group = (graph.number(node, x, 0, 1) for x in ("K", "N", "block_size"))
    if order := graph.input(node, 4):
        found = graph.tensor(graph.stored(order)).flatten()
        if not torch.equal(found.long(), torch.arange(len(found), device="cpu") // group):
            raise graph.refuse(node, "its g_idx reorders the inputs, as GPTQ's desc_act does")
    names = [*node.input[1:3], graph.input(node, 3)]
    return packed(graph, node, names, (n_outputs, n_inputs))


def packed(graph: Graph, node: Node, names: list[str], shape: tuple[int, int]) -> StoredMatrix:
    """Read a matrix from scales, and from codes and any zero points that are packed in bytes."""
    codes, scales, *zeros = (graph.stored(name) for name in names if name)
    n_outputs, n_inputs = shape
    group = graph.attribute(node, "block_size", 128)
    bits = graph.attribute(node, "bits", 4)
    n_groups = ceil_div(n_inputs, group)
    sizes = [(codes, n_groups * group * bits // 8), (scales, n_groups)]
    sizes += [
        (x, ceil_div(n_groups * bits, 8) if x.data_type == UINT8 else n_groups) for x in zeros
    ]
    if (
        codes.data_type != UINT8
        or list(codes.dims[2:]) not in ([], [group * bits // 8])
        or any(math.prod(x.dims) != n_outputs * size for x, size in sizes)
        or any(x.data_type not in (UINT8, scales.data_type) for x in zeros)
    ):
        raise graph.refuse(node, "its codes, scales or zero points do not fit its sizes")
    kind = Format(bits, group, _scale_type(graph, node, scales), bool(zeros))

    def unpacked(x: Tensor) -> Tensor:
        return nibbles(x) if bits == 4 and x.dtype == torch.uint8 else x

    def decode(own_codes: Tensor, own_scales: Tensor, own_zeros: Tensor | None = None) -> Groups:
        offsets = (
            None if own_zeros is None else unpacked(own_zeros)[:, :n_groups].float() - kind.zero
        )
        return Groups(unpacked(own_codes).unflatten(1, (n_groups, group)), own_scales, offsets)

    def read() -> Weight:
        stored = tuple(graph.tensor(x).view(n_outputs, -1) for x in (codes, scales, *zeros))
        return QuantizedWeight(kind, n_inputs, stored, decode)

    return StoredMatrix(n_outputs, read)


def _scale_type(graph: Graph, node: Node, scales: Any) -> torch.dtype:
    if scales.data_type not in FLOAT_TYPES:
        raise graph.refuse(node, "its scales are not float32, float16 or bfloat16")
    return FLOAT_TYPES[scales.data_type]
