"""Llama and its nearest kin, and the keys that most other families take from them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from kvext.nn import rope
from kvext.nn.architecture import Architecture, Routing, check_head_dim
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

MOST_LAYERS = _MOST_EXPERTS = 4096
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
        context_length=rope.context_length(config),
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


def layer_types(config: Settings, known: Mapping[str, bool], default: list[bool]) -> list[bool]:
    if "layer_types" not in config:
        return default
    kinds = config.items("layer_types", len(default))
    return [kinds.choice(index, None, known) for index in kinds.values]


def routing(config: Settings, kind: str, size_key: str = "intermediate_size") -> Routing:
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    n_experts = config.size(key, high=_MOST_EXPERTS)
    return Routing(
        n_experts, config.size("num_experts_per_tok", high=n_experts), config.size(size_key), kind
    )


def with_windows(
    config: Settings, base: Architecture, slides: Callable[[int], bool] = lambda _: True
) -> Architecture:
    """On the layers that `layer_types` names; or, without it, on those that `slides` does."""
    chosen = layer_types(config, _SLIDES, list(map(slides, range(base.n_layers))))
    rule = base.attention[0]
    windowed = rule._replace(window=sliding_window(config, 4096))
    return replace(base, attention=tuple(windowed if slide else rule for slide in chosen))


def llama(config: Settings) -> Architecture:
    return replace(llama_like(config), biased=biases(config, "attention_bias", "mlp_bias"))


def mistral(config: Settings) -> Architecture:
    return with_windows(config, llama_like(config, n_kv_heads=8))


def mixtral(config: Settings) -> Architecture:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    read_rope = partial(rope.read_rope, theta=1e6)
    base = llama_like(
        config, eps=1e-5, n_kv_heads=8, window=sliding_window(config), read_rope=read_rope
    )
    return replace(base, routing=routing(config, "softmax_of_chosen"))


def smollm3(config: Settings) -> Architecture:
    config = config.with_defaults(tie_word_embeddings=True)
    base = llama_like(config, n_kv_heads=4, read_rope=partial(rope.read_rope, theta=2e6))
    interval = config.size("no_rope_layer_interval", 4)
    turns = [(index + 1) % interval for index in range(base.n_layers)]
    if "no_rope_layers" in config:  # despite its name, 1 is a layer with rope
        listed = config.items("no_rope_layers", base.n_layers)
        turns = [listed.size(key, low=0, high=1) for key in listed.values]
    if config.flag("use_sliding_window", False) and "sliding_window" in config:
        base = with_windows(config, base, lambda index: not turns[index])
    unturned = base.layers[0]._replace(rope=rope.NONE)
    return replace(
        base,
        biased=biases(config, "attention_bias", "mlp_bias"),
        other_layers={index: unturned for index, turn in enumerate(turns) if not turn},
    )


def granite(config: Settings) -> Architecture:
    """It scales each update. Here the residual stream is divided by that factor instead, which the
    norms feel only through their epsilon."""
    base, factor = llama(config), config.number("residual_multiplier", 1.0, low=1e-6)
    return replace(
        base,
        attention=(AttentionRule(config.number("attention_multiplier", 1.0)),) * base.n_layers,
        embedding_scale=config.number("embedding_multiplier", 1.0) / factor,
        norm_eps=base.norm_eps / factor**2,
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
