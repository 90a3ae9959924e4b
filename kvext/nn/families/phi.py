"""The Phi-3 line, whose long-context models switch rope factors at a threshold."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kvext.nn import rope
from kvext.nn.architecture import LAYER, Architecture, Layout, Routing, check_head_dim
from kvext.nn.families.llama import MOST_LAYERS, biases, llama_like, sliding_window
from kvext.ops.backend import AttentionRule, BlockSparsity
from kvext.settings import Settings

# From the rope settings, the context's length over the threshold, and the threshold.
Magnitudes = Callable[[Settings, float, int], tuple[float, float]]

_THRESHOLD = "original_max_position_embeddings"
# Phi-3-small's vocabulary is padded with ids that were never trained.
_SMALL_UNUSED = (100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352))
SMALL_END_OF_TURN = 100266


def _magnitude(stretch: float, threshold: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(threshold)) if stretch > 1 else 1.0


def _scalings(
    config: Settings, magnitudes: Magnitudes, threshold: int, *old_names: str
) -> dict[str, rope.Scaling]:
    """`threshold` is the family's default."""

    def longrope(settings: Settings, periods: Tensor) -> rope.Rope:
        longest = config.size(_THRESHOLD, settings.size(_THRESHOLD, threshold, low=2), low=2)
        stretch = config.size("max_position_embeddings") / longest
        return rope.longrope(settings, periods, longest, magnitudes(settings, stretch, longest))

    return rope.SCALINGS | dict.fromkeys(["longrope", *old_names], longrope)


def phi3(config: Settings) -> Architecture:
    def magnitudes(settings: Settings, stretch: float, threshold: int) -> tuple[float, float]:
        derived = _magnitude(settings.number("factor", stretch), threshold)
        return (settings.number("attention_factor", derived),) * 2

    def read_rope(config: Settings, head_dim: int) -> rope.Rope:
        # The first releases called longrope "yarn".
        old_names = ["su", "yarn"] if "short_factor" in rope.rope_settings(config) else ["su"]
        scalings = _scalings(config, magnitudes, 4096, *old_names)
        return rope.read_rope(config, rope.rotary_dim(config, head_dim), 1e4, scalings)

    return replace(
        llama_like(config, eps=1e-5, window=sliding_window(config), read_rope=read_rope),
        layout=Layout(qkv=(LAYER + "self_attn.qkv_proj",), up=(LAYER + "mlp.gate_up_proj",)),
    )


def phimoe(config: Settings) -> Architecture:
    def magnitudes(settings: Settings, stretch: float, threshold: int) -> tuple[float, float]:
        return settings.number("short_mscale"), settings.number("long_mscale")

    def read_rope(config: Settings, head_dim: int) -> rope.Rope:
        found = rope.read_rope(config, head_dim, 1e6, _scalings(config, magnitudes, 4096, "su"))
        settings = rope.rope_settings(config)
        is_plain = settings.text("rope_type", settings.text("type", "default")) == "default"
        if is_plain or found.threshold is not None or not isinstance(found, rope.FrequencyRope):
            return found
        # Under any other scaling too, its magnitude changes at the threshold.
        return replace(
            found,
            threshold=settings.size(_THRESHOLD, low=2),
            frequencies=found.frequencies.repeat(2, 0),
            magnitudes=magnitudes(settings, 1, 1),
        )

    routing = Routing(
        config.size("num_local_experts", 16, low=2),
        config.size("num_experts_per_tok", 2, low=2, high=2),
        config.size("intermediate_size"),
        "sparse_mixer",
        config.number("router_jitter_noise", 0.01, low=0),
    )
    return replace(
        llama_like(
            config, eps=1e-5, n_kv_heads=8, window=sliding_window(config), read_rope=read_rope
        ),
        biased=biases(config, "attention_bias", "lm_head_bias"),
        layer_norm=True,
        routing=routing,
    )


def _small_rope(config: Settings, head_dim: int) -> rope.Rope:
    def magnitudes(settings: Settings, stretch: float, threshold: int) -> tuple[float, float]:
        short, long = (settings.number(f"{x}_mscale", 0.0, -math.inf) for x in ("short", "long"))
        return short if short > 0 else 1.0, long if long > 0 else _magnitude(stretch, threshold)

    def plain(settings: Settings, periods: Tensor) -> rope.Rope:
        return rope.plain(settings, periods / config.number("rope_position_scale", 1.0))

    scalings = _scalings(config, magnitudes, 8192, "su") | {"default": plain}
    return rope.read_rope(config, head_dim, 1e6, scalings, theta_key="rope_embedding_base")


def _small_attention(config: Settings, n_heads: int, head_dim: int) -> tuple[AttentionRule, ...]:
    scale = head_dim**-0.5
    if config.flag("mup_use_scaling", True):
        scale = config.number("mup_attn_multiplier", 1.0) / head_dim
    stride = config.size("blocksparse_vert_stride", 8)
    sparsity = BlockSparsity(
        block_size=config.size("blocksparse_block_size", 64),
        local_blocks=config.size("blocksparse_num_local_blocks", 16),
        stride=stride,
        head_step=0
        if config.flag("blocksparse_homo_head_pattern", False)
        else max(1, stride // n_heads),
    )
    key = "dense_attention_every_n_layers"
    period = 0 if key in config.nulls else config.size(key, 2, low=0)
    return tuple(
        AttentionRule(scale, 0, None if period and depth % period == 0 else sparsity)
        for depth in range(1, config.size("num_hidden_layers", high=MOST_LAYERS) + 1)
    )


def phi3small(config: Settings) -> Architecture:
    hidden_size, n_heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim, vocab_size = check_head_dim(-(-hidden_size // n_heads)), config.size("vocab_size")
    unlimited = "gegelu_limit" in config.nulls
    return Architecture(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        mlp_size=config.size("ff_intermediate_size"),
        n_heads=n_heads,
        n_kv_heads=config.size("num_key_value_heads", 8),
        head_dim=head_dim,
        context_length=config.size("max_position_embeddings"),
        attention=_small_attention(config, n_heads, head_dim),
        rope=_small_rope(config, head_dim),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=True,
        layout=Layout(
            final_norm="model.final_layernorm",
            qkv=(LAYER + "self_attn.query_key_value",),
            attention_out=LAYER + "self_attn.dense",
            up=(LAYER + "mlp.up_proj",),
            grouped_qkv=True,
            interleaved_gates=True,
        ),
        # The released configs say attention_bias=false, and the weights have biases all the same.
        biased=frozenset({"qkv", "attention_out", "mlp"}),
        layer_norm=True,
        activation=config.choice("hidden_act", "gegelu", {"gegelu": "gegelu"}),
        activation_limit=math.inf if unlimited else config.number("gegelu_limit", 20.0),
        embedding_scale=config.number("mup_embedding_multiplier", 10.0),
        logit_scale=1 / config.number("mup_width_multiplier", 8.0),
        unused_ids=tuple(token for token in _SMALL_UNUSED if token < vocab_size),
    )
