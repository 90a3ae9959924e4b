"""Llama and the families closest to it, and the config keys that most others share with them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from kvext.checks import ceil_div
from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.layers.attention import Attention, check_head_dim
from kvext.nn.layers.experts import Experts
from kvext.nn.layers.layer import FeedForward, Layer
from kvext.nn.layers.mlp import Mlp
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

MOST_LAYERS = 4096
_MOST_EXPERTS = 4096
_HAS_WINDOW = {"full_attention": False, "sliding_attention": True}
_BIASED_BY_FLAG = {
    "attention_bias": ["qkv", "attention_out"],
    "mlp_bias": ["up", "down"],
    "lm_head_bias": ["head"],
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def read_attention(
    config: Settings,
    *,
    n_kv_heads: int = 0,
    head_dim: int = 0,
    window: int = 0,
    read_rope: Callable[[Settings, int], rope.Rope] = rope.read_rope,
) -> Attention:
    """Read Llama's keys for attention.

    `n_kv_heads` and `head_dim` are the family's defaults. With 0, they follow from other keys.
    """
    hidden_size = config.size("hidden_size")
    n_heads = config.size("num_attention_heads")
    head_dim = check_head_dim(config.size("head_dim", head_dim or ceil_div(hidden_size, n_heads)))
    if "num_key_value_heads" in config.nulls or not n_kv_heads:
        n_kv_heads = n_heads
    return Attention(
        n_heads=n_heads,
        n_kv_heads=config.size("num_key_value_heads", n_kv_heads),
        head_dim=head_dim,
        rope=read_rope(config, head_dim),
        rule=AttentionRule(head_dim**-0.5, window),
    )


def read_mlp(config: Settings, size_key: str = "intermediate_size") -> Mlp:
    return Mlp(config.size(size_key), config.choice("hidden_act", "silu", {"silu": "gated_silu"}))


def read_experts(config: Settings, mlp: Mlp, routing: str) -> Experts:
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    n_experts = config.size(key, high=_MOST_EXPERTS)
    return Experts(mlp, n_experts, config.size("num_experts_per_tok", high=n_experts), routing)


def llama_like(
    config: Settings, attention: Attention, feed_forward: FeedForward, eps: float = 1e-6
) -> Architecture:
    """Return a model whose layers are all alike. `eps` is the family's default for its norms."""
    n_layers = config.size("num_hidden_layers", high=MOST_LAYERS)
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        context_length=rope.context_length(config),
        layers=(Layer(attention, feed_forward),) * n_layers,
        base_attention=attention,
        base_feed_forward=feed_forward,
        norm_eps=config.number("rms_norm_eps", eps),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def biases(config: Settings, *flags: str) -> frozenset[str]:
    """Return the keys of the matrices to which those flags of the config give a bias."""
    chosen = (flag for flag in flags if config.flag(flag, False))
    return frozenset(key for flag in chosen for key in _BIASED_BY_FLAG[flag])


def sliding_window(config: Settings, default: int = 0) -> int:
    return 0 if "sliding_window" in config.nulls else config.size("sliding_window", default)


def layer_types(
    config: Settings, n_layers: int, known: Mapping[str, bool], by_default: Callable[[int], bool]
) -> list[bool]:
    """Look each entry of `layer_types` up in `known`. Without that key, ask `by_default(index)`."""
    if "layer_types" not in config:
        return list(map(by_default, range(n_layers)))
    kinds = config.items("layer_types", n_layers)
    return [kinds.choice(index, None, known) for index in kinds.values]


def with_windows(
    config: Settings, base: Architecture, by_default: Callable[[int], bool] = lambda _: True
) -> Architecture:
    """Give a window to the layers that `layer_types` names, or else that `by_default` picks."""
    has_window = layer_types(config, base.n_layers, _HAS_WINDOW, by_default)
    window = sliding_window(config, 4096)
    return base.with_attention(lambda i, each: each.with_window(window) if has_window[i] else each)


def llama(config: Settings) -> Architecture:
    base = llama_like(config, read_attention(config), read_mlp(config))
    return replace(base, biased=biases(config, "attention_bias", "mlp_bias"))


def mistral(config: Settings) -> Architecture:
    base = llama_like(config, read_attention(config, n_kv_heads=8), read_mlp(config))
    return with_windows(config, base)


def ministral3(config: Settings) -> Architecture:
    config = rope.with_default_settings(config, _MINISTRAL3_ROPE)
    attention = read_attention(config, n_kv_heads=8, head_dim=128, window=sliding_window(config))
    attention = replace(attention, query_scale=rope.read_query_scale(config, attention.head_dim))
    return llama_like(config, attention, read_mlp(config), eps=1e-5)


def mixtral(config: Settings) -> Architecture:
    config = config.with_defaults(num_experts=8, num_experts_per_tok=2)
    read_rope = partial(rope.read_rope, theta=1e6)
    window = sliding_window(config)
    attention = read_attention(config, n_kv_heads=8, window=window, read_rope=read_rope)
    experts = read_experts(config, read_mlp(config), "softmax_of_chosen")
    return llama_like(config, attention, experts, eps=1e-5)


def smollm3(config: Settings) -> Architecture:
    config = config.with_defaults(tie_word_embeddings=True)
    attention = read_attention(config, n_kv_heads=4, read_rope=partial(rope.read_rope, theta=2e6))
    base = llama_like(config, attention, read_mlp(config))
    interval = config.size("no_rope_layer_interval", 4)
    has_rope = [(index + 1) % interval > 0 for index in range(base.n_layers)]
    if "no_rope_layers" in config:  # despite its name, 1 is a layer with rope
        listed = config.items("no_rope_layers", base.n_layers)
        has_rope = [listed.size(key, low=0, high=1) == 1 for key in listed.values]
    if "sliding_window" in config:
        uses_window = config.flag("use_sliding_window", False)
        base = with_windows(config, base, lambda index: uses_window and not has_rope[index])
    base = base.with_attention(
        lambda i, each: each if has_rope[i] else replace(each, rope=rope.NONE)
    )
    return replace(base, biased=biases(config, "attention_bias", "mlp_bias"))
