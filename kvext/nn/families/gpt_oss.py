"""gpt-oss, which has attention sinks, a window in every other layer, and experts."""

from dataclasses import replace
from functools import partial

from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import (
    biases,
    llama_like,
    read_attention,
    read_experts,
    read_mlp,
    with_windows,
)
from kvext.nn.names import LAYER, TensorNames
from kvext.settings import Settings

_NAMES = TensorNames(
    router=LAYER + "mlp.router",
    expert_up=(LAYER + "mlp.experts.{expert}.gate_up_proj",),
    expert_down=LAYER + "mlp.experts.{expert}.down_proj",
    interleaved_gates=True,
    transposed_experts=True,
)
_ALPHA = 1.702  # the constant that the "gegelu" kernels have built in
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Settings) -> Architecture:
    config = rope.with_default_settings(config, _YARN).with_defaults(
        num_experts=128, num_experts_per_tok=4, sliding_window=128, attention_bias=True
    )
    if (alpha := config.number("swiglu_alpha", _ALPHA)) != _ALPHA:
        raise config.error(f"swiglu_alpha is {alpha}, but kvext implements only {_ALPHA}")
    read_rope = partial(rope.read_rope, theta=1.5e5)
    attention = read_attention(config, n_kv_heads=8, head_dim=64, read_rope=read_rope)
    limit = config.number("swiglu_limit", 7.0)
    mlp = replace(read_mlp(config), activation="gegelu", activation_limit=limit)
    experts = read_experts(config, mlp, "softmax_of_chosen")
    base = llama_like(config, replace(attention, has_sinks=True), experts, eps=1e-5)
    return replace(
        with_windows(config, base, lambda index: index % 2 == 0),
        hub_names=_NAMES,
        biased=biases(config, "attention_bias") | {"router", "up", "down"},
    )
