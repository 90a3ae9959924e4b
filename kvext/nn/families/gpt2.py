"""GPT-2."""

from kvext.nn import rope
from kvext.nn.architecture import Architecture, Layout
from kvext.nn.families.llama import MOST_LAYERS
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

_LAYOUT = Layout(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    attention_norm="h.{layer}.ln_1",
    qkv=("h.{layer}.attn.c_attn",),
    attention_out="h.{layer}.attn.c_proj",
    mlp_norm="h.{layer}.ln_2",
    up=("h.{layer}.mlp.c_fc",),
    down="h.{layer}.mlp.c_proj",
    optional_prefix="transformer.",
    transposed=True,
)
_ACTIVATIONS = dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh")


def gpt2(config: Settings) -> Architecture:
    hidden_size, n_heads = config.size("n_embd", 768), config.size("n_head", 12)
    head_dim = -(-hidden_size // n_heads)
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    fades = config.flag("scale_attn_by_inverse_layer_idx", False)
    depths = range(1, config.size("n_layer", 12, high=MOST_LAYERS) + 1)
    return Architecture(
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=hidden_size,
        mlp_size=config.size("n_inner", 4 * hidden_size),
        n_heads=n_heads,
        n_kv_heads=n_heads,
        head_dim=head_dim,
        context_length=config.size("n_positions", 1024),
        attention=tuple(AttentionRule(scale / depth if fades else scale) for depth in depths),
        rope=rope.NONE,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=config.flag("tie_word_embeddings", True),
        layout=_LAYOUT,
        biased=frozenset({"qkv", "attention_out", "mlp"}),
        layer_norm=True,
        activation=config.choice("activation_function", "gelu_new", _ACTIVATIONS),
    )
