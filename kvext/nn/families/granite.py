"""Granite 3, and the models of Granite 4 that have neither Mamba layers nor experts."""

from dataclasses import replace

from kvext.nn import rope
from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import biases, llama_like, read_attention, read_mlp
from kvext.nn.layers.attention import Attention
from kvext.nn.layers.mlp import Mlp
from kvext.nn.names import LAYER, TensorNames
from kvext.ops.backend import AttentionRule
from kvext.settings import Settings

_GRANITE4_NAMES = TensorNames(
    up=(LAYER + "shared_mlp.input_linear",), down=LAYER + "shared_mlp.output_linear"
)


def _with_multipliers(config: Settings, attention: Attention, mlp: Mlp) -> Architecture:
    """Return a model that multiplies each update of the residual stream by a factor.

    We divide the stream by that factor instead. That changes a norm's result only through its
    epsilon, which is scaled to match.
    """
    rule = AttentionRule(config.number("attention_multiplier", 1.0))
    if "attention_multiplier" in config.nulls:  # As in transformers, the usual scale then applies.
        rule = attention.rule
    base = llama_like(config, attention, mlp)
    factor = config.number("residual_multiplier", 1.0, low=1e-6)
    return replace(
        base.with_attention(lambda _, each: replace(each, rule=rule)),
        embedding_scale=config.number("embedding_multiplier", 1.0) / factor,
        norm_eps=base.norm_eps / factor**2,
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def granite(config: Settings) -> Architecture:
    base = _with_multipliers(config, read_attention(config), read_mlp(config))
    return replace(base, biased=biases(config, "attention_bias", "mlp_bias"))


def _granite4_rope(config: Settings, head_dim: int) -> rope.Rope:
    has_rope = config.choice("position_embedding_type", "nope", {"rope": True, "nope": False})
    return rope.read_rope(config, head_dim) if has_rope else rope.NONE


def _refuse_mamba_and_experts(config: Settings) -> None:
    key = "layers_block_type" if "layers_block_type" in config else "layer_types"
    if key not in config:
        raise config.error(
            "without layer_types every layer is Mamba, which kvext does not implement"
        )
    kinds = config.items(key, config.size("num_hidden_layers"))
    for index in kinds.values:
        if (kind := kinds.text(index)) not in ("attention", "full_attention"):
            raise config.error(
                f"{index} is {kind!r:.40}, but kvext implements Granite 4 only without Mamba layers"
            )
    if n_experts := config.size("num_local_experts", 8, low=0):
        raise config.error(
            f"num_local_experts is {n_experts}, but kvext implements Granite 4 only without experts"
        )


def granite4(config: Settings) -> Architecture:
    _refuse_mamba_and_experts(config)
    config = config.with_defaults(shared_intermediate_size=1024)
    attention = read_attention(config, read_rope=_granite4_rope)
    base = _with_multipliers(config, attention, read_mlp(config, "shared_intermediate_size"))
    return replace(base, hub_names=_GRANITE4_NAMES, biased=biases(config, "attention_bias"))
