"""How each family's config.json becomes an architecture. Each reads only its own keys.

Defaults are those of transformers, which leaves a value out of the file when it is the default.
"""

from collections.abc import Callable
from dataclasses import replace

from kvext.nn.architecture import Architecture
from kvext.nn.rope import read_rope
from kvext.nn.settings import Settings
from kvext.ops.backend import AttentionRule

_MOST_LAYERS = 4096


def _llama_like(config: Settings, *, eps: float, theta: float, n_kv_heads: int = 0) -> Architecture:
    hidden_size, n_heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden_size // n_heads)
    if (n_layers := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise config.error(f"num_hidden_layers is {n_layers}, but the limit is {_MOST_LAYERS}")
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        n_heads=n_heads,
        n_kv_heads=config.size("num_key_value_heads", n_kv_heads or n_heads),
        head_dim=head_dim,
        context_length=config.size("max_position_embeddings"),
        attention=(AttentionRule(max(head_dim, 1) ** -0.5),) * n_layers,
        rope=read_rope(config, head_dim, theta),
        norm_eps=config.number("rms_norm_eps", eps),
        tied_head=config.flag("tie_word_embeddings", False),
        activation=config.choice("hidden_act", "silu", {"silu": "gated_silu"}),
    )


def _windowed(base: Architecture, window: int) -> Architecture:
    return replace(base, attention=tuple(rule._replace(window=window) for rule in base.attention))


def llama(config: Settings) -> Architecture:
    biased = ["qkv", "attention_out"] if config.flag("attention_bias", False) else []
    biased += ["mlp"] if config.flag("mlp_bias", False) else []
    return replace(_llama_like(config, eps=1e-6, theta=1e4), biased=frozenset(biased))


def mistral(config: Settings) -> Architecture:
    default = 0 if "sliding_window" in config.nulls else 4096
    base = _llama_like(config, eps=1e-6, theta=1e4, n_kv_heads=8)
    return _windowed(base, config.size("sliding_window", default))


FAMILIES: dict[str, Callable[[Settings], Architecture]] = {"llama": llama, "mistral": mistral}
