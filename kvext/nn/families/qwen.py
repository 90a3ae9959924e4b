"""Qwen2 (and 2.5), Qwen3 with or without experts, and Qwen3.5."""

from dataclasses import replace

from kvext.nn import rope
from kvext.nn.architecture import LAYER, QK_NORMS, Architecture, Layout
from kvext.nn.families.llama import (
    biases,
    layer_types,
    llama_like,
    routing,
    sliding_window,
    with_windows,
)
from kvext.nn.layers.delta_rule import MOST_KEY_DIM, DeltaRule
from kvext.nn.layers.recurrent import TAPS
from kvext.settings import Settings

_EXPERT, _LINEAR = LAYER + "mlp.experts.{expert}.", LAYER + "linear_attn."


def _with_windows(config: Settings, base: Architecture) -> Architecture:
    if not config.flag("use_sliding_window", False):
        return base
    first = config.size("max_window_layers", 28, low=0)
    return with_windows(config, base, lambda index: index >= first)


def qwen2(config: Settings) -> Architecture:
    base = replace(llama_like(config, n_kv_heads=32), biased=frozenset({"qkv"}))
    return _with_windows(config, base)


def qwen3(config: Settings) -> Architecture:
    base = replace(
        llama_like(config, n_kv_heads=32, head_dim=128),
        biased=biases(config, "attention_bias"),
        layout=Layout(qk_norms=QK_NORMS),
    )
    return _with_windows(config, base)


def qwen3_moe(config: Settings) -> Architecture:
    config = config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    window = sliding_window(config, 4096) if config.flag("use_sliding_window", False) else 0
    base, step = (
        llama_like(config, n_kv_heads=4, window=window),
        config.size("decoder_sparse_step", 1),
    )
    dense = {i for i in range(base.n_layers) if (i + 1) % step}.union(config.ids("mlp_only_layers"))
    kind = "softmax_of_chosen" if config.flag("norm_topk_prob", False) else "softmax"
    return replace(
        base,
        biased=biases(config, "attention_bias"),
        layout=Layout(
            qk_norms=QK_NORMS,
            router=LAYER + "mlp.gate",
            expert_up=(_EXPERT + "gate_proj", _EXPERT + "up_proj"),
            expert_down=_EXPERT + "down_proj",
        ),
        routing=routing(config, kind, "moe_intermediate_size"),
        other_layers=dict.fromkeys(dense, base.layers[0]),
    )


def qwen3_5(config: Settings) -> Architecture:
    def read_rope(config: Settings, head_dim: int) -> rope.Rope:
        """Its three kinds of position are all the same for text."""
        return rope.read_rope(config, rope.rotary_dim(config, head_dim, 0.25))

    base = llama_like(config, n_kv_heads=4, head_dim=256, read_rope=read_rope)
    rule = DeltaRule(
        n_key_heads=config.size("linear_num_key_heads", 16),
        n_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128, high=MOST_KEY_DIM),
        value_dim=config.size("linear_value_head_dim", 128),
        length=config.size("linear_conv_kernel_dim", 4, high=TAPS),
        norm_eps=base.norm_eps,
    )
    if rule.n_heads % rule.n_key_heads:
        raise config.error("linear_num_value_heads must be a multiple of linear_num_key_heads")
    interval, linear = (
        config.size("full_attention_interval", 4),
        base.layers[0]._replace(recurrent=rule),
    )
    usual = [(index + 1) % interval > 0 for index in range(base.n_layers)]
    are_linear = layer_types(config, {"full_attention": False, "linear_attention": True}, usual)
    return replace(
        base,
        biased=biases(config, "attention_bias"),
        layout=Layout(
            qk_norms=QK_NORMS,
            recurrent_in=tuple(f"{_LINEAR}in_proj_{x}" for x in ("qkv", "z", "b", "a")),
            recurrent_out=_LINEAR + "out_proj",
            recurrent_vectors=tuple(
                _LINEAR + x for x in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
            ),
            norm_offset=1.0,
        ),
        has_attention_gate=True,
        other_layers={index: linear for index, is_linear in enumerate(are_linear) if is_linear},
    )
