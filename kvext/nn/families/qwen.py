"""Qwen2 (and 2.5), and Qwen3 and Qwen3.5 with or without experts."""

from dataclasses import replace

from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import (
    biases,
    layer_types,
    llama_like,
    read_attention,
    read_experts,
    read_mlp,
    sliding_window,
    with_windows,
)
from kvext.nn.layers.convolution import TAPS
from kvext.nn.layers.delta_rule import MOST_KEY_DIM, DeltaRule
from kvext.nn.layers.layer import FeedForward, Layer
from kvext.nn.names import LAYER, TensorNames
from kvext.settings import Settings

_EXPERT = LAYER + "mlp.experts.{expert}."
_MOE_NAMES = TensorNames(
    router=LAYER + "mlp.gate",
    expert_up=(_EXPERT + "gate_proj", _EXPERT + "up_proj"),
    expert_down=_EXPERT + "down_proj",
)
_QWEN3_5_NAMES = replace(
    _MOE_NAMES,
    recurrent_in=tuple(f"{LAYER}linear_attn.in_proj_{x}" for x in ("qkv", "z", "b", "a")),
    recurrent_out=LAYER + "linear_attn.out_proj",
    convolution=LAYER + "linear_attn.conv1d",
    norm_offset=1.0,
)


def _with_windows(config: Settings, base: Architecture) -> Architecture:
    if not config.flag("use_sliding_window", False):
        return base
    first = config.size("max_window_layers", 28, low=0)
    return with_windows(config, base, lambda index: index >= first)


def qwen2(config: Settings) -> Architecture:
    base = llama_like(config, read_attention(config, n_kv_heads=32), read_mlp(config))
    return replace(_with_windows(config, base), biased=frozenset({"qkv"}))


def qwen3(config: Settings) -> Architecture:
    attention = replace(read_attention(config, n_kv_heads=32, head_dim=128), has_qk_norms=True)
    base = llama_like(config, attention, read_mlp(config))
    return replace(_with_windows(config, base), biased=biases(config, "attention_bias"))


def qwen3_moe(config: Settings) -> Architecture:
    config = config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    window = sliding_window(config, 4096) if config.flag("use_sliding_window", False) else 0
    attention = replace(read_attention(config, n_kv_heads=4, window=window), has_qk_norms=True)
    routing = "softmax_of_chosen" if config.flag("norm_topk_prob", False) else "softmax"
    experts = read_experts(config, read_mlp(config, "moe_intermediate_size"), routing)
    mlp = read_mlp(config)
    base = llama_like(config, attention, experts)
    interval = config.size("decoder_sparse_step", 1)
    listed = config.ids("mlp_only_layers")
    are_dense = [(index + 1) % interval > 0 or index in listed for index in range(base.n_layers)]
    return replace(
        base,
        layers=tuple(Layer(attention, mlp if is_dense else experts) for is_dense in are_dense),
        hub_names=_MOE_NAMES,
        biased=biases(config, "attention_bias"),
    )


def _qwen3_5_rope(config: Settings, head_dim: int) -> rope.Rope:
    """Read its multimodal rope as a plain one: for text, a position's three parts are equal."""
    return rope.read_rope(config, head_dim, share=0.25)


def _grid_pairs(config: Settings) -> tuple[int, int]:
    settings = rope.rope_settings(config).with_defaults(mrope_section=[11, 11, 10])
    sections = settings.items("mrope_section", 3)
    _, by_row, by_column = (sections.size(key, low=0) for key in sections.values)
    return by_row, by_column


def _qwen3_5(config: Settings, feed_forward: FeedForward, n_kv_heads: int) -> Architecture:
    attention = read_attention(config, n_kv_heads=n_kv_heads, head_dim=256, read_rope=_qwen3_5_rope)
    attention = replace(attention, has_qk_norms=True, has_gate=True)
    delta_rule = DeltaRule(
        n_key_heads=config.size("linear_num_key_heads", 16),
        n_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128, high=MOST_KEY_DIM),
        value_dim=config.size("linear_value_head_dim", 128),
        convolution_length=config.size("linear_conv_kernel_dim", 4, high=TAPS),
    )
    if delta_rule.n_heads % delta_rule.n_key_heads:
        raise config.error("linear_num_value_heads must be a multiple of linear_num_key_heads")
    base = llama_like(config, attention, feed_forward)
    interval = config.size("full_attention_interval", 4)
    kinds = {"full_attention": True, "linear_attention": False}
    attends = layer_types(config, base.n_layers, kinds, lambda index: (index + 1) % interval == 0)
    return replace(
        base,
        layers=tuple(Layer(attention if does else delta_rule, feed_forward) for does in attends),
        hub_names=_QWEN3_5_NAMES,
        grid_pairs=_grid_pairs(config),
        biased=biases(config, "attention_bias"),
    )


def qwen3_5(config: Settings) -> Architecture:
    return _qwen3_5(config, read_mlp(config), n_kv_heads=4)


def qwen3_5_moe(config: Settings) -> Architecture:
    config = config.with_defaults(
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    )
    experts = read_experts(config, read_mlp(config, "moe_intermediate_size"), "softmax_of_chosen")
    shared = read_mlp(config, "shared_expert_intermediate_size")
    return _qwen3_5(config, replace(experts, shared=shared), n_kv_heads=2)
