"""Recognises the ways in which the exporter writes a linear layer, a norm and a gated MLP."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvext.loading.onnx import weights
from kvext.loading.onnx.graph import ANY, Graph, Node
from kvext.ops.quantized import Weight


@dataclass(frozen=True)
class Linear:
    """A linear layer in the graph, or the part of one that gives `outputs`."""

    node: Node
    input: str
    matrix: weights.StoredMatrix
    stored_bias: Any | None
    outputs: slice

    def part(self, start: int, size: int) -> "Linear":
        return replace(self, outputs=slice(start, start + size))

    @property
    def n_outputs(self) -> int:
        return len(range(self.matrix.n_outputs)[self.outputs])

    def weight(self) -> Weight:
        return self.matrix.read()[self.outputs]

    def bias(self, graph: Graph) -> Tensor:
        """Return the bias, or zeros if there is none: the exporter leaves out a bias of zeros."""
        if self.stored_bias is None:
            return torch.zeros(self.n_outputs, dtype=torch.float32, device="cpu")
        return graph.tensor(self.stored_bias)[self.outputs]


@dataclass(frozen=True)
class Norm:
    """An RMSNorm in the graph, which may first add its input to the residual stream."""

    node: Node
    stored_weight: Any
    eps: float
    residual: str | None  # the residual stream before it, if it adds `input` to that
    input: str
    stream: str  # the residual stream after it


def linear(graph: Graph, value: str) -> Linear:
    """Read the linear layer that produces `value`, which may be one part of a wider layer."""
    if not graph.is_made_by(value, "Split"):
        return _whole_linear(graph, value)
    node = graph.node(value, "Split", 2, axis=[-1, 2], num_outputs=ANY)
    whole = _whole_linear(graph, node.input[0])
    n_parts = len(node.output)
    given = graph.input(node, 1)
    sizes = graph.integers(given) if given else [whole.n_outputs // n_parts] * n_parts
    if graph.attribute(node, "axis") is None or min(sizes) < 1 or sum(sizes) != whole.n_outputs:
        raise graph.refuse(node, f"it does not divide {whole.n_outputs} outputs")
    index = list(node.output).index(graph.uncast(value))
    return whole.part(sum(sizes[:index]), sizes[index])


def _whole_linear(graph: Graph, value: str) -> Linear:
    bias = None
    if graph.is_made_by(value, "Add"):
        add = graph.node(value, "Add", 2)
        if any(graph.is_made_by(add.input[1], operator) for operator in ("MatMul", "MatMulNBits")):
            raise graph.refuse(
                add, "it adds an adapter; export without adapter_path, and use kvext.Adapters"
            )
        value = add.input[0]
        bias = graph.stored(add.input[1])
    if graph.is_made_by(value, "MatMulNBits"):
        node = weights.n_bits_node(graph, value)
        matrix = weights.n_bits(graph, node)
        if own_bias := graph.input(node, 5):
            if bias is not None:
                raise graph.refuse(node, "it has two biases")
            bias = graph.stored(own_bias)
    else:
        node = graph.node(value, "MatMul", 2)
        matrix = weights.plain(graph, node)
    if bias is not None and list(bias.dims) != [matrix.n_outputs]:
        raise graph.refuse(node, f"its bias has shape {list(bias.dims)}")
    return Linear(node, graph.uncast(node.input[0]), matrix, bias, slice(None))


def before_pruning(graph: Graph, value: str) -> str:
    """Follow the head's input back through any nodes that keep only the last token.

    The decoder has no use for them, because its head takes whichever tokens are asked for.
    """
    if not graph.is_made_by(value, "Unsqueeze"):
        return value
    unsqueeze = graph.node(value, "Unsqueeze", 2)
    gather = graph.node(unsqueeze.input[0], "Gather", 2, axis=ANY)
    found = [graph.integers(gather.input[1]), graph.integers(unsqueeze.input[1])]
    if found != [[-1], [1]] or graph.attribute(gather, "axis") != 1:
        raise graph.refuse(gather, "it does not take the last token")
    return graph.uncast(gather.input[0])


def norm(graph: Graph, value: str) -> Norm:
    if graph.is_made_by(value, "SimplifiedLayerNormalization"):
        node = graph.node(
            value, "SimplifiedLayerNormalization", 2, epsilon=ANY, axis=[-1], stash_type=ANY
        )
        x = graph.uncast(node.input[0])
        eps = graph.number(node, "epsilon", 1e-5)
        found = Norm(node, graph.stored(node.input[1]), eps, None, x, x)
    else:
        node = graph.node(value, "SkipSimplifiedLayerNormalization", 3, epsilon=ANY)
        residual, x = map(graph.uncast, node.input[:2])
        stream = node.output[3] if len(node.output) > 3 else ""
        eps = graph.number(node, "epsilon", 1e-12)
        found = Norm(node, graph.stored(node.input[2]), eps, residual, x, stream)
    if graph.uncast(value) != node.output[0]:
        raise graph.refuse(node, f"{value} is used in place of its first output")
    return found


def gated_mlp(graph: Graph, value: str) -> tuple[Linear, Linear, Linear]:
    """Read `value` as down(silu(gate) * up), and return gate, up and down."""
    down = linear(graph, value)
    product = graph.node(down.input, "Mul", 2)
    silu = graph.node(product.input[0], "Mul", 2)
    sigmoid = graph.node(silu.input[1], "Sigmoid", 1)
    gate = linear(graph, silu.input[0])
    up = linear(graph, product.input[1])
    if sigmoid.input[0] != silu.input[0] or gate.input != up.input:
        raise graph.refuse(product, "it is not a SiLU gate")
    return gate, up, down
