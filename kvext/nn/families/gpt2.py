"""GPT-2."""

from dataclasses import replace

from kvext.checks import ceil_div
from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import MOST_LAYERS
from kvext.nn.layers.attention import Attention
from kvext.nn.layers.layer import Layer
from kvext.nn.layers.mlp import Mlp
from kvext.nn.names import TensorNames
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

_NAMES = TensorNames(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    mixer_norm="h.{layer}.ln_1",
    qkv=("h.{layer}.attn.c_attn",),
    attention_out="h.{layer}.attn.c_proj",
    mlp_norm="h.{layer}.ln_2",
    up=("h.{layer}.mlp.c_fc",),
    down="h.{layer}.mlp.c_proj",
    optional_prefix="transformer.",
    transposed=True,
)
_ACTIVATIONS = dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh")
# transformers also takes these of Llama's keys, and prefers them to GPT-2's own.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def gpt2(config: Settings) -> Architecture:
    aliased = {key: config.size(alias) for key, alias in _ALIASES.items() if alias in config}
    config = config.with_values(**aliased)
    hidden_size = config.size("n_embd", 768)
    n_heads = config.size("n_head", 12)
    head_dim = ceil_div(hidden_size, n_heads)
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    attention = Attention(n_heads, n_heads, head_dim, rope.NONE, AttentionRule(scale))
    activation = config.choice("activation_function", "gelu_new", _ACTIVATIONS)
    mlp = Mlp(config.size("n_inner", 4 * hidden_size), activation)
    base = Architecture(
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=hidden_size,
        context_length=config.size("n_positions", 1024),
        layers=(Layer(attention, mlp),) * config.size("n_layer", 12, high=MOST_LAYERS),
        base_attention=attention,
        base_feed_forward=mlp,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=config.flag("tie_word_embeddings", True),
        hub_names=_NAMES,
        biased=frozenset({"qkv", "attention_out", "up", "down"}),
        layer_norm=True,
    )
    if not config.flag("scale_attn_by_inverse_layer_idx", False):
        return base
    return base.with_attention(lambda i, each: replace(each, rule=AttentionRule(scale / (i + 1))))
