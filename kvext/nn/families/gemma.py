"""Gemma 2, and the language models of Gemma 3 and 4. All mix local and global layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import biases, layer_types, llama_like, read_attention, sliding_window
from kvext.nn.layers.attention import Attention
from kvext.nn.layers.layer import Layer
from kvext.nn.layers.layer_inputs import LayerInputs
from kvext.nn.layers.mlp import Mlp
from kvext.nn.names import LAYER, TensorNames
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
GEMMA2_DEFAULTS: dict[str, Any] = _SHARED | {
    "vocab_size": 256000,
    "num_hidden_layers": 26,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
GEMMA3_DEFAULTS: dict[str, Any] = _SHARED | {"vocab_size": 262208, "num_hidden_layers": 26}
GEMMA4_DEFAULTS: dict[str, Any] = _SHARED | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
}
GEMMA4_UNIFIED_DEFAULTS: dict[str, Any] = GEMMA4_DEFAULTS | {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}
_BIDIRECTIONAL = "use_bidirectional_attention"
_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"
_GEMMA4_ROPES = {_GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_ACTIVATIONS = dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], "gated_gelu")
_NAMES = TensorNames(mlp_norm=LAYER + "pre_feedforward_layernorm")


def _rope_config(config: Settings, is_local: bool) -> Settings:
    """Return the rope's keys as a model with only that kind of layer would have them."""
    by_kind = config.section("rope_parameters")
    rope.warn_of_unknown_keys(by_kind, {_LOCAL, _GLOBAL})
    parameters = by_kind.section(_LOCAL if is_local else _GLOBAL).values
    if is_local:
        theta = config.number("rope_local_base_freq", 1e4)
    else:
        theta = config.number("rope_theta", 1e6)
        parameters = parameters | config.section("rope_scaling").values
    values = {
        "rope_parameters": parameters,
        "rope_theta": theta,
        "partial_rotary_factor": config.values.get("partial_rotary_factor"),
        "max_position_embeddings": config.size("max_position_embeddings"),
    }
    return Settings(values, config.origin)


def _rope(config: Settings, head_dim: int, is_local: bool = True) -> rope.Rope:
    return rope.read_rope(_rope_config(config, is_local), head_dim)


def _mlp(config: Settings) -> Mlp:
    activation = config.choice("hidden_activation", "gelu_pytorch_tanh", _ACTIVATIONS)
    return Mlp(config.size("intermediate_size"), activation)


def _base(config: Settings, read_rope: Callable[[Settings, int], rope.Rope]) -> Architecture:
    """Return a model whose layers are all local, with the keys that all generations share."""
    if _BIDIRECTIONAL in config and config.values[_BIDIRECTIONAL] not in (False, "vision"):
        raise config.error(f"{_BIDIRECTIONAL} is set, but kvext's attention is causal")
    window = sliding_window(config, 4096)
    # A null key counts as absent here, as for the rest of this family.
    no_nulls = Settings(config.values, config.origin)
    local = read_attention(no_nulls, n_kv_heads=4, head_dim=256, window=window, read_rope=read_rope)
    base = llama_like(config, local, _mlp(config))
    return replace(
        base,
        hub_names=_NAMES,
        biased=biases(config, "attention_bias"),
        embedding_scale=base.hidden_size**0.5,
        scales_appended=False,
        logit_cap=config.number("final_logit_softcapping", 0.0, low=0),
    )


def _base_with_two_ropes(config: Settings) -> Architecture:
    """Return `_base` for Gemma 3 or 4, whose local and global layers have a rope each."""
    if "attn_logit_softcapping" in config:
        raise config.error("attn_logit_softcapping is set, but only Gemma 2 caps its scores")
    base = _base(config, _rope)
    return replace(
        base,
        base_attention=replace(base.base_attention, has_qk_norms=True),
        context_length=rope.context_length(_rope_config(config, is_local=False)),
    )


def _local_layers(config: Settings, n_layers: int, period: int) -> list[bool]:
    """Return whether each layer is local. By default, the last of each `period` is global."""
    is_local = {_GLOBAL: False, _LOCAL: True}
    return layer_types(config, n_layers, is_local, lambda index: (index + 1) % period > 0)


def _with_layers(
    config: Settings, base: Architecture, global_rope: rope.Rope, period: int
) -> Architecture:
    """Give `base` the layers of Gemma 2 or 3. By default, the last of each `period` is global."""
    rule = base.base_attention.rule._replace(
        scale=config.number("query_pre_attn_scalar", 256.0) ** -0.5,
        score_cap=config.number("attn_logit_softcapping", 0.0, low=0),
    )
    local = replace(base.base_attention, rule=rule)
    full = replace(local.with_window(0), rope=global_rope)
    layers = tuple(
        Layer(local if is_local else full, base.base_feed_forward, has_post_norms=True)
        for is_local in _local_layers(config, base.n_layers, period)
    )
    return replace(base, layers=layers, hub_names=replace(_NAMES, norm_offset=1.0))


