"""The tensor names and the metadata keys of each `general.architecture` that kvext reads."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

from kvext.loading.gguf import rewrites
from kvext.loading.gguf.keys import first_size, layer_count, layer_flags, layer_sizes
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
    shared_up=(_LAYER + "ffn_gate_shexp", _LAYER + "ffn_up_shexp"),
    shared_down=_LAYER + "ffn_down_shexp",
    shared_gate=_LAYER + "ffn_gate_inp_shexp",
    post_mlp_norm=_LAYER + "post_ffw_norm",
    input_table="per_layer_token_embd",
    input_projection="per_layer_model_proj",
    input_norm="per_layer_proj_norm",
    input_gate=_LAYER + "inp_gate",
    input_out=_LAYER + "proj",
    post_input_norm=_LAYER + "post_norm",
    layer_scale=_LAYER + "layer_output_scale.weight",
)
FUSED_EXPERT_UP = _LAYER + "ffn_gate_up_exps"  # the converter writes it under --fuse-gate-up-exps
_FUSED = replace(LLAMA, qkv=(_LAYER + "attn_qkv",), up=(_LAYER + "ffn_up",))
_GPT_OSS = replace(LLAMA, mlp_norm=_LAYER + "post_attention_norm")
_LFM2 = replace(LLAMA, final_norm="token_embd_norm")
_QWEN3_5 = replace(
    LLAMA,
    mlp_norm=_LAYER + "post_attention_norm",
    recurrent_in=tuple(_LAYER + x for x in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")),
    recurrent_out=_LAYER + "ssm_out",
    convolution=_LAYER + "ssm_conv1d",
    a_log=_LAYER + "ssm_a",
    dt_bias=_LAYER + "ssm_dt.bias",
    delta_norm=_LAYER + "ssm_norm.weight",
)
_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62
WINDOW_KEY = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"
_LOCAL_THETA = "rope.freq_base_swa"
_LOGIT_CAP = "final_logit_softcapping"
_SCORE_CAP = "attn_logit_softcapping"
_QUERY_GROWTH = "attention.temperature_scale"
_YARN_WEIGHT = "rope.scaling.yarn_log_multiplier"

Config = dict[str, Any]
# Gives the keys of config.json that only this family has. Its arguments are the file's metadata,
# the keys that all families share, and the names of the file's tensors.
Keys = Callable[[Settings, Config, Container[str]], Config]


def _layer_types(own: Settings, period: int) -> list[str]:
    """Return which layers have a window. The file may list them, or give a period of its own."""
    if isinstance(own.values.get(_PATTERN), list):
        are_local = layer_flags(own, _PATTERN)
    else:
        period = own.size(_PATTERN, period, low=0)  # 0 means that no layer is global
        are_local = [not period or (index + 1) % period > 0 for index in range(layer_count(own))]
    return ["sliding_attention" if is_local else "full_attention" for is_local in are_local]


def _granite(own: Settings, config: Config, tensors: Container[str]) -> Config:
    if not own.flag("rope.scaling.finetuned", True):
        raise own.error("it is a Granite without rope, which kvext does not implement")
    return {
        # A scale of 0 is the same as none.
        "attention_multiplier": own.number("attention.scale", 0.0, 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": own.number("embedding_scale", 0.0, 0) or 1.0,
        "residual_multiplier": own.number("residual_scale", 0.0, 0) or 1.0,
        "logits_scaling": own.number("logit_scale"),
    }


def _ministral3(own: Settings, config: Config, tensors: Container[str]) -> Config:
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": own.number(_QUERY_GROWTH, 0.0, 0)}
    if rope.get("rope_type") == "yarn":
        # The file has no mscale, which is 1 in every published model.
        rope |= {"mscale": 1.0, "mscale_all_dim": own.number(_YARN_WEIGHT, 0.0, 0)}
    original = own.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    return {"rope_parameters": rope, "original_max_position_embeddings": original}


def _query_scalar(config: Config, n_layers_of_27b: int) -> int:
    """Return Gemma's query_pre_attn_scalar, which no file has. Only the 27B models differ."""
    is_27b = config["num_hidden_layers"] == n_layers_of_27b
    size_per_head: int = config["hidden_size"] // config["num_attention_heads"]
    return size_per_head if is_27b else config["head_dim"]


