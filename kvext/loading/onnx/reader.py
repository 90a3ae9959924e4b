"""Walks an exported graph from its logits back to its token ids, collecting a checkpoint.

Every node that the logits depend on must be one that our decoder has a counterpart for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from kvext.loading.onnx import parts
from kvext.loading.onnx.attention import AttentionNodes, attention
from kvext.loading.onnx.embedding import embedding
from kvext.loading.onnx.graph import Graph
from kvext.loading.onnx.probes import MOST_ELEMENTS, Probe
from kvext.loading.onnx.rope import rope
from kvext.loading.source import Source
from kvext.nn.architecture import Architecture, Checkpoint
from kvext.nn.families.llama import MOST_LAYERS, sliding_window, with_windows
from kvext.nn.layers.attention import Attention, check_head_dim
from kvext.nn.layers.layer import Layer
from kvext.nn.layers.mlp import Mlp
from kvext.nn.names import USUAL_NAMES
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
class _LayerNodes:
    """What was found in the graph for one layer."""

    attention_norm: parts.Norm
    attention: AttentionNodes
    attention_out: parts.Linear
    mlp_norm: parts.Norm
    mlp: tuple[parts.Linear, parts.Linear, parts.Linear]


class _Tensors:
    """The graph's tensors, under the names that a Hugging Face checkpoint would give them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers: dict[str, Callable[[], Weight]] = {}
        self.biased: set[str] = set()  # as `Architecture.biased`

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Weight:
        with self._graph.reading():
            return self._readers[name]()

    def add(self, name: str, stored: Any) -> None:
        self.add_matrix(name, partial(self._graph.tensor, stored))

    def add_matrix(self, name: str, read: Callable[[], Weight]) -> None:
        self._readers[f"{name}.weight"] = read

    def add_linear(self, keys: list[str], name: str, linear: parts.Linear) -> None:
        """Add a linear layer. If it has a bias, the matrices of those keys all get one."""
        self.add_matrix(name, linear.weight)
        self._readers[f"{name}.bias"] = partial(linear.bias, self._graph)
        if linear.stored_bias is not None:
            self.biased.update(keys)


def read_exported(source: Source, model: Settings) -> Checkpoint:
    """Read an exported folder. `model` is the section of that name in genai_config.json."""
    graph = Graph(source, model.section("decoder").text("filename", "model.onnx"))
    with graph.reading():
        checkpoint = _read(graph, model)
    if checkpoint.family not in ("mistral", "phi3"):
        return checkpoint
    return replace(checkpoint, architecture=_with_window(checkpoint.architecture, source, model))


def _with_window(arch: Architecture, source: Source, model: Settings) -> Architecture:
    """Restore a window that every layer has, which the exporter leaves out of the graph.

    Some exports note it in genai_config.json. Others have the model's config.json beside them.
    """
    noted = model.section("decoder").section("sliding_window")
    if noted.values.get("layers") == []:
        return arch.with_attention(lambda _, each: each.with_window(noted.size("window_size")))
    if any(attention.rule.window for attention in arch.attentions.values()):
        return arch
    config = source.settings("config.json", optional=True)
    # A window that no row can outgrow would change nothing but the model's fingerprint.
    if not 0 < sliding_window(config) < arch.context_length:
        return arch
    return with_windows(config, arch)


