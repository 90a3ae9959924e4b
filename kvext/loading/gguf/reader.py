"""From a GGUF file's metadata to the architecture of one of our families."""

from dataclasses import replace
from typing import Any

from kvext.loading.gguf.families import GGUF_FAMILIES, LLAMA
from kvext.loading.gguf.header import Header
from kvext.loading.gguf.tensors import GgufTensors
from kvext.loading.source import Source
from kvext.nn import rope
from kvext.nn.architecture import Architecture, Checkpoint, check_head_dim
from kvext.nn.families import FAMILIES
from kvext.nn.families.llama import MOST_LAYERS
from kvext.ops.quantized import dense
from kvext.settings import Settings

_SLOWING, _SHORT, _LONG = "rope_freqs", "rope_factors_short", "rope_factors_long"
_ROPE_TYPES = ("none", "longrope", "linear", "yarn")


def vocab_size(header: Header) -> int:
    if table := header.tensors.get(f"{LLAMA.embedding}.weight"):
        return table.shape[0]
    return len(header.metadata.values.get("tokenizer.ggml.tokens", ())) or 1


def read_gguf(source: Source, header: Header) -> Checkpoint:
    metadata = header.metadata
    if (kind := metadata.text("general.type", "model")) != "model":
        raise metadata.error(f"general.type is {kind!r:.40}, but kvext reads only a model")
    known = metadata.choice("general.architecture", None, GGUF_FAMILIES)
    layout, family, prefix = known.layout, known.name, metadata.text("general.architecture") + "."
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items()}
    settings, tensors = (
        Settings(own, f"{metadata.origin}, {prefix[:-1]}"),
        GgufTensors(source, header),
    )
    if not settings.flag("attention.causal", True) or settings.size("pooling_type", 0, low=0):
        raise settings.error("it is an embedding model, but kvext runs only causal language models")
    has_experts = bool(settings.size("expert_count", 0, low=0))
    family = "mixtral" if has_experts and family == "llama" else family

    config = _config(settings, tensors, family) | {"vocab_size": vocab_size(header)}
    arch = FAMILIES[family](Settings(config | known.keys(settings, config), metadata.origin))
    if has_experts and not arch.routing:
        raise settings.error(f"it has experts, which kvext does not implement for {family}")
    window = settings.size("attention.sliding_window", 0, low=0)
    biased = {
        "qkv": layout.qkv[0],
        "attention_out": layout.attention_out,
        "router": layout.router,
        "mlp": layout.expert_down if arch.routing else layout.down,
        "head": layout.head,
    }
    arch = replace(
        arch,
        layout=layout,
        tied_head=f"{layout.head}.weight" not in tensors,
        biased=frozenset(
            role
            for role, name in biased.items()
            if f"{name.format(layer=0, expert=0)}.bias" in tensors
        ),
        attention=tuple(rule._replace(window=window) for rule in arch.attention)
        if known.windows_all
        else arch.attention,
    )
    if f"{_SLOWING}.weight" in tensors:
        factors = Settings({_SLOWING: _floats(tensors, _SLOWING)}, metadata.origin)
        arch = replace(arch, rope=rope.slowed(arch.rope, factors, _SLOWING))
    _check_all_are_used(header, arch)
    tensors.warn_of_widening()
    paired_head_dim = arch.head_dim if known.turns_neighbours else 0
    return Checkpoint(family, arch, GgufTensors(source, header, paired_head_dim))


