"""Translates a GGUF file's metadata into the architecture of one of kvext's families."""

from dataclasses import replace
from functools import partial
from typing import Any

from kvext.checks import ceil_div
from kvext.loading.gguf import keys, rewrites
from kvext.loading.gguf.families import FUSED_EXPERT_UP, GGUF_FAMILIES, LLAMA, WINDOW_KEY, Family
from kvext.loading.gguf.header import Header
from kvext.loading.gguf.tensors import GgufTensors
from kvext.loading.source import Source
from kvext.nn import rope
from kvext.nn.architecture import Architecture, Checkpoint
from kvext.nn.families import FAMILIES
from kvext.nn.layers.attention import Attention, check_head_dim
from kvext.nn.layers.experts import Experts
from kvext.nn.names import TensorNames
from kvext.nn.specs import MatrixSpec, NormSpec, ScalarSpec, VectorSpec
from kvext.ops.quantized import dense
from kvext.settings import Settings

# The tensors that hold a factor for each of the rope's frequencies.
_DIVISORS = "rope_freqs"
_SHORT = "rope_factors_short"
_LONG = "rope_factors_long"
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
    prefix = metadata.text("general.architecture")
    own = {key.removeprefix(f"{prefix}."): value for key, value in metadata.values.items()}
    settings = Settings(own, f"{metadata.origin}, {prefix}")
    if not settings.flag("attention.causal", True) or settings.size("pooling_type", 0, low=0):
        raise settings.error("it is an embedding model, but kvext runs only causal language models")
    has_experts = bool(settings.size("expert_count", 0, low=0))
    if has_experts and known.name == "llama":
        known = known._replace(name="mixtral")

    header = rewrites.without_blocks(
        header, range(keys.layer_count(settings), keys.block_count(settings))
    )
    arch = _architecture(settings, known, GgufTensors(source, header), vocab_size(header))
    if has_experts and not isinstance(arch.base_feed_forward, Experts):
        raise settings.error(f"it has experts, which kvext does not implement for {known.name}")
    names = known.tensor_names
    if len(names.qkv) > 1:
        header = rewrites.with_separate_qkv(header, arch)
    if f"{FUSED_EXPERT_UP.format(layer=0)}.weight" in header.tensors:
        names = replace(names, expert_up=(FUSED_EXPERT_UP + ".{expert}",))
    tensors = GgufTensors(source, header, partial(known.restore, arch))
    is_tied = f"{names.head}.weight" not in tensors
    arch = replace(arch, tied_head=is_tied, biased=_biased(arch, names, tensors))
    # A tensor that would not be read means a model that would not run rightly.
    if unused := header.tensors.keys() - _expected_tensors(arch, names):
        raise metadata.error(f"it has the tensor {min(unused):.80}, which its family lacks")
    tensors.warn_of_widening()
    return Checkpoint(known.name, arch, names, tensors)


def _architecture(
    settings: Settings, known: Family, tensors: GgufTensors, n_ids: int
) -> Architecture:
    applied = (*known.applied, WINDOW_KEY) if known.has_window_everywhere else known.applied
    keys.refuse_unapplied(settings, applied)
    config = _config(settings, tensors, known) | {"vocab_size": n_ids}
    config |= known.keys(settings, config, tensors)
    arch = FAMILIES[known.name](Settings(config, settings.origin))
    keys.check_layers(settings, arch)
    if f"{_DIVISORS}.weight" in tensors:
        divisors = Settings({_DIVISORS: _floats(tensors, _DIVISORS)}, settings.origin)
        arch = _with_divided_rope(arch, divisors)
    if known.has_window_everywhere:
        window = settings.size(WINDOW_KEY, 0, low=0)
        arch = arch.with_attention(lambda _, attention: attention.with_window(window))
    return arch


def _with_divided_rope(arch: Architecture, divisors: Settings) -> Architecture:
    """Divide the rope's frequencies. If local layers have a rope of their own, it stays."""
    global_ropes = (each.rope for each in arch.attentions.values() if not each.rule.window)
    old = next(global_ropes, arch.rope)
    new = rope.divided(old, divisors, _DIVISORS)

    def change(attention: Attention) -> Attention:
        return replace(attention, rope=new) if attention.rope is old else attention

    changed = arch.with_attention(lambda _, attention: change(attention))
    return replace(changed, base_attention=change(arch.base_attention))


def _biased(arch: Architecture, names: TensorNames, tensors: GgufTensors) -> frozenset[str]:
    """Return the keys of the matrices that have a bias in the first layer that declares them."""
    first_names = {"head": names.head}
    for index, layer in enumerate(arch.layers):
        for key, spec in layer.declare(names, arch.hidden_size).items():
            if isinstance(spec, MatrixSpec):
                first_names.setdefault(key, spec.names[0].format(layer=index, expert=0))
    return frozenset(key for key, name in first_names.items() if f"{name}.bias" in tensors)


