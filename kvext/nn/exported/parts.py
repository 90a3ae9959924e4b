"""The exporter's ways of writing a linear layer, a norm and a gated MLP."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvext.nn.exported.graph import ANY, UINT8, Graph, Node
from kvext.ops.blocks import Int4Weight, Weight
from kvext.ops.native import BLOCK_INPUTS


@dataclass(frozen=True)
class Linear:
    node: Node
    input: str
    stored_weight: Any  # [n_inputs, n_outputs], or int4 codes [n_outputs, n_blocks, bytes]
    stored_scales: Any | None  # of the codes
    stored_bias: Any | None
    outputs: slice

    def part(self, start: int, size: int) -> "Linear":
        return replace(self, outputs=slice(start, start + size))

    @property
    def n_outputs(self) -> int:
        return len(range(self.stored_weight.dims[self.stored_scales is None])[self.outputs])

    def weight(self, graph: Graph) -> Weight:
        stored = graph.tensor(self.stored_weight)
        if self.stored_scales is None:
            return stored.T[self.outputs]
        n_inputs = graph.attribute(self.node, "K")
        n_blocks = -(-n_inputs // BLOCK_INPUTS)
        # A longer block is several of ours with one scale.
        scales = graph.tensor(self.stored_scales).view(len(stored), -1)
        scales = scales.repeat_interleave(2 * stored.shape[2] // BLOCK_INPUTS, 1)
        codes = stored.view(len(stored), -1, BLOCK_INPUTS // 2)
        return Int4Weight(codes[:, :n_blocks], scales[:, :n_blocks], n_inputs)[self.outputs]

    def bias(self, graph: Graph) -> Tensor:
        """The exporter leaves out a bias that is all zeros."""
        if self.stored_bias is None:
            return torch.zeros(self.n_outputs, dtype=torch.float32, device="cpu")
        return graph.tensor(self.stored_bias)[self.outputs]


@dataclass(frozen=True)
class Norm:
    node: Node
    stored_weight: Any
    eps: float
    residual: str | None  # if it adds `input` to the residual stream first
    input: str
    stream: str  # the residual stream after it


def linear(graph: Graph, value: str) -> Linear:
    bias = None
    if graph.is_made_by(value, "Add"):
        add = graph.node(value, "Add", 2)
        value, bias = add.input[0], graph.stored(add.input[1])
    if graph.is_made_by(value, "MatMulNBits"):
        return _int4_linear(graph, value, bias)
    node = graph.node(value, "MatMul", 2)
    if len((weight := graph.stored(node.input[1])).dims) != 2:
        raise graph.refuse(node, "its weight is not a matrix")
    return Linear(node, graph.uncast(node.input[0]), weight, None, bias, slice(None))


def _int4_linear(graph: Graph, value: str, bias: Any | None) -> Linear:
    # accuracy_level lets onnxruntime round the inputs to 8 bits. We never do.
    sizes = [32, 64, 128, 256]
    node = graph.node(
        value, "MatMulNBits", 6, K=ANY, N=ANY, bits=[4], block_size=sizes, accuracy_level=ANY
    )
    if any(node.input[3:]):
        raise graph.refuse(node, "it has zero points, groups or a bias: export symmetric int4")
    codes, scales = map(graph.stored, node.input[1:3])
    n_inputs, n_outputs, size = (graph.attribute(node, name) for name in ("K", "N", "block_size"))
    n_blocks = -(-n_inputs // size)
    if (
        codes.data_type != UINT8
        or list(codes.dims) != [n_outputs, n_blocks, size // 2]
        or math.prod(scales.dims) != n_outputs * n_blocks
    ):
        raise graph.refuse(node, "its codes or scales do not fit its sizes")
    return Linear(node, graph.uncast(node.input[0]), codes, scales, bias, slice(None))


def norm(graph: Graph, value: str) -> Norm:
    if graph.is_made_by(value, "SimplifiedLayerNormalization"):
        node = graph.node(
            value, "SimplifiedLayerNormalization", 2, epsilon=ANY, axis=[-1], stash_type=ANY
        )
        x, eps = graph.uncast(node.input[0]), graph.number(node, "epsilon", 1e-5)
        found = Norm(node, graph.stored(node.input[1]), eps, None, x, x)
    else:
        node = graph.node(value, "SkipSimplifiedLayerNormalization", 3, epsilon=ANY)
        residual, x = map(graph.uncast, node.input[:2])
        stream, eps = "".join(node.output[3:4]), graph.number(node, "epsilon", 1e-12)
        found = Norm(node, graph.stored(node.input[2]), eps, residual, x, stream)
    if graph.uncast(value) != node.output[0]:
        raise graph.refuse(node, f"{value} is used in place of its first output")
    return found


def gated_mlp(graph: Graph, value: str) -> tuple[Linear, Linear, Linear]:
    """down(silu(gate) * up), as (gate, up, down)."""
    down = linear(graph, value)
    product = graph.node(down.input, "Mul", 2)
    silu = graph.node(product.input[0], "Mul", 2)
    sigmoid = graph.node(silu.input[1], "Sigmoid", 1)
    gate, up = linear(graph, silu.input[0]), linear(graph, product.input[1])
    if sigmoid.input[0] != silu.input[0] or gate.input != up.input:
        raise graph.refuse(product, "it is not a SiLU gate")
    return gate, up, down