def _config(settings: Settings, tensors: GgufTensors, family: str) -> dict[str, Any]:
    """As the family's config.json would have it."""
    hidden, n_heads = settings.size("embedding_length"), settings.size("attention.head_count")
    n_layers = settings.size("block_count", high=MOST_LAYERS)
    mlp_size, context = settings.size("feed_forward_length"), settings.size("context_length")
    if family == "gpt2":
        sizes = {"n_embd": hidden, "n_head": n_heads, "n_layer": n_layers, "n_inner": mlp_size}
        eps = settings.number("attention.layer_norm_epsilon")
        return sizes | {"n_positions": context, "layer_norm_epsilon": eps}
    head_dim = check_head_dim(settings.size("attention.key_length", -(-hidden // n_heads)))
    settings.size("attention.value_length", head_dim, head_dim, head_dim)
    n_turned = settings.size(
        "rope.dimension_count", head_dim, 2 if family == "phi3" else head_dim, head_dim
    )
    # Half an element more, so that the product does not round down to one less.
    share = min((n_turned + 0.5) / head_dim, 1)
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp_size,
        "num_hidden_layers": n_layers,
        "num_attention_heads": n_heads,
        "num_key_value_heads": settings.values.get("attention.head_count_kv", n_heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "num_local_experts": settings.values.get("expert_count"),
        "num_experts_per_tok": settings.values.get("expert_used_count"),
        "partial_rotary_factor": share,
        "rope_theta": settings.number("rope.freq_base", 1e4),
        "rope_parameters": _rope_parameters(settings, tensors),
    }


def _rope_parameters(settings: Settings, tensors: GgufTensors) -> dict[str, Any]:
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0, 0), 0)
    is_scaled = factor not in (0, 1)
    kind = settings.text("rope.scaling.type", "linear" if is_scaled else "none")
    if kind not in _ROPE_TYPES:
        raise settings.error(f"rope.scaling.type is {kind!r:.40}, which kvext does not implement")
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    if kind in ("linear", "yarn") and is_scaled:
        for key in "attn_factor", "yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier":
            if f"rope.scaling.{key}" in settings:
                raise settings.error(
                    f"rope.scaling.{key} is set, which kvext cannot join to {kind}"
                )
        ours = {"original_max_position_embeddings": "original_context_length"}
        ours |= {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
        given = {key: settings.values.get(f"rope.scaling.{name}") for key, name in ours.items()}
        return given | {"rope_type": kind, "factor": factor}
    if (
        kind != "longrope"
        and magnitude == 1
        and not any(f"{x}.weight" in tensors for x in (_SHORT, _LONG))
    ):
        return {}
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": settings.size("rope.scaling.original_context_length"),
        "short_factor": _floats(tensors, _SHORT),
        "long_factor": _floats(tensors, _LONG),
    } | dict.fromkeys(["attention_factor", "short_mscale", "long_mscale"], magnitude)


def _floats(tensors: GgufTensors, name: str) -> list[float] | None:
    """No head has more pairs than the slice keeps, so a longer tensor is refused without a copy."""
    name += ".weight"
    return dense(tensors[name][:1024]).tolist() if name in tensors else None


def _check_all_are_used(header: Header, arch: Architecture) -> None:
    """A tensor that we would not read means a model that we would not run rightly."""
    layout = arch.layout
    norms = [layout.final_norm, layout.attention_norm, layout.mlp_norm, *layout.qk_norms]
    norms += layout.after_norms
    roles = {
        "qkv": layout.qkv,
        "attention_out": [layout.attention_out],
        "router": [layout.router] * bool(arch.routing),
        "mlp": [*layout.expert_up, layout.expert_down]
        if arch.routing
        else [*layout.up, layout.down],
        "head": [layout.head],
    }
    biases = [name for role in arch.biased for name in roles[role]] + norms * arch.layer_norm
    weights = [name for names in roles.values() for name in names] + norms
    weights += [layout.embedding, layout.positions or "", _SLOWING, _SHORT, _LONG]
    weights += [*layout.recurrent_in, layout.recurrent_out]
    weights += [
        name.removesuffix(".weight") for name in (*layout.recurrent_vectors, layout.sinks or "")
    ]
    known = {
        f"{name.removesuffix('.{expert}').format(layer=layer)}.{suffix}"
        for suffix, names in (("weight", weights), ("bias", biases))
        for name in names
        for layer in range(arch.n_layers)
    }
    if others := header.tensors.keys() - known:
        raise header.metadata.error(f"it has the tensor {min(others):.80}, which its family lacks")