def _expected_tensors(arch: Architecture, names: TensorNames) -> set[str]:
    """Return the name of each tensor that a file of this architecture may have."""

    def of(module: str, has_bias: bool) -> list[str]:
        return [f"{module}.weight", f"{module}.bias"] if has_bias else [f"{module}.weight"]

    tables = names.embedding, names.positions, _DIVISORS, _SHORT, _LONG
    expected = {f"{name}.weight" for name in tables if name}
    expected.update(of(names.head, "head" in arch.biased), of(names.final_norm, arch.layer_norm))
    if arch.layers[0].inputs:
        inputs = names.input_table, names.input_projection, names.input_norm
        expected.update(f"{name}.weight" for name in inputs)
    for index, layer in enumerate(arch.layers):
        own: list[str] = []
        if layer.mixer.cache is None:  # Gemma 4 is published with weights for K/V that it shares
            own += [f"{name}.weight" for name in (*names.qkv, names.k_norm)]
        for key, spec in layer.declare(names, arch.hidden_size).items():
            match spec:
                case MatrixSpec():
                    for name in spec.names:  # all of a layer's experts are one tensor
                        own += of(name.removesuffix(".{expert}"), key in arch.biased)
                case NormSpec():
                    own += of(spec.name, arch.layer_norm)
                case VectorSpec() | ScalarSpec():
                    own.append(spec.name)
        expected.update(name.format(layer=index) for name in own)
    return expected


def _config(settings: Settings, tensors: GgufTensors, known: Family) -> dict[str, Any]:
    """Return the keys that all families share, as config.json would have them."""
    hidden = settings.size("embedding_length")
    n_heads = keys.first_size(settings, "attention.head_count")
    if not n_heads:
        raise settings.error("attention.head_count is 0, but kvext needs attention")
    n_layers = keys.layer_count(settings)
    # A model whose layers all have experts may give only their size.
    expert_size = keys.first_size(settings, "expert_feed_forward_length", 0)
    mlp_size = keys.first_size(settings, "feed_forward_length", expert_size or None)
    context = settings.size("context_length")
    if known.name == "gpt2":
        sizes = {"n_embd": hidden, "n_head": n_heads, "n_layer": n_layers, "n_inner": mlp_size}
        eps = settings.number("attention.layer_norm_epsilon")
        return sizes | {"n_positions": context, "layer_norm_epsilon": eps}
    head_dim = check_head_dim(settings.size("attention.key_length", ceil_div(hidden, n_heads)))
    settings.size("attention.value_length", head_dim, low=head_dim, high=head_dim)  # only a check
    fewest_rotated = 2 if known.has_partial_rope else head_dim
    n_rotated = settings.size("rope.dimension_count", head_dim, low=fewest_rotated, high=head_dim)
    # Add half an element, so that share * head_dim does not round down to one element less.
    share = min((n_rotated + 0.5) / head_dim, 1)
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp_size,
        "num_hidden_layers": n_layers,
        "num_attention_heads": n_heads,
        "num_key_value_heads": keys.first_size(settings, "attention.head_count_kv", n_heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "num_local_experts": settings.values.get("expert_count"),
        "num_experts_per_tok": keys.first_size(settings, "expert_used_count", 0) or None,
        "partial_rotary_factor": share,
        "rope_theta": settings.number("rope.freq_base", 1e4),
        "rope_parameters": _rope_parameters(settings, tensors),
    }


def _rope_parameters(settings: Settings, tensors: GgufTensors) -> dict[str, Any]:
    older_factor = settings.number("rope.scale_linear", 1.0, low=0)
    factor = settings.number("rope.scaling.factor", older_factor, low=0)
    is_scaled = factor not in (0, 1)
    kind = settings.text("rope.scaling.type", "linear" if is_scaled else "none")
    if kind not in _ROPE_TYPES:
        raise settings.error(f"rope.scaling.type is {kind!r:.40}, which kvext does not implement")
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    has_factors = any(f"{name}.weight" in tensors for name in (_SHORT, _LONG))
    if magnitude != 1 and not has_factors:
        raise settings.error(
            f"rope.scaling.attn_factor is {magnitude:g}, which kvext implements only for LongRoPE"
        )
    if kind in ("linear", "yarn") and is_scaled:
        if has_factors:
            raise settings.error(f"it has {_SHORT} or {_LONG}, which kvext cannot join to {kind}")
        for key in "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor":
            if key in settings:
                raise settings.error(f"{key} is set, which kvext cannot join to {kind}")
        ours = {"original_max_position_embeddings": "original_context_length"}
        ours |= {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
        given = {key: settings.values.get(f"rope.scaling.{name}") for key, name in ours.items()}
        return given | {"rope_type": kind, "factor": factor}
    if kind != "longrope" and not has_factors:
        return {}
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": settings.size("rope.scaling.original_context_length"),
        "short_factor": _floats(tensors, _SHORT),
        "long_factor": _floats(tensors, _LONG),
    } | dict.fromkeys(["attention_factor", "short_mscale", "long_mscale"], magnitude)


def _floats(tensors: GgufTensors, name: str) -> list[float] | None:
    name += ".weight"
    # No head has as many pairs as the slice keeps, so a huge tensor is refused without a copy.
    return dense(tensors[name][:1024]).tolist() if name in tensors else None