def gemma2(config: Settings) -> Architecture:
    config = config.with_defaults(**GEMMA2_DEFAULTS)
    base = _base(config, rope.read_rope)
    return _with_layers(config, base, base.rope, period=2)


def gemma3(config: Settings) -> Architecture:
    config = config.with_defaults(**GEMMA3_DEFAULTS)
    base = _base_with_two_ropes(config)
    base = replace(base, base_attention=replace(base.base_attention, sees_whole_images=True))
    global_rope = _rope(config, base.base_attention.head_dim, is_local=False)
    return _with_layers(config, base, global_rope, config.size("sliding_window_pattern", 6))


def _gemma4_kv_shape(
    config: Settings, base: Attention, index: int, is_local: bool
) -> tuple[int, int]:
    """Return a layer's number of KV heads, and its head size."""
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        keys = [key for key in layers.values if key.lstrip("0") == str(index).lstrip("0")]
        own = layers.section(keys[0] if keys else "")
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.error(f"it sets {min(others):.40}, which kvext cannot vary by layer")
        return own.size("num_key_value_heads", base.n_kv_heads), own.size("head_dim", base.head_dim)
    if is_local:
        return base.n_kv_heads, base.head_dim
    n_kv_heads = base.n_kv_heads
    if config.flag("attention_k_eq_v", False):
        n_kv_heads = config.size("num_global_key_value_heads", n_kv_heads)
    return n_kv_heads, config.size("global_head_dim", 512)


def _gemma4_attentions(config: Settings, base: Attention, n_layers: int) -> list[Attention]:
    """Return each layer's attention. The last few read the K/V of an earlier one of their kind."""
    are_local = _local_layers(config, n_layers, 6)
    are_local[-1] = False  # whatever the config says, as in transformers
    n_with_kv = n_layers - config.size("num_kv_shared_layers", 0, low=0, high=n_layers)
    ropes = {(base.head_dim, True): base.rope}  # by head size, and whether the layer is local
    last_with_kv: dict[bool, int] = {}  # by whether the layer is local
    has_bidirectional_images = config.values.get(_BIDIRECTIONAL) == "vision"
    attentions: list[Attention] = []
    for index, is_local in enumerate(are_local):
        n_kv_heads, head_dim = _gemma4_kv_shape(config, base, index, is_local)
        rule = AttentionRule(1.0, base.rule.window if is_local else 0)
        attention = replace(
            base,
            n_kv_heads=n_kv_heads,
            head_dim=head_dim,
            rule=rule,
            has_value_norm=True,
            sees_whole_images=has_bidirectional_images and is_local,
        )
        if (head_dim, is_local) not in ropes:
            ropes[head_dim, is_local] = _rope(config, head_dim, is_local)
        attention = replace(attention, rope=ropes[head_dim, is_local])
        source = last_with_kv.get(is_local)
        if index < n_with_kv:
            last_with_kv[is_local] = index
            has_keys_as_values = config.flag("attention_k_eq_v", False) and not is_local
            attentions.append(replace(attention, has_keys_as_values=has_keys_as_values))
        elif source is not None and attentions[source].cache == attention.cache:
            attentions.append(replace(attention, kv_source=source))
        else:
            raise config.error(
                f"layer {index} shares K/V, but no earlier layer of its kind has any"
            )
    return attentions


def gemma4(config: Settings) -> Architecture:
    config = rope.with_default_settings(config.with_defaults(**GEMMA4_DEFAULTS), _GEMMA4_ROPES)
    if config.flag("enable_moe_block", False):
        raise config.error("enable_moe_block is true, but kvext lacks Gemma 4's experts")
    base = _base_with_two_ropes(config)
    mlp = _mlp(config)
    is_doubled = config.flag("use_double_wide_mlp", False)
    mlp_without_kv = replace(mlp, size=2 * mlp.size) if is_doubled else mlp
    inputs = None
    if input_size := config.size("hidden_size_per_layer_input", 256, low=0):
        config.size("vocab_size_per_layer_input", 262144, low=base.vocab_size)  # only a check
        pad_id = config.size("pad_token_id", 0, low=0, high=base.vocab_size - 1)
        inputs = LayerInputs(base.n_layers, input_size, mlp.activation, pad_id)
    layers = tuple(
        Layer(
            attention,
            mlp if attention.kv_source is None else mlp_without_kv,
            has_post_norms=True,
            inputs=inputs,
            has_scale=True,
        )
        for attention in _gemma4_attentions(config, base.base_attention, base.n_layers)
    )
    return replace(base, layers=layers)


def gemma4_unified(config: Settings) -> Architecture:
    config = config.with_defaults(use_bidirectional_attention="vision")
    return gemma4(config.with_defaults(**GEMMA4_UNIFIED_DEFAULTS))
