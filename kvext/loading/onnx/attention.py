"""Recognises the two ways in which the exporter writes attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvext.loading.onnx import parts
from kvext.loading.onnx.graph import ANY, Graph, Node
from kvext.loading.onnx.probes import Probe
from kvext.ops.backend import AttentionRule

# The nodes that append K or V to the cache and repeat it for each query head, from the output back.
# Each has its operator, its number of inputs, and the input to follow.
_REPEAT = [
    ("Reshape", 2, 0),
    ("Transpose", 1, 0),
    ("Reshape", 2, 0),
    ("Expand", 2, 0),
    ("Unsqueeze", 2, 0),
    ("Concat", 2, 1),
    ("Transpose", 1, 0),
    ("Reshape", 2, 0),
]


@dataclass(frozen=True)
class AttentionNodes:
    """What was found in the graph for one layer's attention."""

    node: Node
    qkv: list[parts.Linear]
    qk_norms: list[tuple[Any, float]]  # the stored weight and epsilon of q's and k's, if any
    rule: AttentionRule
    tables: tuple[str, str]  # of cosines and sines
    rotations: list[Node]  # empty if `node` itself rotates q and k
    cache: list[str]  # the past K and V that it reads, then the present ones that it writes


def attention(
    graph: Graph, value: str, heads: tuple[int, int], head_dim: int, probes: Sequence[Probe]
) -> AttentionNodes:
    """Read the attention that produces `value`.

    `heads` is the number of query heads and of KV heads. The first probe must be a short prompt.
    """
    norms: list[tuple[Any, float]] = []
    if graph.is_made_by(value, "MultiHeadAttention"):
        node = _multi_head(graph, value, heads[0], probes)
        q, k, v = node.input[:3]
        cache = [*node.input[6:8], *node.output[1:3]]
        tables = None
        if heads[0] != heads[1]:
            if any(node.input[6:8]):
                raise graph.refuse(node, "it appends to a cache that is already appended to")
            k, keys = _before_repeat(graph, k, heads, head_dim, probes[0])
            v, values = _before_repeat(graph, v, heads, head_dim, probes[0])
            cache = [keys.input[0], values.input[0], keys.output[0], values.output[0]]
    else:
        node = _grouped(graph, value, heads, probes)
        q, k, v = node.input[:3]
        cache = [*node.input[3:5], *node.output[1:3]]
        tables = (node.input[7], node.input[8]) if graph.attribute(node, "do_rotary") else None
        eps = graph.number(node, "qk_norm_epsilon", 1e-6)
        norms = [(graph.stored(weight), eps) for weight in node.input[14:] if weight]

    rotations = []
    if tables is None:
        rotations = [_rotation(graph, x, n) for x, n in zip((q, k), heads, strict=True)]
        q, _, *q_tables = rotations[0].input
        k, _, *k_tables = rotations[1].input
        if q_tables != k_tables or norms:
            raise graph.refuse(node, "q and k are not rotated alike, after their norms")
        tables = q_tables[0], q_tables[1]
    if not norms and graph.is_made_by(q, "Reshape"):
        q, q_norm = _before_norm(graph, q, heads[0], head_dim)
        k, k_norm = _before_norm(graph, k, heads[1], head_dim)
        norms = [(norm.stored_weight, norm.eps) for norm in (q_norm, k_norm)]

    if k:
        qkv = [parts.linear(graph, x) for x in (q, k, v)]
    else:
        whole = parts.linear(graph, q)
        q_size = heads[0] * head_dim
        kv_size = heads[1] * head_dim
        if whole.matrix.n_outputs != q_size + 2 * kv_size or whole.outputs != slice(None):
            raise graph.refuse(node, f"its input is not {heads} heads of size {head_dim}")
        qkv = [
            whole.part(0, q_size),
            whole.part(q_size, kv_size),
            whole.part(q_size + kv_size, kv_size),
        ]
    if len({projection.input for projection in qkv}) > 1:
        raise graph.refuse(node, "q, k and v have different inputs")
    scale = graph.number(node, "scale", 0.0) or head_dim**-0.5
    window = graph.number(node, "local_window_size", -1, low=-1)
    if window == 0:
        raise graph.refuse(node, "its local_window_size is 0")
    rule = AttentionRule(scale, max(window, 0))
    return AttentionNodes(node, qkv, norms, rule, tables, rotations, cache)


