"""Qwen2 (and 2.5) and Qwen3."""

from dataclasses import replace

from kvext.nn.architecture import QK_NORMS, Architecture, Layout
from kvext.nn.families.llama import biases, llama_like, with_windows
from kvext.settings import Settings


def _with_windows(config: Settings, base: Architecture) -> Architecture:
    if not config.flag("use_sliding_window", False):
        return base
    first = config.size("max_window_layers", 28, low=0)
    return with_windows(config, base, first)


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
