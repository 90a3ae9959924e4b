"""A transformers model's settings and tensors, as a GGUF file has them."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_FAMILIES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}
_FAMILIES |= {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}


def family_of(config: Any) -> str:
    return _FAMILIES.get(config.model_type, config.model_type)


def is_matrix(name: str, weight: Tensor) -> bool:
    """Other tensors are always float32."""
    return weight.ndim > 1 and not any(
        part in name for part in ("gate_inp", "conv.conv", "conv1d", "bias")
    )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def tensors(model: Any) -> Iterator[tuple[str, Tensor, Tensor | slice]]:
    """Each one's name in the file; its values, which for a matrix are a view of the model's own;
    and the order of its rows there."""
    config, family = model.config, family_of(model.config)
    arch = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == family)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, order = parameter.data, slice(None)
        if ".experts." in name:
            yield from _experts(name, weight, family)
            continue
        if family in ("llama", "smollm3", "granite") and name.split(".")[-2] in (
            "q_proj",
            "k_proj",
        ):
            order = torch.arange(len(weight)).view(-1, 2, _head_dim(config) // 2).mT.flatten()
        if family in ("gemma3", "qwen35") and "norm" in name and "linear_attn" not in name:
            weight = weight.float() + 1
        elif name.endswith("A_log"):
            weight = -weight.float().exp()
        elif weight.ndim == 3:  # a convolution
            weight = weight[:, 0]
        elif ".c_" in name and weight.ndim == 2:
            weight = weight.T
        name = name.replace("mlp.router", "block_sparse_moe.gate").replace(
            "dt_bias", "dt_proj.bias"
        )
        yield (
            names.get_name(name.replace("sinks", "sinks.weight"), (".weight", ".bias")),
            weight,
            order,
        )


def _experts(name: str, weight: Tensor, family: str) -> Iterator[tuple[str, Tensor, slice]]:
    suffix, parts = (
        "bias" if name.endswith("bias") else "weight",
        ["gate", "up"] if "gate_up" in name else ["down"],
    )
    views = weight.chunk(len(parts), 1)
    if family == "gpt-oss":
        weight = weight.mT if suffix == "weight" else weight
        views = [weight[:, index :: len(parts)] for index in range(len(parts))]
    for part, view in zip(parts, views, strict=True):
        yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.{suffix}", view, slice(None)


def write_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    _write_rope(writer, config)
    if config.model_type == "lfm2":
        counts = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
        multiple = config.block_multiple_of
        writer.add_feed_forward_length(
            -(-(2 * config.intermediate_size // 3) // multiple) * multiple
        )
        writer.add_head_count_kv(counts)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_shortconv_l_cache(config.conv_L_cache)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type in ("mistral", "phi3", "gemma3_text", "gpt_oss"):
        writer.add_sliding_window(config.sliding_window or 0)
    if hasattr(config, "num_local_experts"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(
            getattr(config, "moe_intermediate_size", config.intermediate_size)
        )
    if config.model_type == "gemma3_text":
        writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 0)
    if config.model_type == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.model_type == "qwen3_5_text":  # with as many key heads as value heads
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([11, 11, 10, 0])


def _write_rope(writer: gguf.GGUFWriter, config: Any) -> None:
    rope, head_dim = (
        config.rope_parameters.get("full_attention", config.rope_parameters),
        _head_dim(config),
    )
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(threshold := rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        factors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    if rope["rope_type"] == "longrope":
        derived = math.sqrt(1 + math.log(config.max_position_embeddings / threshold, threshold))
        writer.add_rope_scaling_attn_factors(rope.get("long_mscale", derived))
        for regime in "short", "long":
            writer.add_tensor(f"rope_factors_{regime}.weight", np.float32(rope[f"{regime}_factor"]))


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
