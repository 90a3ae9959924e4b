"""Walks an exported graph from its logits back to its token ids, collecting a checkpoint.

Every node that the logits depend on must be one that our decoder has a counterpart for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from kvext.loading.onnx import parts
from kvext.loading.onnx.attention import Attention, attention
from kvext.loading.onnx.embedding import embedding
from kvext.loading.onnx.graph import Graph
from kvext.loading.onnx.probes import MOST_ELEMENTS, Probe
from kvext.loading.onnx.rope import rope
from kvext.loading.source import Source
from kvext.nn.architecture import QK_NORMS, Architecture, Checkpoint, Layout, check_head_dim
from kvext.nn.families.llama import MOST_LAYERS
from kvext.ops.backend import AttentionRule
from kvext.ops.quantized import Weight
from kvext.settings import Settings

_PROBED_TOKENS = 5
# The config's keys for the names of a layer's K and V, and onnxruntime-genai's defaults.
_CACHE_NAMES = [
    ("inputs", "past_key_names", "past_key_values.%d.key"),
    ("inputs", "past_value_names", "past_key_values.%d.value"),
    ("outputs", "present_key_names", "present.%d.key"),
    ("outputs", "present_value_names", "present.%d.value"),
]


@dataclass(frozen=True)
class _Layer:
    attention_norm: parts.Norm
    attention: Attention
    attention_out: parts.Linear
    mlp_norm: parts.Norm
    mlp: tuple[parts.Linear, parts.Linear, parts.Linear]


class _Tensors:
    """Under the names that a Hugging Face checkpoint would give them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers: dict[str, Callable[[], Weight]] = {}
        self.biased: set[str] = set()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Weight:
        with self._graph.reading():
            return self._readers[name]()

    def add(self, name: str, stored: Any) -> None:
        self.add_matrix(name, partial(self._graph.tensor, stored))

    def add_matrix(self, name: str, read: Callable[[], Weight]) -> None:
        self._readers[f"{name}.weight"] = read

    def add_linear(self, role: str, name: str, linear: parts.Linear) -> None:
        self.add_matrix(name, linear.weight)
        self._readers[f"{name}.bias"] = partial(linear.bias, self._graph)
        if linear.stored_bias is not None:
            self.biased.add(role)


def read_exported(source: Source, model: Settings) -> Checkpoint:
    """`model` is that section of genai_config.json."""
    graph = Graph(source, model.section("decoder").text("filename", "model.onnx"))
    with graph.reading():
        return _read(graph, model)


def _read(graph: Graph, model: Settings) -> Checkpoint:
    decoder = model.section("decoder")
    heads = decoder.size("num_attention_heads"), decoder.size("num_key_value_heads")
    head_dim, context_length = (
        check_head_dim(decoder.size("head_size")),
        model.size("context_length"),
    )

    @cache
    def last_step(length: int) -> Probe:
        return Probe(graph, length, 1, (heads[1], head_dim))

    longest = max(min(context_length, MOST_ELEMENTS // heads[0]), 1)
    probes = Probe(graph, _PROBED_TOKENS, _PROBED_TOKENS, (heads[1], head_dim)), last_step(longest)
    read_attention = partial(attention, graph, heads=heads, head_dim=head_dim, probes=probes)

    head = parts.linear(graph, decoder.section("outputs").text("logits", "logits"))
    norms = [parts.norm(graph, parts.before_pruning(graph, head.input))]
    layers: list[_Layer] = []
    for _ in range(decoder.size("num_hidden_layers", high=MOST_LAYERS)):
        layers.insert(0, _layer_before(graph, norms[0], read_attention))
        norms[:0] = layers[0].attention_norm, layers[0].mlp_norm
    if norms[0].residual is not None:
        raise graph.refuse(norms[0].node, f"the config has only {len(layers)} layers")
    first = layers[0].attention
    patterns = [decoder.section(side).text(key, name) for side, key, name in _CACHE_NAMES]
    for index, layer in enumerate(layers):
        if layer.attention.cache != [pattern.replace("%d", str(index)) for pattern in patterns]:
            raise graph.refuse(layer.attention.node, f"its K and V are not layer {index}'s")
        epsilons = (
            layer.attention_norm.eps,
            layer.mlp_norm.eps,
            *(e for _, e in layer.attention.qk_norms),
        )
        kind = layer.attention.tables, len(layer.attention.qk_norms), set(epsilons)
        if kind != (first.tables, len(first.qk_norms), {norms[-1].eps}):
            raise graph.refuse(
                layer.attention.node, "its norms or rope differ from another layer's"
            )

    layout, tensors = Layout(qk_norms=QK_NORMS if first.qk_norms else ()), _Tensors(graph)
    tensors.add_linear("head", layout.head, head)
    tensors.add(layout.final_norm, norms[-1].stored_weight)
    if table := embedding(graph, norms[0].input, head, decoder.size("hidden_size")):
        tensors.add_matrix(layout.embedding, table.read)
    for index, layer in enumerate(layers):
        _add_layer(tensors, layout, index, layer)
    architecture = Architecture(
        vocab_size=model.size("vocab_size"),
        hidden_size=decoder.size("hidden_size"),
        mlp_size=layers[0].mlp[0].n_outputs,
        n_heads=heads[0],
        n_kv_heads=heads[1],
        head_dim=head_dim,
        context_length=context_length,
        attention=_rules(model, [layer.attention.rule for layer in layers]),
        rope=rope(
            graph, [layer.attention for layer in layers], context_length, head_dim, last_step
        ),
        norm_eps=norms[-1].eps,
        tied_head=table is None,
        layout=layout,
        biased=frozenset(tensors.biased),
    )
    return Checkpoint(model.text("type"), architecture, tensors)


def _layer_before(
    graph: Graph, after: parts.Norm, read_attention: Callable[[str], Attention]
) -> _Layer:
    mlp = parts.gated_mlp(graph, after.input)
    mlp_norm = parts.norm(graph, mlp[0].input)
    attention_out = parts.linear(graph, mlp_norm.input)
    found = read_attention(attention_out.input)
    attention_norm = parts.norm(graph, found.qkv[0].input)
    for earlier, later in (attention_norm, mlp_norm), (mlp_norm, after):
        if later.residual != earlier.stream:
            raise graph.refuse(later.node, "it does not continue the residual stream")
    return _Layer(attention_norm, found, attention_out, mlp_norm, mlp)


def _add_layer(tensors: _Tensors, layout: Layout, index: int, layer: _Layer) -> None:
    norms = [layer.attention_norm.stored_weight, layer.mlp_norm.stored_weight]
    norms += [weight for weight, _ in layer.attention.qk_norms]
    for name, weight in zip(
        [layout.attention_norm, layout.mlp_norm, *layout.qk_norms], norms, strict=True
    ):
        tensors.add(name.format(layer=index), weight)
    for role, names, linears in [
        ("qkv", layout.qkv, layer.attention.qkv),
        ("attention_out", [layout.attention_out], [layer.attention_out]),
        ("mlp", [*layout.up, layout.down], list(layer.mlp)),
    ]:
        for name, linear in zip(names, linears, strict=True):
            tensors.add_linear(role, name.format(layer=index), linear)


def _rules(model: Settings, rules: list[AttentionRule]) -> tuple[AttentionRule, ...]:
    """The exporter leaves a window that every layer has out of the graph, but notes it here."""
    noted = model.section("decoder").section("sliding_window")
    if model.text("type") in ("mistral", "phi3") and noted.values.get("layers") == []:
        return tuple(rule._replace(window=noted.size("window_size")) for rule in rules)
    return tuple(rules)
