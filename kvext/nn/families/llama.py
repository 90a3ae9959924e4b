"""Llama and Mistral, and the keys that most other families take from them."""

from collections.abc import Callable
from dataclasses import replace

from kvext.nn import rope
from kvext.nn.architecture import Architecture, check_head_dim
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

MOST_LAYERS = 4096
_SLIDES = {"full_attention": False, "sliding_attention": True}


def llama_like(
    config: Settings,
    *,
    eps: float = 1e-6,
    n_kv_heads: int = 0,
    head_dim: int = 0,
    window: int = 0,
    read_rope: Callable[[Settings, int], rope.Rope] = rope.read_rope,
) -> Architecture:
    """`eps`, `n_kv_heads` and `head_dim` are the family's defaults; 0 derives one."""
    hidden_size, n_heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", head_dim or -(-hidden_size // n_heads))
    check_head_dim(head_dim)
    if "num_key_value_heads" in config.nulls or not n_kv_heads:
        n_kv_heads = n_heads
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        n_heads=n_heads,
        n_kv_heads=config.size("num_key_value_heads", n_kv_heads),
        head_dim=head_dim,
        context_length=config.size("max_position_embeddings"),
        attention=(AttentionRule(head_dim**-0.5, window),)
        * config.size("num_hidden_layers", high=MOST_LAYERS),
        rope=read_rope(config, head_dim),
        norm_eps=config.number("rms_norm_eps", eps),
        tied_head=config.flag("tie_word_embeddings", False),
        activation=config.choice("hidden_act", "silu", {"silu": "gated_silu"}),
    )


def biases(config: Settings, *keys: str) -> frozenset[str]:
    """The parts to which those flags give a bias."""
    parts = {
        "attention_bias": ["qkv", "attention_out"],
        "mlp_bias": ["mlp"],
        "lm_head_bias": ["head"],
    }
    return frozenset(part for key in keys if config.flag(key, False) for part in parts[key])


def sliding_window(config: Settings, default: int = 0) -> int:
    return 0 if "sliding_window" in config.nulls else config.size("sliding_window", default)


def with_windows(config: Settings, base: Architecture, first: int = 0) -> Architecture:
    """On the layers that `layer_types` names; or, without it, on those from `first` on."""
    slides = [index >= first for index in range(base.n_layers)]
    if "layer_types" in config:
        kinds = config.items("layer_types", base.n_layers)
        slides = [kinds.choice(index, None, _SLIDES) for index in kinds.values]
    rule = base.attention[0]
    windowed = rule._replace(window=sliding_window(config, 4096))
    return replace(base, attention=tuple(windowed if slide else rule for slide in slides))


def llama(config: Settings) -> Architecture:
    return replace(llama_like(config), biased=biases(config, "attention_bias", "mlp_bias"))


def mistral(config: Settings) -> Architecture:
    return with_windows(config, llama_like(config, n_kv_heads=8))
