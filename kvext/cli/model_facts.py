"""Works out a model's sizes for `kvext info MODEL`, from its architecture and with no weights."""

import math
from collections import Counter

import torch

from kvext.loading.description import Description, read_architecture
from kvext.nn.architecture import Architecture
from kvext.nn.layers.experts import Experts
from kvext.nn.specs import MatrixSpec, NormSpec, StateCache, VectorSpec
from kvext.ops.backend import CELL
from kvext.runtime.layout import PAGE_SIZE, LayerCache


def of_model(description: Description) -> dict[str, str]:
    """Return each fact's text by its label, without the facts that do not apply to this model."""
    family, arch = read_architecture(description)
    limit = arch.context_length
    facts = {
        "family": family,
        "parameters": f"{_count_parameters(arch):,}",
        "layers": str(arch.n_layers),
        "hidden size": str(arch.hidden_size),
        "attention": _attention(arch),
        "experts": _experts(arch),
        "vocabulary": f"{arch.vocab_size:,} ids",
        "context": f"{description.model.size('context_length', limit, high=limit):,} tokens",
        "K/V a token": _kv_bytes(arch, torch.float16),
        "K/V in int8": _kv_bytes(arch, torch.int8),
        "recurrent state": _state_bytes(arch),
    }
    return {label: text for label, text in facts.items() if text}


def _attention(arch: Architecture) -> str:
    shapes = Counter(
        f"{each.n_heads} heads and {each.n_kv_heads} KV heads of size {each.head_dim}"
        for each in arch.attentions.values()
    )
    return "; ".join(f"{shape} in {_layers(count)}" for shape, count in shapes.items())


def _experts(arch: Architecture) -> str:
    feed_forwards = (layer.feed_forward for layer in arch.layers)
    shapes = Counter(
        f"{each.n_chosen} chosen of {each.n_experts}"
        for each in feed_forwards
        if isinstance(each, Experts)
    )
    return "; ".join(f"{shape} in {_layers(count)}" for shape, count in shapes.items())


def _layers(count: int) -> str:
    return "1 layer" if count == 1 else f"{count} layers"


def _kv_bytes(arch: Architecture, dtype: torch.dtype) -> str:
    """Describe the bytes that one token takes in all layers, and those that a window frees."""
    by_window = Counter[int]()
    for cache in arch.kv_caches.values():
        by_window[cache.window] += LayerCache(*cache, dtype).n_bytes // PAGE_SIZE
    clauses = [f"{by_window.total():,} bytes"]
    for window, n_bytes in sorted(by_window.items()):
        if window:
            clauses.append(f"of which {n_bytes:,} only within a window of {window:,} tokens")
    return ", ".join(clauses)


def _state_bytes(arch: Architecture) -> str:
    caches = (layer.mixer.cache for layer in arch.layers)
    n_cells = sum(cache.n_cells for cache in caches if isinstance(cache, StateCache))
    return f"{n_cells * CELL * torch.float32.itemsize:,} bytes a snapshot" if n_cells else ""


def _count_parameters(arch: Architecture) -> int:
    """Count the weights of the language model. A tied head counts once."""
    width = arch.hidden_size
    n_tables = 1 if arch.tied_head else 2
    count = n_tables * arch.vocab_size * width + _norm_size(arch, width)
    if "head" in arch.biased:
        count += arch.vocab_size
    if arch.hub_names.positions:
        count += arch.context_length * width
    if inputs := arch.layers[0].inputs:  # a table, a projection and a norm for all the layers
        count += (arch.vocab_size + width) * inputs.n_layers * inputs.size + inputs.size

    for layer in arch.layers:
        for key, spec in layer.declare(arch.hub_names, width).items():
            if isinstance(spec, MatrixSpec):
                # Where V comes from K's weights, one name stands twice, and must count once.
                n_outputs = sum(dict(spec.tensors).values()) * (spec.n_experts or 1)
                count += n_outputs * spec.n_inputs
                if key in arch.biased:
                    count += n_outputs
            elif isinstance(spec, NormSpec):
                count += _norm_size(arch, spec.width)
            elif isinstance(spec, VectorSpec):
                count += math.prod(spec.shape)
    return count


def _norm_size(arch: Architecture, width: int) -> int:
    return 2 * width if arch.layer_norm else width
