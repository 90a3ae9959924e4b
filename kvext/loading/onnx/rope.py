"""Reads an export's rotary tables. It keeps no factors or base, so they are used as they are."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kvext.loading.onnx.attention import AttentionNodes
from kvext.loading.onnx.graph import ANY, Graph
from kvext.loading.onnx.probes import Probe
from kvext.nn.rope import TableRope

Tables = tuple[Tensor, Tensor]  # of cosines and sines
LastStep = Callable[[int], Probe]  # a step of one token, by the row's length


def rope(
    graph: Graph, layers: list[AttentionNodes], context_length: int, head_dim: int, probe: LastStep
) -> TableRope:
    names = layers[0].tables
    has_if_node = graph.is_made_by(names[0], "If")
    if has_if_node:
        node = graph.node(names[0], "If", 1, then_branch=ANY, else_branch=ANY)
        if tuple(node.output) != names:
            raise graph.refuse(node, "it does not choose between cosine and sine tables")
        [threshold] = graph.integers(graph.node(node.input[0], "Greater", 2).input[1])
        meaning = f"whether the row is longer than {threshold}"
        for length in _lengths_to_probe(threshold, context_length):
            probe(length).expect(node, node.input[0], length > threshold, meaning)
        branches = "else_branch", "then_branch"
        regimes = [_read_tables(graph, graph.branch_outputs(node, name)) for name in branches]
    else:
        regimes = _regimes_within(_read_tables(graph, map(graph.stored, names)))
        threshold = len(regimes[0][0])

    n_pairs = regimes[0][0].shape[1]
    lengths = [min(threshold, context_length), context_length][-len(regimes) :]
    for pair, length in zip(regimes, lengths, strict=True):
        for table in pair:
            if table.shape[1:] != (n_pairs,) or len(table) < length or 2 * n_pairs > head_dim:
                raise graph.error(
                    f"a rotary table has shape {list(table.shape)}, "
                    f"but must cover {length} positions of a head of size {head_dim}"
                )
    found = TableRope(n_pairs, threshold if len(regimes) > 1 else None, regimes)
    _check_rotations(graph, layers, found, not has_if_node, context_length, probe)
    return found


def _read_tables(graph: Graph, stored: Iterable[Any]) -> Tables:
    """Return copies of the tables, because the file may change while it is mapped."""
    cos, sin = stored
    return graph.tensor(cos).clone(), graph.tensor(sin).clone()


def _lengths_to_probe(threshold: int, context_length: int) -> list[int]:
    """Return the shortest and the longest row of each regime."""
    lengths = {1, threshold, threshold + 1, context_length}
    return [length for length in lengths if 0 < length <= context_length]


def _regimes_within(tables: Tables) -> list[Tables]:
    """Split the tables into those of each regime.

    For providers that have no If node, the exporter puts the long regime's table after the short
    one's. It starts where every angle is zero again.
    """
    cos, sin = tables
    starts = torch.nonzero(~sin[1:].any(1)).flatten().tolist()
    if not starts:
        return [tables]
    start = starts[0] + 1
    return [(cos[:start], sin[:start]), (cos[start:], sin[start:])]


def _check_rotations(
    graph: Graph,
    layers: list[AttentionNodes],
    found: TableRope,
    is_one_table: bool,
    context_length: int,
    probe: LastStep,
) -> None:
    threshold = found.threshold or context_length
    lengths = _lengths_to_probe(threshold, context_length)
    for node in (node for layer in layers for node in layer.rotations):
        if graph.attribute(node, "rotary_embedding_dim", 0) not in (0, 2 * found.n_pairs):
            raise graph.refuse(node, "its rotary_embedding_dim is not that of its tables")
        for step in map(probe, lengths):
            # The graph may shift long rows' positions into the long table, or leave that to its
            # provider. Both are right.
            shift = threshold if is_one_table and step.length > threshold else 0
            if step.run(node.input[1]).tolist() != (step.positions + shift).tolist():
                step.expect(node, node.input[1], step.positions, "the tokens' positions")
