"""From a GGUF file's metadata to the architecture of one of our families."""

from dataclasses import replace
from typing import Any

from kvext.loading.gguf.header import Header
from kvext.loading.gguf.tensors import GgufTensors
from kvext.loading.source import Source
from kvext.nn import rope
from kvext.nn.architecture import Architecture, Checkpoint, Layout, check_head_dim
from kvext.nn.families import FAMILIES
from kvext.nn.families.llama import MOST_LAYERS
from kvext.ops.quantized import dense
from kvext.settings import Settings

_LAYER = "blk.{layer}."
_LLAMA = Layout(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    attention_norm=_LAYER + "attn_norm",
    qkv=tuple(f"{_LAYER}attn_{x}" for x in "qkv"),
    attention_out=_LAYER + "attn_output",
    mlp_norm=_LAYER + "ffn_norm",
    router=_LAYER + "ffn_gate_inp",
    up=(_LAYER + "ffn_gate", _LAYER + "ffn_up"),
    down=_LAYER + "ffn_down",
)
_FUSED = replace(_LLAMA, qkv=(_LAYER + "attn_qkv",), up=(_LAYER + "ffn_up",))
# By `general.architecture`, which for these is also our family's name. Mistral is a "llama".
_LAYOUTS = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": replace(_LLAMA, qk_norms=(_LAYER + "attn_q_norm", _LAYER + "attn_k_norm")),
    "phi3": _FUSED,
    "phimoe": replace(
        _LLAMA,
        up=tuple(f"{name}_exps.{{expert}}" for name in _LLAMA.up),
        down=_LLAMA.down + "_exps.{expert}",
    ),
    "gpt2": replace(_FUSED, positions="position_embd"),
}
_SLOWING, _SHORT, _LONG = "rope_freqs", "rope_factors_short", "rope_factors_long"
_ROPE_TYPES = dict.fromkeys(["none", "longrope"])


def vocab_size(header: Header) -> int:
    if table := header.tensors.get(f"{_LLAMA.embedding}.weight"):
        return table.shape[0]
    return len(header.metadata.values.get("tokenizer.ggml.tokens", ())) or 1


def read_gguf(source: Source, header: Header) -> Checkpoint:
    metadata = header.metadata
    if (kind := metadata.text("general.type", "model")) != "model":
        raise metadata.error(f"general.type is {kind!r:.40}, but kvext reads only a model")
    layout = metadata.choice("general.architecture", None, _LAYOUTS)
    family = metadata.text("general.architecture")
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.values.items()}
    settings, tensors = Settings(own, f"{metadata.origin}, {family}"), GgufTensors(source, header)
    if not settings.flag("attention.causal", True) or settings.size("pooling_type", 0, low=0):
        raise settings.error("it is an embedding model, but kvext runs only causal language models")
    if family != "phimoe" and settings.size("expert_count", 0, low=0):
        raise settings.error("it has experts, which kvext implements only for phimoe")

    config = _config(settings, tensors, family) | {"vocab_size": vocab_size(header)}
    arch = FAMILIES[family](Settings(config, metadata.origin))
    window = settings.size("attention.sliding_window", 0, low=0)
    biased = {
        "qkv": layout.qkv[0],
        "attention_out": layout.attention_out,
        "mlp": layout.down,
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
        # Qwen's configs name a window that they do not use.
        attention=arch.attention
        if family.startswith("qwen")
        else tuple(rule._replace(window=window) for rule in arch.attention),
    )
    if f"{_SLOWING}.weight" in tensors:
        factors = Settings({_SLOWING: _floats(tensors, _SLOWING)}, metadata.origin)
        arch = replace(arch, rope=rope.slowed(arch.rope, factors, _SLOWING))
    _check_all_are_used(header, arch)
    tensors.warn_of_widening()
    paired_head_dim = arch.head_dim if family == "llama" else 0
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
        "num_key_value_heads": settings.size("attention.head_count_kv", n_heads),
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
    if kind not in _ROPE_TYPES and (is_scaled or kind != "linear"):
        raise settings.error(f"rope.scaling.type is {kind!r:.40}, which kvext does not implement")
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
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
    roles = {
        "qkv": layout.qkv,
        "attention_out": [layout.attention_out],
        "mlp": [*layout.up, layout.down],
        "head": [layout.head],
    }
    biases = [name for role in arch.biased for name in roles[role]] + norms * arch.layer_norm
    weights = [name for names in roles.values() for name in names] + norms
    weights += [layout.embedding, layout.positions or "", _SLOWING, _SHORT, _LONG]
    weights += [layout.router] * bool(arch.n_experts)
    known = {
        f"{name.removesuffix('.{expert}').format(layer=layer)}.{suffix}"
        for suffix, names in (("weight", weights), ("bias", biases))
        for name in names
        for layer in range(arch.n_layers)
    }
    if others := header.tensors.keys() - known:
        raise header.metadata.error(f"it has the tensor {min(others):.80}, which its family lacks")
