"""The exporter's two ways of writing attention, and its rotary tables."""

from dataclasses import dataclass
from typing import Any

from kvext.nn.exported import parts
from kvext.nn.exported.graph import ANY, Graph, Node
from kvext.nn.rope import TableRope
from kvext.ops.backend import AttentionRule

# How it appends K or V to the cache and repeats it for each query head, from the output back:
# each operator, its input count, and the input to follow.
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
class Attention:
    node: Node
    qkv: list[parts.Linear]
    qk_norms: list[tuple[Any, float]]  # none, or q's and k's: the stored weight and epsilon
    rule: AttentionRule
    tables: tuple[str, str]  # of cosines and sines


def attention(graph: Graph, value: str, heads: tuple[int, int], head_dim: int) -> Attention:
    """`heads` is the number of query heads, and of KV heads."""
    norms: list[tuple[Any, float]] = []
    if graph.is_made_by(value, "MultiHeadAttention"):
        node = _multi_head(graph, value, heads[0])
        q, k, v = node.input[:3]
        if heads[0] != heads[1]:
            k, v = _before_repeat(graph, k), _before_repeat(graph, v)
        tables = None
    else:
        node = _grouped(graph, value, heads)
        q, k, v = node.input[:3]
        tables = (node.input[7], node.input[8]) if graph.attribute(node, "do_rotary") else None
        eps = graph.number(node, "qk_norm_epsilon", 1e-6)
        norms = [(graph.stored(weight), eps) for weight in node.input[14:] if weight]

    if tables is None:
        (q, tables), (k, k_tables) = (_before_rotation(graph, x, head_dim) for x in (q, k))
        if tables != k_tables or norms:
            raise graph.refuse(node, "q and k are not rotated alike, after their norms")
    if not norms and graph.is_made_by(q, "Reshape"):
        found = [parts.norm(graph, graph.node(x, "Reshape", 2).input[0]) for x in (q, k)]
        q, k = (graph.node(norm.input, "Reshape", 2).input[0] for norm in found)
        norms = [(norm.stored_weight, norm.eps) for norm in found]

    if k:
        qkv = [_projection(graph, x) for x in (q, k, v)]
    else:
        whole, q_size, kv_size = parts.linear(graph, q), heads[0] * head_dim, heads[1] * head_dim
        if whole.n_outputs != q_size + 2 * kv_size:
            raise graph.refuse(node, f"its input is not {heads} heads of size {head_dim}")
        qkv = [
            whole.part(0, q_size),
            whole.part(q_size, kv_size),
            whole.part(q_size + kv_size, kv_size),
        ]
    if len({projection.input for projection in qkv}) > 1:
        raise graph.refuse(node, "q, k and v have different inputs")
    scale = graph.number(node, "scale", 0.0) or head_dim**-0.5
    window = max(graph.number(node, "local_window_size", 0, low=-1), 0)
    return Attention(node, qkv, norms, AttentionRule(scale, window), tables)


def _grouped(graph: Graph, value: str, heads: tuple[int, int]) -> Node:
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
    return node


def _multi_head(graph: Graph, value: str, n_heads: int) -> Node:
    node = graph.node(
        value, "MultiHeadAttention", 8, num_heads=[n_heads], scale=ANY, unidirectional=ANY
    )
    if any(node.input[3:5]):
        raise graph.refuse(node, "it has a bias or a padding mask")
    if mask := graph.input(node, 5):
        graph.node(graph.node(mask, "Tile", 2).input[0], "Add", 2)  # causal, plus padding
    elif not graph.attribute(node, "unidirectional"):
        raise graph.refuse(node, "it is not causal")
    return node


def _before_repeat(graph: Graph, value: str) -> str:
    for operator, n_inputs, followed in _REPEAT:
        value = graph.node(value, operator, n_inputs, perm=[[0, 2, 1, 3]], axis=[2]).input[followed]
    return value


def _before_rotation(graph: Graph, value: str, head_dim: int) -> tuple[str, tuple[str, str]]:
    node = graph.node(
        value,
        "RotaryEmbedding",
        4,
        interleaved=[0],
        num_heads=ANY,
        rotary_embedding_dim=range(head_dim + 1),
    )
    return node.input[0], (node.input[2], node.input[3])


def _projection(graph: Graph, value: str) -> parts.Linear:
    if not graph.is_made_by(value, "Split"):
        return parts.linear(graph, value)
    node = graph.node(value, "Split", 2, axis=[-1, 2])
    sizes, index = graph.integers(node.input[1]), list(node.output).index(graph.uncast(value))
    return parts.linear(graph, node.input[0]).part(sum(sizes[:index]), sizes[index])


def rope(graph: Graph, tables: tuple[str, str], context_length: int, head_dim: int) -> TableRope:
    """The export keeps no factors and no base, so its tables are used as they are."""
    if graph.is_made_by(tables[0], "If"):
        node = graph.node(tables[0], "If", 1, then_branch=ANY, else_branch=ANY)
        if tuple(node.output) != tables:
            raise graph.refuse(node, "it does not choose between cosine and sine tables")
        [threshold] = graph.integers(graph.node(node.input[0], "Greater", 2).input[1])
        stored = [graph.branch_outputs(node, branch) for branch in ("else_branch", "then_branch")]
        lengths = [min(threshold, context_length), context_length]
    else:
        threshold, stored, lengths = None, [list(map(graph.stored, tables))], [context_length]
    n_pairs = stored[0][0].dims[1]
    for pair, length in zip(stored, lengths, strict=True):
        for table in pair:
            if table.dims[1:] != [n_pairs] or table.dims[0] < length or 2 * n_pairs > head_dim:
                raise graph.error(
                    f"a rotary table has shape {list(table.dims)}, "
                    f"but must cover {length} positions of a head of size {head_dim}"
                )
    # Copies, since the file may change under a mapping.
    regimes = [(graph.tensor(cos).clone(), graph.tensor(sin).clone()) for cos, sin in stored]
    return TableRope(n_pairs, threshold, regimes)
