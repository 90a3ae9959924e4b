"""Recognises the ways in which the exporter looks tokens up."""

from functools import partial

from kvext.loading.onnx import weights
from kvext.loading.onnx.graph import UINT8, Graph, Node
from kvext.loading.onnx.parts import Linear
from kvext.loading.onnx.weights import StoredMatrix


def embedding(graph: Graph, value: str, head: Linear, hidden_size: int) -> StoredMatrix | None:
    """Return the table in which `value` is looked up, or None if that is the head's weight."""
    if graph.is_made_by(value, "Slice"):  # it takes the last block's padding off
        node = graph.node(value, "Slice", 4)
        if list(map(graph.integers, node.input[1:])) != [[0], [hidden_size], [-1]]:
            raise graph.refuse(node, f"it does not take the first {hidden_size} of each row")
        value = node.input[0]
    is_quantized = graph.is_made_by(value, "GatherBlockQuantized")
    if is_quantized:
        axes = {"gather_axis": [0], "quantize_axis": [1]}
        node = graph.node(
            value, "GatherBlockQuantized", 4, bits=[4, 8], block_size=weights.GROUPS, **axes
        )
    else:
        node = graph.node(value, "Gather", 2, axis=[0])
    if node.input[1] != "input_ids":
        raise graph.refuse(node, "it does not read input_ids")
    if is_quantized:
        return _quantized(graph, node, head, hidden_size)
    if not graph.is_made_by(node.input[0], "Transpose"):
        stored = graph.stored(node.input[0])
        return StoredMatrix(stored.dims[0], partial(graph.tensor, stored))
    node = graph.node(node.input[0], "Transpose", 1, perm=[[1, 0]])
    if node.input != head.node.input[1:]:
        raise graph.refuse(node, "it does not read the head's weight")
    return None


def _quantized(graph: Graph, node: Node, head: Linear, hidden_size: int) -> StoredMatrix | None:
    names = [node.input[0], *node.input[2:]]
    if not graph.is_made_by(names[0], "Reshape"):
        codes = graph.stored(names[0])
        if codes.data_type != UINT8:
            return weights.elementwise(graph, node, names, outputs_first=True)
        return weights.packed(graph, node, names, (codes.dims[0], hidden_size))
    reshape = graph.node(names[0], "Reshape", 2)
    names[0] = reshape.input[0]
    is_alike = all(
        graph.attribute(node, name, default) == graph.attribute(head.node, name, default)
        for name, default in (("bits", 4), ("block_size", 128))
    )
    if (
        not is_alike
        or list(filter(None, names)) != list(filter(None, head.node.input[1:4]))
        or graph.integers(reshape.input[1])[:-1] != [head.n_outputs]
    ):
        raise graph.refuse(
            node, "it does not read the head's weight: export with shared_embeddings=false"
        )
    return None