def _read(graph: Graph, model: Settings) -> Checkpoint:
    decoder = model.section("decoder")
    n_heads = decoder.size("num_attention_heads")
    n_kv_heads = decoder.size("num_key_value_heads")
    head_dim = check_head_dim(decoder.size("head_size"))
    context_length = model.size("context_length")

    @cache
    def last_step(length: int) -> Probe:
        return Probe(graph, length, 1, (n_kv_heads, head_dim))

    prompt = Probe(graph, _PROBED_TOKENS, _PROBED_TOKENS, (n_kv_heads, head_dim))
    longest = max(min(context_length, MOST_ELEMENTS // n_heads), 1)
    probes = prompt, last_step(longest)
    heads = n_heads, n_kv_heads
    read_attention = partial(attention, graph, heads=heads, head_dim=head_dim, probes=probes)

    head = parts.linear(graph, decoder.section("outputs").text("logits", "logits"))
    final_norm = parts.norm(graph, parts.before_pruning(graph, head.input))
    first_norm = final_norm
    layers: list[_LayerNodes] = []
    for _ in range(decoder.size("num_hidden_layers", high=MOST_LAYERS)):
        layers.insert(0, _layer_before(graph, first_norm, read_attention))
        first_norm = layers[0].attention_norm
    if first_norm.residual is not None:
        raise graph.refuse(first_norm.node, f"the config has only {len(layers)} layers")
    _check_layers(graph, decoder, layers, final_norm.eps)

    tensors = _Tensors(graph)
    tensors.add_linear(["head"], USUAL_NAMES.head, head)
    tensors.add(USUAL_NAMES.final_norm, final_norm.stored_weight)
    hidden_size = decoder.size("hidden_size")
    if table := embedding(graph, first_norm.input, head, hidden_size):
        tensors.add_matrix(USUAL_NAMES.embedding, table.read)
    for index, layer in enumerate(layers):
        _add_layer(tensors, index, layer)

    found = [layer.attention for layer in layers]
    own_rope = rope(graph, found, context_length, head_dim, last_step)
    base = Attention(*heads, head_dim, own_rope, found[0].rule, bool(found[0].qk_norms))
    mlp = Mlp(layers[0].mlp[0].n_outputs)
    arch = Architecture(
        vocab_size=model.size("vocab_size"),
        hidden_size=hidden_size,
        context_length=context_length,
        layers=tuple(Layer(replace(base, rule=each.rule), mlp) for each in found),
        base_attention=base,
        base_feed_forward=mlp,
        norm_eps=final_norm.eps,
        tied_head=table is None,
        biased=frozenset(tensors.biased),
    )
    return Checkpoint(model.text("type"), arch, USUAL_NAMES, tensors)


def _check_layers(graph: Graph, decoder: Settings, layers: list[_LayerNodes], eps: float) -> None:
    """Check that each layer uses its own K/V, and that all have the same rope and kinds of norm."""
    first = layers[0].attention
    patterns = [decoder.section(side).text(key, name) for side, key, name in _CACHE_NAMES]
    for index, layer in enumerate(layers):
        own = layer.attention
        if own.cache != [pattern.replace("%d", str(index)) for pattern in patterns]:
            raise graph.refuse(own.node, f"its K and V are not layer {index}'s")
        epsilons = {layer.attention_norm.eps, layer.mlp_norm.eps, *(e for _, e in own.qk_norms)}
        has_same_norms = epsilons == {eps} and len(own.qk_norms) == len(first.qk_norms)
        if own.tables != first.tables or not has_same_norms:
            raise graph.refuse(own.node, "its norms or rope differ from another layer's")


def _layer_before(
    graph: Graph, after: parts.Norm, read_attention: Callable[[str], AttentionNodes]
) -> _LayerNodes:
    """Read the layer whose result goes into the norm `after`."""
    mlp = parts.gated_mlp(graph, after.input)
    mlp_norm = parts.norm(graph, mlp[0].input)
    attention_out = parts.linear(graph, mlp_norm.input)
    found = read_attention(attention_out.input)
    attention_norm = parts.norm(graph, found.qkv[0].input)
    for earlier, later in (attention_norm, mlp_norm), (mlp_norm, after):
        if later.residual != earlier.stream:
            raise graph.refuse(later.node, "it does not continue the residual stream")
    return _LayerNodes(attention_norm, found, attention_out, mlp_norm, mlp)


def _add_layer(tensors: _Tensors, index: int, layer: _LayerNodes) -> None:
    tensors.add(USUAL_NAMES.mixer_norm.format(layer=index), layer.attention_norm.stored_weight)
    tensors.add(USUAL_NAMES.mlp_norm.format(layer=index), layer.mlp_norm.stored_weight)
    qk_norms = layer.attention.qk_norms
    for name, (weight, _) in zip([USUAL_NAMES.q_norm, USUAL_NAMES.k_norm], qk_norms, strict=False):
        tensors.add(name.format(layer=index), weight)
    for keys, names, linears in [
        (["qkv"], USUAL_NAMES.qkv, layer.attention.qkv),
        (["attention_out"], [USUAL_NAMES.attention_out], [layer.attention_out]),
        (["up", "down"], [*USUAL_NAMES.up, USUAL_NAMES.down], list(layer.mlp)),
    ]:
        for name, linear in zip(names, linears, strict=True):
            tensors.add_linear(keys, name.format(layer=index), linear)
