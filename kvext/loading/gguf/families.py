"""The tensor names and the metadata keys of each `general.architecture` that kvext reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from kvext.nn.names import TensorNames
from kvext.settings import Settings

_LAYER = "blk.{layer}."
LLAMA = TensorNames(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    mixer_norm=_LAYER + "attn_norm",
    qkv=tuple(f"{_LAYER}attn_{x}" for x in "qkv"),
    q_norm=_LAYER + "attn_q_norm",
    k_norm=_LAYER + "attn_k_norm",
    sinks=_LAYER + "attn_sinks.weight",
    attention_out=_LAYER + "attn_output",
    recurrent_in=(_LAYER + "shortconv.in_proj",),
    recurrent_out=_LAYER + "shortconv.out_proj",
    convolution=_LAYER + "shortconv.conv",
    post_mixer_norm=_LAYER + "post_attention_norm",
    mlp_norm=_LAYER + "ffn_norm",
    router=_LAYER + "ffn_gate_inp",
    up=(_LAYER + "ffn_gate", _LAYER + "ffn_up"),
    down=_LAYER + "ffn_down",
    expert_up=(_LAYER + "ffn_gate_exps.{expert}", _LAYER + "ffn_up_exps.{expert}"),
    expert_down=_LAYER + "ffn_down_exps.{expert}",
    post_mlp_norm=_LAYER + "post_ffw_norm",
)
_FUSED = replace(LLAMA, qkv=(_LAYER + "attn_qkv",), up=(_LAYER + "ffn_up",))
_GPT_OSS = replace(LLAMA, mlp_norm=_LAYER + "post_attention_norm")
_LFM2 = replace(LLAMA, final_norm="token_embd_norm")
_GEMMA3_27B_LAYERS = 62

# Gives the keys of config.json that only this family has. Its arguments are the file's metadata,
# and the keys that all families share.
Keys = Callable[[Settings, dict[str, Any]], dict[str, Any]]


def _granite(own: Settings, config: dict[str, Any]) -> dict[str, Any]:
    if not own.flag("rope.scaling.finetuned", True):
        raise own.error("it is a Granite without rope, which kvext does not implement")
    return {
        "attention_multiplier": own.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": own.number("embedding_scale", 1.0),
        "residual_multiplier": own.number("residual_scale", 1.0),
        "logits_scaling": own.number("logit_scale"),
    }


def _gemma3(own: Settings, config: dict[str, Any]) -> dict[str, Any]:
    # The file has no query scale. That is the head size, except in the largest model.
    is_largest = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    scalar = (
        config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    )
    window = own.size("attention.sliding_window", 0, low=0)
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or None,
        "sliding_window_pattern": own.size("attention.sliding_window_pattern", 6) if window else 1,
        "rope_local_base_freq": own.number("rope.freq_base_swa", 1e4),
        "rope_parameters": {"full_attention": config["rope_parameters"]},
        "final_logit_softcapping": own.number("final_logit_softcapping", 0.0, low=0),
    }


def _gpt_oss(own: Settings, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "intermediate_size": own.size("expert_feed_forward_length"),
        "sliding_window": own.size("attention.sliding_window"),
        "rope_parameters": config["rope_parameters"] | {"truncate": False},
    }


def _lfm2(own: Settings, config: dict[str, Any]) -> dict[str, Any]:
    # A layer without KV heads is a convolution.
    listed = own.items("attention.head_count_kv", config["num_hidden_layers"])
    counts = [listed.size(key, low=0) for key in listed.values]
    return {
        "num_key_value_heads": max(counts),
        "layer_types": ["full_attention" if count else "conv" for count in counts],
        "conv_L_cache": own.size("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_moe(own: Settings, config: dict[str, Any]) -> dict[str, Any]:
    return {"moe_intermediate_size": own.size("expert_feed_forward_length"), "norm_topk_prob": True}


class Family(NamedTuple):
    """How a GGUF architecture maps to one of kvext's families."""

    name: str  # its key in `FAMILIES`
    tensor_names: TensorNames
    keys: Keys = lambda own, config: {}
    has_interleaved_rope: bool = False  # q and k are stored for a rope that pairs neighbours
    has_window_everywhere: bool = False  # the file's window applies to every layer


# GGUF files of Mistral and Mixtral say "llama".
GGUF_FAMILIES = {
    "llama": Family("llama", LLAMA, has_interleaved_rope=True, has_window_everywhere=True),
    "smollm3": Family("smollm3", LLAMA, has_interleaved_rope=True),
    "granite": Family("granite", LLAMA, _granite, has_interleaved_rope=True),
    "gemma3": Family("gemma3_text", LLAMA, _gemma3),
    "gpt-oss": Family("gpt_oss", _GPT_OSS, _gpt_oss),
    "lfm2": Family("lfm2", _LFM2, _lfm2),
    "qwen2": Family("qwen2", LLAMA),
    "qwen3": Family("qwen3", LLAMA),
    "qwen3moe": Family("qwen3_moe", LLAMA, _qwen3_moe),
    "phi3": Family("phi3", _FUSED, has_window_everywhere=True),
    "phimoe": Family("phimoe", LLAMA, has_window_everywhere=True),
    "gpt2": Family("gpt2", replace(_FUSED, positions="position_embd")),
}
