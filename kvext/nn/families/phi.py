"""The Phi-3 line, whose long-context models switch rope factors at a threshold."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kvext.checks import ceil_div
from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import (
    MOST_LAYERS,
    biases,
    llama_like,
    read_attention,
    read_mlp,
    sliding_window,
)
from kvext.nn.layers.attention import Attention, check_head_dim
from kvext.nn.layers.experts import Experts
from kvext.nn.layers.layer import Layer
from kvext.nn.layers.mlp import Mlp
from kvext.nn.names import FUSED_NAMES, LAYER, TensorNames
from kvext.ops.backend import AttentionRule, BlockSparsity
from kvext.settings import Settings

# Gives the magnitude of cos and sin in the short regime and in the long one. Its arguments are the
# rope's settings, the ratio of the context's length to the threshold, and the threshold.
Magnitudes = Callable[[Settings, float, int], tuple[float, float]]

_THRESHOLD = "original_max_position_embeddings"
_SMALL_NAMES = TensorNames(
    final_norm="model.final_layernorm",
    qkv=(LAYER + "self_attn.query_key_value",),
    attention_out=LAYER + "self_attn.dense",
    up=(LAYER + "mlp.up_proj",),
    grouped_qkv=True,
    interleaved_gates=True,
)
# Phi-3-small's vocabulary is padded with ids that were never trained.
_SMALL_UNUSED = (100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352))
SMALL_END_OF_TURN = 100266


def _magnitude(ratio: float, threshold: int) -> float:
    return math.sqrt(1 + math.log(ratio) / math.log(threshold)) if ratio > 1 else 1.0


def _scalings(
    config: Settings, magnitudes: Magnitudes, default_threshold: int, *old_names: str
) -> dict[str, rope.Scaling]:
    """Return the usual rope scalings, and longrope under its own name and its older ones."""

    def longrope(settings: Settings, periods: Tensor) -> rope.Rope:
        in_settings = settings.size(_THRESHOLD, default_threshold, low=2)
        threshold = config.size(_THRESHOLD, in_settings, low=2)
        ratio = config.size("max_position_embeddings") / threshold
        return rope.longrope(settings, periods, threshold, magnitudes(settings, ratio, threshold))

    return rope.SCALINGS | dict.fromkeys(["longrope", *old_names], longrope)


def _phi3_rope(config: Settings, head_dim: int) -> rope.Rope:
    def magnitudes(settings: Settings, ratio: float, threshold: int) -> tuple[float, float]:
        derived = _magnitude(settings.number("factor", ratio), threshold)
        magnitude = settings.number("attention_factor", derived)
        return magnitude, magnitude

    # The first releases called longrope "yarn".
    old_names = ["su", "yarn"] if "short_factor" in rope.rope_settings(config) else ["su"]
    scalings = _scalings(config, magnitudes, 4096, *old_names)
    return rope.read_rope(config, head_dim, 1e4, scalings, share=1.0)


def phi3(config: Settings) -> Architecture:
    attention = read_attention(config, window=sliding_window(config), read_rope=_phi3_rope)
    base = llama_like(config, attention, read_mlp(config), eps=1e-5)
    return replace(base, hub_names=FUSED_NAMES)


def _moe_rope(config: Settings, head_dim: int) -> rope.Rope:
    def magnitudes(settings: Settings, ratio: float, threshold: int) -> tuple[float, float]:
        return settings.number("short_mscale"), settings.number("long_mscale")

    settings = rope.rope_settings(config)
    if _THRESHOLD in settings:  # In this family alone, it wins over the top-level key.
        config = config.with_values(**{_THRESHOLD: settings.values[_THRESHOLD]})
    found = rope.read_rope(config, head_dim, 1e6, _scalings(config, magnitudes, 4096, "su"))
    is_plain = settings.text("rope_type", settings.text("type", "default")) == "default"
    if is_plain or found.threshold is not None or not isinstance(found, rope.FrequencyRope):
        return found
    # Under any other scaling too, this family's magnitude changes at the threshold.
    return replace(
        found,
        threshold=settings.size(_THRESHOLD, low=2),
        frequencies=found.frequencies.repeat(2, 0),
        magnitudes=magnitudes(settings, 1, 1),
    )


def phimoe(config: Settings) -> Architecture:
    window = sliding_window(config)
    attention = read_attention(config, n_kv_heads=8, window=window, read_rope=_moe_rope)
    experts = Experts(
        read_mlp(config),
        n_experts=config.size("num_local_experts", 16, low=2),
        n_chosen=config.size("num_experts_per_tok", 2, low=2, high=2),
        routing="sparse_mixer",
        jitter=config.number("router_jitter_noise", 0.01, low=0),
    )
    return replace(
        llama_like(config, attention, experts, eps=1e-5),
        biased=biases(config, "attention_bias", "lm_head_bias"),
        layer_norm=True,
    )


def _small_rope(config: Settings, head_dim: int) -> rope.Rope:
    def magnitudes(settings: Settings, ratio: float, threshold: int) -> tuple[float, float]:
        short, long = (settings.number(f"{x}_mscale", 0.0, -math.inf) for x in ("short", "long"))
        return short if short > 0 else 1.0, long if long > 0 else _magnitude(ratio, threshold)

    def plain(settings: Settings, periods: Tensor) -> rope.Rope:
        return rope.plain(settings, periods / config.number("rope_position_scale", 1.0))

    scalings = _scalings(config, magnitudes, 8192, "su") | {"default": plain}
    return rope.read_rope(config, head_dim, 1e6, scalings, theta_key="rope_embedding_base")


def _small_attention(config: Settings) -> Attention:
    n_heads = config.size("num_attention_heads")
    head_dim = check_head_dim(ceil_div(config.size("hidden_size"), n_heads))
    scale = head_dim**-0.5
    if config.flag("mup_use_scaling", True):
        scale = config.number("mup_attn_multiplier", 1.0) / head_dim
    n_kv_heads = config.size("num_key_value_heads", 8)
    own_rope = _small_rope(config, head_dim)
    return Attention(n_heads, n_kv_heads, head_dim, own_rope, AttentionRule(scale))


def _small_layers(config: Settings, dense: Attention, mlp: Mlp) -> tuple[Layer, ...]:
    """Return Phi-3-small's layers. Their attention is block-sparse, except in every n-th."""
    stride = config.size("blocksparse_vert_stride", 8)
    are_heads_alike = config.flag("blocksparse_homo_head_pattern", False)
    sparsity = BlockSparsity(
        block_size=config.size("blocksparse_block_size", 64),
        local_blocks=config.size("blocksparse_num_local_blocks", 16),
        stride=stride,
        head_step=0 if are_heads_alike else max(1, stride // dense.n_heads),
    )
    sparse = replace(dense, rule=dense.rule._replace(sparsity=sparsity))
    key = "dense_attention_every_n_layers"
    period = 0 if key in config.nulls else config.size(key, 2, low=0)
    return tuple(
        Layer(dense if period and depth % period == 0 else sparse, mlp)
        for depth in range(1, config.size("num_hidden_layers", high=MOST_LAYERS) + 1)
    )


def phi3small(config: Settings) -> Architecture:
    attention = _small_attention(config)
    activation = config.choice("hidden_act", "gegelu", {"gegelu": "gegelu"})
    limit = math.inf if "gegelu_limit" in config.nulls else config.number("gegelu_limit", 20.0)
    mlp = Mlp(config.size("ff_intermediate_size"), activation, limit)
    vocab_size = config.size("vocab_size")
    return Architecture(
        vocab_size=vocab_size,
        hidden_size=config.size("hidden_size"),
        context_length=config.size("max_position_embeddings"),
        layers=_small_layers(config, attention, mlp),
        base_attention=attention,
        base_feed_forward=mlp,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=True,
        hub_names=_SMALL_NAMES,
        # The released configs say attention_bias=false, and the weights have biases all the same.
        biased=frozenset({"qkv", "attention_out", "up", "down"}),
        layer_norm=True,
        embedding_scale=config.number("mup_embedding_multiplier", 10.0),
        logit_scale=1 / config.number("mup_width_multiplier", 8.0),
        unused_ids=tuple(token for token in _SMALL_UNUSED if token < vocab_size),
    )
