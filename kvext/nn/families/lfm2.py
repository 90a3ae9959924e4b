"""LFM2, most of whose layers are short convolutions."""

from dataclasses import replace
from functools import partial

from kvext.checks import ceil_div
from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import layer_types, llama_like, read_attention, read_mlp
from kvext.nn.layers.convolution import TAPS
from kvext.nn.layers.layer import Layer
from kvext.nn.layers.short_convolution import ShortConvolution
from kvext.nn.names import LAYER, TensorNames
from kvext.settings import Settings

_NAMES = TensorNames(
    final_norm="model.embedding_norm",
    mixer_norm=LAYER + "operator_norm",
    q_norm=LAYER + "self_attn.q_layernorm",
    k_norm=LAYER + "self_attn.k_layernorm",
    attention_out=LAYER + "self_attn.out_proj",
    recurrent_in=(LAYER + "conv.in_proj",),
    recurrent_out=LAYER + "conv.out_proj",
    convolution=LAYER + "conv.conv",
    mlp_norm=LAYER + "ffn_norm",
    up=(LAYER + "feed_forward.w1", LAYER + "feed_forward.w3"),
    down=LAYER + "feed_forward.w2",
)


def _mlp_size(config: Settings) -> int:
    size = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" in config.nulls:
        return size
    multiple = config.size("block_multiple_of", 256)
    size = int(size * min(config.number("block_ffn_dim_multiplier", 1.0), 1e9))
    return ceil_div(size, multiple) * multiple


def _with_llamas_keys(config: Settings) -> Settings:
    is_tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    renamed = {
        "intermediate_size": _mlp_size(config),
        "rms_norm_eps": config.number("norm_eps", 1e-5),
        "tie_word_embeddings": is_tied,
    }
    return Settings(config.values | renamed, config.origin)


def lfm2(config: Settings) -> Architecture:
    config = _with_llamas_keys(config)
    attention = read_attention(config, n_kv_heads=8, read_rope=partial(rope.read_rope, theta=1e6))
    attention = replace(attention, has_qk_norms=True)
    mlp = read_mlp(config)
    base = llama_like(config, attention, mlp)
    attending = config.ids("full_attn_idxs") if "full_attn_idxs" in config else range(base.n_layers)
    kinds = {"full_attention": True, "conv": False}
    attends = layer_types(config, base.n_layers, kinds, lambda index: index in attending)
    has_bias = config.flag("conv_bias", False)
    length = config.size("conv_L_cache", 3, high=TAPS)
    convolution = ShortConvolution(base.hidden_size, length, has_bias)
    return replace(
        base,
        layers=tuple(Layer(attention if does else convolution, mlp) for does in attends),
        hub_names=_NAMES,
        biased=frozenset({"recurrent_in", "recurrent_out"} if has_bias else ()),
    )
