"""The language models of Gemma 3 and Gemma 4: local and global layers, with a rope for each."""

from dataclasses import replace
from typing import Any

from kvext.nn import rope
from kvext.nn.architecture import (
    LAYER,
    QK_NORMS,
    Architecture,
    Heads,
    LayerKind,
    Layout,
    check_head_dim,
)
from kvext.nn.families.llama import biases, layer_types, llama_like, with_windows
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

# A multimodal config leaves out whatever has its default value.
_SHARED = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
GEMMA3_DEFAULTS: dict[str, Any] = _SHARED | {"vocab_size": 262208, "num_hidden_layers": 26}
GEMMA4_DEFAULTS: dict[str, Any] = _SHARED | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_GEMMA4_ROPES = {_GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_LAYOUT = Layout(
    qk_norms=QK_NORMS,
    mlp_norm=LAYER + "pre_feedforward_layernorm",
    after_norms=(LAYER + "post_attention_layernorm", LAYER + "post_feedforward_layernorm"),
)


def _rope_config(config: Settings, is_local: bool) -> Settings:
    """As a model with only that kind of layer would have it."""
    own = config.section("rope_parameters").section(_LOCAL if is_local else _GLOBAL).values
    own = own if is_local else own | config.section("rope_scaling").values
    theta = (
        config.number("rope_local_base_freq", 1e4) if is_local else config.number("rope_theta", 1e6)
    )
    values = {
        "rope_parameters": own,
        "max_position_embeddings": config.size("max_position_embeddings"),
    }
    return Settings(values | {"rope_theta": theta}, config.origin)


def _rope(config: Settings, is_local: bool, head_dim: int) -> rope.Rope:
    return rope.read_rope(_rope_config(config, is_local), head_dim)


def _base(config: Settings, period: int) -> tuple[Architecture, list[bool]]:
    """And whether each layer is local."""
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.error("use_bidirectional_attention is set, but kvext's attention is causal")
    if "attn_logit_softcapping" in config:
        raise config.error("attn_logit_softcapping is set, which kvext does not implement")
    plain = Settings(config.values | {"hidden_act": None}, config.origin)
    base = llama_like(plain, n_kv_heads=4, head_dim=256, read_rope=lambda *_: rope.NONE)
    usual = [(index + 1) % period > 0 for index in range(base.n_layers)]
    gelus = dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], "gated_gelu")
    base = replace(
        with_windows(config, base, usual.__getitem__),
        layout=_LAYOUT,
        context_length=rope.context_length(_rope_config(config, False)),
        rope=_rope(config, True, base.head_dim),
        biased=biases(config, "attention_bias"),
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", gelus),
        embedding_scale=base.hidden_size**0.5,
        scales_appended=False,
        logit_cap=config.number("final_logit_softcapping", 0.0, low=0),
    )
    return base, layer_types(config, {_GLOBAL: False, _LOCAL: True}, usual)


def gemma3(config: Settings) -> Architecture:
    config = config.with_defaults(**GEMMA3_DEFAULTS)
    base, are_local = _base(config, config.size("sliding_window_pattern", 6))
    scale = config.number("query_pre_attn_scalar", 256.0) ** -0.5
    wide = base.layers[0]._replace(rope=_rope(config, False, base.head_dim))
    return replace(
        base,
        layout=replace(_LAYOUT, norm_offset=1.0),
        attention=tuple(rule._replace(scale=scale) for rule in base.attention),
        other_layers={index: wide for index, is_local in enumerate(are_local) if not is_local},
    )


def _gemma4_heads(config: Settings, base: Architecture, index: int, is_local: bool) -> Heads:
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        keys = [key for key in layers.values if key.lstrip("0") == str(index).lstrip("0")]
        own = layers.section(keys[0] if keys else "")
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.error(f"it sets {min(others):.40}, which kvext cannot vary by layer")
        sizes = (
            own.size("num_key_value_heads", base.n_kv_heads),
            own.size("head_dim", base.head_dim),
        )
    elif is_local:
        sizes = base.n_kv_heads, base.head_dim
    else:
        key = "num_global_key_value_heads" if config.flag("attention_k_eq_v", False) else ""
        sizes = config.size(key, base.n_kv_heads), config.size("global_head_dim", 512)
    return Heads(base.n_heads, sizes[0], check_head_dim(sizes[1]))


def gemma4(config: Settings) -> Architecture:
    config = config.with_defaults(**GEMMA4_DEFAULTS, rope_parameters=_GEMMA4_ROPES)
    if config.flag("enable_moe_block", False):
        raise config.error("enable_moe_block is true, but kvext lacks Gemma 4's experts")
    base, are_local = _base(config, 6)
    are_local[-1] = False  # whatever the config says, as in transformers
    n_own = base.n_layers - config.size("num_kv_shared_layers", 0, low=0, high=base.n_layers)
    ropes, last_own = {(True, base.head_dim): base.rope}, {}
    kinds: dict[int, LayerKind] = {}
    for index, is_local in enumerate(are_local):
        heads = _gemma4_heads(config, base, index, is_local)
        if (key := (is_local, heads.head_dim)) not in ropes:
            ropes[key] = _rope(config, *key)
        kind = LayerKind(heads, ropes[key], base.mlp_size, has_experts=False)
        if index < n_own:
            last_own[is_local] = index
            is_alike = config.flag("attention_k_eq_v", False) and not is_local
            kinds[index] = kind._replace(has_keys_as_values=is_alike)
        elif is_local in last_own and kinds[last_own[is_local]].heads == heads:
            size = base.mlp_size * (1 + config.flag("use_double_wide_mlp", False))
            kinds[index] = kind._replace(reads=last_own[is_local], mlp_size=size)
        else:
            raise config.error(
                f"layer {index} shares K/V, but no earlier layer of its kind has any"
            )
    input_size = config.size("hidden_size_per_layer_input", 256, low=0)
    if input_size:
        config.size("vocab_size_per_layer_input", 262144, low=base.vocab_size)
    input_norms = (LAYER + "post_per_layer_input_norm",) if input_size else ()
    return replace(
        base,
        layout=replace(
            _LAYOUT,
            after_norms=_LAYOUT.after_norms + input_norms,
            layer_scale=LAYER + "layer_scalar",
        ),
        attention=tuple(
            AttentionRule(1.0, rule.window * is_local)
            for rule, is_local in zip(base.attention, are_local, strict=True)
        ),
        has_value_norm=True,
        layer_input_size=input_size,
        layer_input_pad=config.size("pad_token_id", 0, low=0, high=base.vocab_size - 1),
        other_layers=kinds,
    )


def gemma4_unified(config: Settings) -> Architecture:
    return gemma4(
        config.with_defaults(
            hidden_size_per_layer_input=0, sliding_window=1024, max_position_embeddings=262144
        )
    )