def _grouped(graph: Graph, value: str, heads: tuple[int, int], probes: Sequence[Probe]) -> Node:
    node = graph.node(
        value,
        "GroupQueryAttention",
        16,
        num_heads=heads[:1],
        kv_num_heads=heads[1:],
        scale=ANY,
        local_window_size=ANY,
        sliding_window_cache=ANY,  # how its own cache is laid out
        softcap=[0],
        do_rotary=ANY,
        rotary_interleaved=[0],
        qk_norm_epsilon=ANY,
    )
    if any(node.input[10:14]) or graph.input(node, 9) not in ("", "position_ids"):
        raise graph.refuse(node, "it has a bias, a sink, a quantised cache or positions of its own")
    for probe in probes:
        probe.expect(node, node.input[5], probe.length - 1, "the row's length less one")
        probe.expect(node, node.input[6], probe.length, "the row's length")
    return node


def _multi_head(graph: Graph, value: str, n_heads: int, probes: Sequence[Probe]) -> Node:
    node = graph.node(
        value, "MultiHeadAttention", 8, num_heads=[n_heads], scale=ANY, unidirectional=[0, 1]
    )
    if any(node.input[3:5]):
        raise graph.refuse(node, "it has a bias or a padding mask")
    for probe in probes:
        mask = graph.input(node, 5)
        bias = probe.run(mask) if mask else np.zeros(1)
        is_hidden = np.arange(probe.length) > probe.positions.T
        hides = bool(graph.attribute(node, "unidirectional")) | (bias < -1e4)
        if not np.where(is_hidden, hides, bias == 0).all():
            raise graph.refuse(node, "its mask is not plainly causal")
    return node


def _before_repeat(
    graph: Graph, repeated: str, heads: tuple[int, int], head_dim: int, probe: Probe
) -> tuple[str, Node]:
    """Follow a repeated K or V back. Return its new part, and the node that caches that."""
    value = repeated
    nodes = {}
    for operator, n_inputs, followed in _REPEAT:
        nodes[operator] = graph.node(value, operator, n_inputs, perm=[[0, 2, 1, 3]], axis=[2])
        value = nodes[operator].input[followed]
    numbered = np.arange(probe.n_new * heads[1] * head_dim, dtype=np.float32)
    expected = numbered.reshape(-1, heads[1], head_dim).repeat(heads[0] // heads[1], 1)
    found = probe.run(repeated, {value: numbered.reshape(1, probe.n_new, -1)})
    if not np.array_equal(found, expected.reshape(1, probe.n_new, -1)):
        raise graph.refuse(nodes["Expand"], "it does not repeat each KV head for its queries")
    return value, nodes["Concat"]


def _rotation(graph: Graph, value: str, n_heads: int) -> Node:
    return graph.node(
        value,
        "RotaryEmbedding",
        4,
        interleaved=[0],
        num_heads=[0, n_heads],
        rotary_embedding_dim=ANY,
    )


def _before_norm(graph: Graph, value: str, n_heads: int, head_dim: int) -> tuple[str, parts.Norm]:
    """Follow q or k back through the norm of its heads. Return its input, and the norm."""
    after = graph.node(value, "Reshape", 2)
    norm = parts.norm(graph, after.input[0])
    before = graph.node(norm.input, "Reshape", 2)
    for node, width in (before, head_dim), (after, n_heads * head_dim):
        if graph.integers(node.input[1]) != [0, -1, width] or norm.residual is not None:
            raise graph.refuse(node, f"it does not make rows of {width} for a norm")
    return before.input[0], norm