def _gemma2(own: Settings, config: Config, tensors: Container[str]) -> Config:
    return {
        "query_pre_attn_scalar": _query_scalar(config, _GEMMA2_27B_LAYERS),
        "sliding_window": own.size(WINDOW_KEY, 4096),
        "layer_types": _layer_types(own, 2),
        "attn_logit_softcapping": own.number(_SCORE_CAP, 50.0, low=0),
        "final_logit_softcapping": own.number(_LOGIT_CAP, 30.0, low=0),
    }


def _gemma3(own: Settings, config: Config, tensors: Container[str]) -> Config:
    window = own.size(WINDOW_KEY, 0, low=0)
    return _gemma_keys(own, config) | {
        "query_pre_attn_scalar": _query_scalar(config, _GEMMA3_27B_LAYERS),
        "sliding_window": window or None,
        "layer_types": _layer_types(own, 6) if window else ["full_attention"] * layer_count(own),
    }


def _gemma_keys(own: Settings, config: Config) -> Config:
    """Return the keys that Gemma 3 and Gemma 4 share."""
    return {
        "rope_local_base_freq": own.number(_LOCAL_THETA, 1e4),
        "rope_parameters": {"full_attention": config["rope_parameters"]},
        "final_logit_softcapping": own.number(_LOGIT_CAP, 0.0, low=0),
    }


def _gemma4(own: Settings, config: Config, tensors: Container[str]) -> Config:
    local_dim = own.size("attention.key_length_swa")
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        own.size(key, local_dim, low=local_dim, high=local_dim)  # only a check
    types = _layer_types(own, 6)
    if types[-1] != "full_attention":
        raise own.error(f"{_PATTERN} gives the last layer a window, which Gemma 4 never has")
    head_dims = {"sliding_attention": local_dim, "full_attention": config["head_dim"]}
    kv_counts = layer_sizes(own, "attention.head_count_kv", config["num_attention_heads"])
    mlp_sizes = layer_sizes(own, "feed_forward_length")
    first_global = _LAYER.format(layer=types.index("full_attention"))
    has_values = any(f"{first_global}attn_{x}.weight" in tensors for x in ("v", "qkv"))
    pad_id = own.size("tokenizer.ggml.padding_token_id", 0, low=0, high=2**32)
    return _gemma_keys(own, config) | {
        "head_dim": local_dim,
        "sliding_window": own.size(WINDOW_KEY),
        "layer_types": types,
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_counts[index]}
            for index, kind in enumerate(types)
        },
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": own.size("attention.shared_kv_layers", 0, low=0),
        "use_double_wide_mlp": mlp_sizes[-1] == 2 * mlp_sizes[0],
        "hidden_size_per_layer_input": own.size("embedding_length_per_layer_input", low=0),
        "pad_token_id": pad_id if pad_id < config["vocab_size"] else 0,
    }


def _gpt_oss(own: Settings, config: Config, tensors: Container[str]) -> Config:
    return {
        "intermediate_size": first_size(own, "expert_feed_forward_length"),
        "sliding_window": own.size(WINDOW_KEY),
        "layer_types": _layer_types(own, 2),
        "rope_parameters": config["rope_parameters"] | {"truncate": False},
    }


