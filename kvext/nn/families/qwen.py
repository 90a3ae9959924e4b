"""Qwen2 (and 2.5) and Qwen3."""

from dataclasses import replace

from kvext.nn.architecture import QK_NORMS, Architecture, Layout
from kvext.nn.families.llama import biases, llama_like, sliding_window
from kvext.nn.settings import Settings

_SLIDES = {"full_attention": False, "sliding_attention": True}


def _with_windows(config: Settings, base: Architecture) -> Architecture:
    if not config.flag("use_sliding_window", False):
        return base
    if "layer_types" in config:
        kinds = config.items("layer_types", base.n_layers)
        slides = [kinds.choice(index, None, _SLIDES) for index in kinds.values]
    else:
        first = config.size("max_window_layers", 28, low=0)
        slides = [index >= first for index in range(base.n_layers)]
    rule = base.attention[0]
    windowed = rule._replace(window=sliding_window(config, 4096))
    return replace(base, attention=tuple(windowed if slide else rule for slide in slides))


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
