"""Reads the keys that may have a value for each layer, and refuses keys that would be ignored."""

from collections.abc import Container

from kvext.nn.architecture import Architecture
from kvext.nn.families.llama import MOST_LAYERS
from kvext.nn.layers.attention import Attention
from kvext.nn.layers.experts import Experts
from kvext.nn.layers.layer import Layer
from kvext.settings import Settings

# The keys that change a model's result, and that only some families apply, or none does. With each
# are the values that leave the result as it is.
_SPECIAL: dict[str, tuple[int, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.key_length_swa": (),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.recurrent_layers": (),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.sliding_window_pattern": (),
    "attention.temperature_scale": (0,),
    "attention.value_length_swa": (),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_length_out": (0,),
    "embedding_length_per_layer_input": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),  # 1 is softmax
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.dimension_count_swa": (),
    "rope.freq_base_swa": (),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
}


def refuse_unapplied(own: Settings, applied: Container[str]) -> None:
    """Raise an InputError if a key would change the result, but is not among those `applied`."""
    for key, neutral in _SPECIAL.items():
        if key in own and key not in applied and own.values[key] not in neutral:
            raise own.error(
                f"{key} is {own.values[key]!r:.40}, "
                f"which kvext does not implement for this architecture"
            )


def block_count(own: Settings) -> int:
    return own.size("block_count", high=MOST_LAYERS)


def layer_count(own: Settings) -> int:
    """Return the number of layers, without the blocks at the end that only draft further tokens."""
    n_blocks = block_count(own)
    return n_blocks - own.size("nextn_predict_layers", 0, low=0, high=n_blocks - 1)


def layer_sizes(own: Settings, key: str, default: int | None = None) -> list[int]:
    """Return a size for each layer, from a key that holds either a list or one size for all."""
    if not isinstance(own.values.get(key), list):
        return [own.size(key, default, low=0)] * layer_count(own)
    listed = own.items(key, block_count(own))
    return [listed.size(index, low=0) for index in listed.values][: layer_count(own)]


def first_size(own: Settings, key: str, default: int | None = None) -> int:
    """Return the size in the first layer that has one. `check_layers` checks the others."""
    return next(filter(None, layer_sizes(own, key, default)), 0)


def layer_flags(own: Settings, key: str) -> list[bool]:
    listed = own.items(key, block_count(own))
    for index, value in listed.values.items():
        if value not in (False, True):
            raise own.error(f"{index} is {value!r:.40}, but must be true or false")
    return list(map(bool, listed.values.values()))[: layer_count(own)]


def check_layers(own: Settings, arch: Architecture) -> None:
    """Raise an InputError if a list gives a layer a size that its family cannot give it."""
    sizes = list(map(_sizes, arch.layers))
    for key in sorted(set().union(*sizes)):
        if not isinstance(own.values.get(key), list):
            continue
        for index, given in enumerate(layer_sizes(own, key)):
            if given != (built := sizes[index].get(key, given)):
                raise own.error(
                    f"{key}[{index}] is {given}, but this architecture needs {built} there, "
                    f"to go with the other layers"
                )


def _sizes(layer: Layer) -> dict[str, int]:
    """Return the sizes that the layer has, under their keys in a file."""
    sizes = {}
    if isinstance(layer.mixer, Attention):
        sizes["attention.head_count"] = layer.mixer.n_heads
        sizes["attention.head_count_kv"] = layer.mixer.n_kv_heads
    if isinstance(layer.feed_forward, Experts):
        sizes["expert_used_count"] = layer.feed_forward.n_chosen
        sizes["expert_feed_forward_length"] = layer.feed_forward.mlp.size
    else:
        sizes["feed_forward_length"] = layer.feed_forward.size
    return sizes
