"""Checks the subgraphs that compute lengths, positions, masks and shapes.

Each version of the exporter writes them differently. So they are run on a few made-up steps, and
their results are compared with the expected ones.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.errors import import_extra
from kvext.loading.onnx.graph import Graph, Node

Array = NDArray[Any]

MOST_ELEMENTS = 1 << 24  # A node whose result could have more elements than this is refused.
_BROADCASTING = {"Add", "Sub", "Mul", "Where", "Equal", "Less", "Greater", "GreaterOrEqual"}
# None of these makes a value much larger than its inputs.
_HARMLESS = {"Cast", "Concat", "Identity", "ReduceMax", "ReduceSum", "Reshape", "Shape", "Slice"}
_HARMLESS |= {"Squeeze", "Transpose", "Unsqueeze"}


class Probe:
    """Evaluates parts of a graph on the inputs of one made-up step.

    The step has `n_new` new tokens. With them, the row has `length` tokens.
    """

    def __init__(self, graph: Graph, length: int, n_new: int, cache_shape: tuple[int, int]) -> None:
        self._graph = graph
        self.length = length
        self.n_new = n_new
        self.positions = np.arange(length - n_new, length)[None]
        n_kv_heads, head_dim = cache_shape
        past = np.broadcast_to(np.float32(0), (1, n_kv_heads, length - n_new, head_dim))
        self._values: dict[str, Array] = dict.fromkeys(graph.inputs, past) | {
            "input_ids": np.zeros((1, n_new), np.int64),
            "attention_mask": np.broadcast_to(np.int64(1), (1, length)),
            "position_ids": self.positions,
        }

    def expect(self, node: Node, value: str, expected: Any, meaning: str) -> None:
        if self.run(value).flatten().tolist() != np.ravel(expected).tolist():
            raise self._graph.refuse(node, f"its input {value} is not {meaning}")

    def run(self, value: str, given: Mapping[str, Array] | None = None) -> Array:
        """Compute a value. `given` replaces other values of the graph, for this run alone."""
        return self._value(value, self._values | dict(given) if given else self._values)

    def _value(self, name: str, known: dict[str, Array]) -> Array:
        if name not in known:
            node = self._graph.producer(name)
            if node is None or node.op_type == "Constant":
                known[name] = self._graph.array(self._graph.stored(name))
            else:
                inputs = {each: self._value(each, known) for each in node.input if each}
                known[name] = self._result(node, inputs)
        return known[name]

    def _result(self, node: Node, inputs: dict[str, Array]) -> Array:
        if node.domain not in ("", "ai.onnx"):
            raise self._graph.refuse(node, "it has no place in a mask or a shape")
        if self._size(node, [inputs[name] for name in node.input if name]) > MOST_ELEMENTS:
            raise self._graph.refuse(node, "its result is too large for a mask or a shape")
        evaluator = import_extra("onnx.reference", "onnx").ReferenceEvaluator
        with np.errstate(all="ignore"):  # two masks' lowest floats add up to minus infinity
            try:
                return np.asarray(evaluator(node, self._graph.opsets).run(None, inputs)[0])
            except Exception as error:  # the evaluator passes on whatever NumPy raises
                raise self._graph.refuse(node, f"it cannot be run ({error!r:.200})") from error

    def _size(self, node: Node, inputs: list[Array]) -> float:
        """Return the most elements that the node's result can have."""
        match node.op_type:
            case "ConstantOfShape":
                return math.prod(inputs[0].tolist())
            case "Expand":
                return math.prod(np.broadcast_shapes(inputs[0].shape, np.abs(inputs[1]).tolist()))
            case "Tile":
                return inputs[0].size * math.prod(inputs[1].tolist())
            case "Gather":
                return inputs[0].size * inputs[1].size
            case "Range":
                start, end, step = (float(x.item()) for x in inputs)
                return (end - start) / step
            case "Shape":
                return 0
            case operator if operator in _BROADCASTING:
                return math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
            case operator if operator in _HARMLESS:
                return sum(x.size for x in inputs)
        raise self._graph.refuse(node, "it has no place in a mask or a shape")
