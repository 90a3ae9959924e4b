"""gpt-oss: attention sinks, alternating windows, and experts."""

from dataclasses import replace
from functools import partial

from kvext.nn import rope
from kvext.nn.architecture import LAYER, Architecture, Layout
from kvext.nn.families.llama import biases, llama_like, routing, with_windows
from kvext.settings import Settings

_EXPERT = LAYER + "mlp.experts.{expert}."
_ALPHA = 1.702  # the kernels' own
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Settings) -> Architecture:
    config = config.with_defaults(
        num_local_experts=128,
        num_experts_per_tok=4,
        sliding_window=128,
        attention_bias=True,
        rope_parameters=_YARN,
    )
    if (alpha := config.number("swiglu_alpha", _ALPHA)) != _ALPHA:
        raise config.error(f"swiglu_alpha is {alpha}, but kvext implements only {_ALPHA}")
    read_rope = partial(rope.read_rope, theta=1.5e5)
    base = llama_like(config, eps=1e-5, n_kv_heads=8, head_dim=64, read_rope=read_rope)
    return replace(
        with_windows(config, base, lambda index: index % 2 == 0),
        layout=Layout(
            router=LAYER + "mlp.router",
            expert_up=(_EXPERT + "gate_up_proj",),
            expert_down=_EXPERT + "down_proj",
            sinks=LAYER + "self_attn.sinks",
            interleaved_gates=True,
            transposed_experts=True,
        ),
        biased=biases(config, "attention_bias") | {"router", "mlp"},
        activation="gegelu",
        activation_limit=config.number("swiglu_limit", 7.0),
        routing=routing(config, "softmax_of_chosen"),
    )