def _lfm2(own: Settings, config: Config, tensors: Container[str]) -> Config:
    # A layer without KV heads is a convolution.
    counts = layer_sizes(own, "attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in counts],
        "conv_L_cache": own.size("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_moe(own: Settings, config: Config, tensors: Container[str]) -> Config:
    size = first_size(own, "expert_feed_forward_length")
    return {"moe_intermediate_size": size, "norm_topk_prob": True}


def _qwen3_5(own: Settings, config: Config, tensors: Container[str]) -> Config:
    n_heads = own.size("ssm.time_step_rank")
    width = own.size("ssm.inner_size")
    if width % n_heads:
        raise own.error(f"ssm.inner_size is {width}, which is no multiple of ssm.time_step_rank")
    keys: Config = {
        "linear_num_key_heads": own.size("ssm.group_count"),
        "linear_num_value_heads": n_heads,
        "linear_key_head_dim": own.size("ssm.state_size"),
        "linear_value_head_dim": width // n_heads,
        "linear_conv_kernel_dim": own.size("ssm.conv_kernel"),
        "full_attention_interval": own.size("full_attention_interval", 4),
    }
    if "attention.recurrent_layers" in own:
        flags = layer_flags(own, "attention.recurrent_layers")
        keys["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in flags]
    return keys


def _qwen3_5_moe(own: Settings, config: Config, tensors: Container[str]) -> Config:
    return _qwen3_5(own, config, tensors) | {
        "moe_intermediate_size": first_size(own, "expert_feed_forward_length"),
        "shared_expert_intermediate_size": own.size("expert_shared_feed_forward_length"),
    }


class Family(NamedTuple):
    """How a GGUF architecture maps to one of kvext's families."""

    name: str  # its key in `FAMILIES`
    tensor_names: TensorNames
    keys: Keys = lambda own, config, tensors: {}
    applied: tuple[str, ...] = ()  # the keys that it reads, of those that others would refuse
    restore: rewrites.Restore = rewrites.as_stored
    has_window_everywhere: bool = False  # the file's window applies to every attention layer
    has_partial_rope: bool = False  # the rope may leave a part of each head as it is


_GRANITE_KEYS = "attention.scale", "embedding_scale", "residual_scale", "logit_scale"
_GEMMA3_KEYS = WINDOW_KEY, _PATTERN, _LOCAL_THETA, _LOGIT_CAP
_GEMMA4_KEYS = (
    *_GEMMA3_KEYS,
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
    "attention.shared_kv_layers",
    "embedding_length_per_layer_input",
)
_LIKE_LLAMA = Family("llama", LLAMA, restore=rewrites.from_interleaved_rope)
_LIKE_QWEN3_5 = Family(
    "qwen3_5_text",
    _QWEN3_5,
    _qwen3_5,
    ("attention.recurrent_layers",),
    rewrites.from_tiled_heads,
    has_partial_rope=True,
)

# GGUF files of Mixtral and of the older Mistrals say "llama".
GGUF_FAMILIES = {
    "llama": _LIKE_LLAMA._replace(has_window_everywhere=True),
    "mistral3": _LIKE_LLAMA._replace(
        name="ministral3",
        keys=_ministral3,
        applied=(_QUERY_GROWTH, _YARN_WEIGHT),
        has_window_everywhere=True,
    ),
    "smollm3": _LIKE_LLAMA._replace(name="smollm3"),
    "granite": _LIKE_LLAMA._replace(name="granite", keys=_granite, applied=_GRANITE_KEYS),
    "gemma2": Family("gemma2", LLAMA, _gemma2, (WINDOW_KEY, _PATTERN, _SCORE_CAP, _LOGIT_CAP)),
    "gemma3": Family("gemma3_text", LLAMA, _gemma3, _GEMMA3_KEYS),
    "gemma4": Family("gemma4_text", LLAMA, _gemma4, _GEMMA4_KEYS),
    "gpt-oss": Family("gpt_oss", _GPT_OSS, _gpt_oss, (WINDOW_KEY, _PATTERN)),
    "lfm2": Family("lfm2", _LFM2, _lfm2, has_window_everywhere=True),
    "qwen2": Family("qwen2", LLAMA),
    "qwen3": Family("qwen3", LLAMA),
    "qwen3moe": Family("qwen3_moe", LLAMA, _qwen3_moe),
    "qwen35": _LIKE_QWEN3_5,
    "qwen35moe": _LIKE_QWEN3_5._replace(name="qwen3_5_moe_text", keys=_qwen3_5_moe),
    "phi3": Family("phi3", _FUSED, has_window_everywhere=True, has_partial_rope=True),
    "phimoe": Family("phimoe", LLAMA, has_window_everywhere=True),
    "gpt2": Family("gpt2", replace(_FUSED, positions="position_embd")),
}
