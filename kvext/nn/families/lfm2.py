"""LFM2, most of whose layers are short convolutions."""

from dataclasses import replace
from functools import partial

from kvext.nn import rope
from kvext.nn.architecture import LAYER, Architecture, Layout
from kvext.nn.families.llama import layer_types, llama_like
from kvext.nn.layers.recurrent import TAPS
from kvext.nn.layers.short_convolution import ShortConvolution
from kvext.settings import Settings

_LAYOUT = Layout(
    final_norm="model.embedding_norm",
    attention_norm=LAYER + "operator_norm",
    qk_norms=(LAYER + "self_attn.q_layernorm", LAYER + "self_attn.k_layernorm"),
    attention_out=LAYER + "self_attn.out_proj",
    mlp_norm=LAYER + "ffn_norm",
    up=(LAYER + "feed_forward.w1", LAYER + "feed_forward.w3"),
    down=LAYER + "feed_forward.w2",
    recurrent_in=(LAYER + "conv.in_proj",),
    recurrent_out=LAYER + "conv.out_proj",
    recurrent_vectors=(LAYER + "conv.conv.weight", LAYER + "conv.conv.bias"),
)


def _mlp_size(config: Settings) -> int:
    size = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size, key = 2 * size // 3, "block_ffn_dim_multiplier"
    if key in config.nulls:
        return size
    multiple = config.size("block_multiple_of", 256)
    return -(-int(size * min(config.number(key, 1.0), 1e9)) // multiple) * multiple


def lfm2(config: Settings) -> Architecture:
    renamed = {
        "intermediate_size": _mlp_size(config),
        "rms_norm_eps": config.number("norm_eps", 1e-5),
        "tie_word_embeddings": config.flag(
            "tie_embedding", config.flag("tie_word_embeddings", True)
        ),
    }
    usual = Settings(config.values | renamed, config.origin)
    base = llama_like(usual, n_kv_heads=8, read_rope=partial(rope.read_rope, theta=1e6))
    attending = config.ids("full_attn_idxs") if "full_attn_idxs" in config else range(base.n_layers)
    unlisted = [index not in attending for index in range(base.n_layers)]
    convolves = layer_types(config, {"full_attention": False, "conv": True}, unlisted)
    has_bias, length = config.flag("conv_bias", False), config.size("conv_L_cache", 3, high=TAPS)
    kind = base.layers[0]._replace(recurrent=ShortConvolution(base.hidden_size, length, has_bias))
    return replace(
        base,
        layout=_LAYOUT,
        biased=frozenset({"recurrent"} if has_bias else ()),
        other_layers={index: kind for index, does in enumerate(convolves) if does},
    )
