"""The exporter's ways of writing a linear layer, a norm and a gated MLP."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvext.nn.exported.graph import ANY, Graph, Node


@dataclass(frozen=True)
class Linear:
    node: Node
    input: str
    stored_weight: Any  # [n_inputs, n_outputs]
    stored_bias: Any | None
    outputs: slice

    def part(self, start: int, size: int) -> "Linear":
        return replace(self, outputs=slice(start, start + size))

    @property
    def n_outputs(self) -> int:
        return len(range(self.stored_weight.dims[1])[self.outputs])

    def weight(self, graph: Graph) -> Tensor:
        return graph.tensor(self.stored_weight).T[self.outputs]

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
    node = graph.node(value, "MatMul", 2)
    if len((weight := graph.stored(node.input[1])).dims) != 2:
        raise graph.refuse(node, "its weight is not a matrix")
    return Linear(node, graph.uncast(node.input[0]), weight, bias, slice(None))


def norm(graph: Graph, value: str) -> Norm:
    if graph.is_made_by(value, "SimplifiedLayerNormalization"):
        node = graph.node(
            value, "SimplifiedLayerNormalization", 2, epsilon=ANY, axis=[-1], stash_type=ANY
        )
        x, eps = graph.uncast(node.input[0]), graph.attribute(node, "epsilon", 1e-5)
        found = Norm(node, graph.stored(node.input[1]), eps, None, x, x)
    else:
        node = graph.node(value, "SkipSimplifiedLayerNormalization", 3, epsilon=ANY)
        residual, x = map(graph.uncast, node.input[:2])
        stream, eps = "".join(node.output[3:4]), graph.attribute(node, "epsilon", 1e-12)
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
