"""The forms in which today's models are published: multimodal, MXFP4, and with fused experts."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import Checkpoint, generate, new_generator, random_tokens, randomise, tiny

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {"vision_config": None, "audio_config": None}),
    "qwen3_5": ("qwen3_5", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": _QWEN_VISION}),
    "mistral3": ("ministral3", {"vision_config": _VISION}),
    "llava": ("llama", {"vision_config": _VISION}),
    "idefics3": ("llama", {"vision_config": _VISION, "pad_token_id": 0}),
}


def check(checkpoint, device="cpu"):
    generator = new_generator(model := checkpoint.load(device), random_tokens(30), min_length=99)
    checkpoint.assert_exact(generator)
    generate(generator, 2)
    checkpoint.assert_exact(generator)
    return model


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_opens_as_its_language_model(kind, tmp_path):
    name, more = MULTIMODAL[kind]
    text = tiny(name).reference.config.to_dict()
    if kind == "gemma3":  # whose multimodal class ignores the cap
        text["final_logit_softcapping"] = None
    config = transformers.AutoConfig.for_model(kind, text_config=text, **more)
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomise(reference)
    reference.save_pretrained(tmp_path)
    assert check(Checkpoint(tmp_path, reference)).type == text["model_type"]


def test_a_text_config_as_short_as_llavas_opens(tmp_path):
    """It leaves out its family, its context and its numbers of heads and layers."""
    text = {"hidden_size": 256, "intermediate_size": 8, "vocab_size": 131}
    config = transformers.AutoConfig.for_model("llava", text_config=text, vision_config=_VISION)
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomise(reference)
    reference.save_pretrained(tmp_path / "whole")
    checkpoint = Checkpoint(tmp_path / "whole", reference).edited(
        tmp_path / "short", text_config=text
    )
    assert check(checkpoint).context_length == config.text_config.max_position_embeddings


def test_gemma_3s_first_config_keys_mean_the_same(tmp_path):
    old = {"sliding_window_pattern": 3, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    check(tiny("gemma3").edited(tmp_path, drop=["layer_types", "rope_parameters"], **old))


def test_gemma_4s_first_config_keys_mean_the_same(tmp_path):
    old = {"global_head_dim": 512, "num_global_key_value_heads": 1}
    check(tiny("gemma4_wide").edited(tmp_path, drop=["per_layer_config"], **old))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe_mixed", "qwen3_5_moe"])
def test_experts_that_are_stored_as_one_tensor_open(name, tmp_path):
    tiny(name).reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(
        "gate_up_proj" in key for key in safetensors.torch.load_file(tmp_path / "model.safetensors")
    )
    check(Checkpoint(tmp_path, tiny(name).reference))


@torch.no_grad()
def test_mxfp4_experts_keep_their_values_and_their_size(each_device, tmp_path):
    stored = tiny("gpt_oss").edited(tmp_path, quantization_config={"quant_method": "mxfp4"})
    reference, path = copy.deepcopy(stored.reference), tmp_path / "model.safetensors"
    tensors, n_weights = safetensors.torch.load_file(path), 0
    for name, parameter in reference.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            n_experts, n_inputs, n_outputs = tensors.pop(name).shape
            shape = n_experts, n_outputs, n_inputs // 32
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16)).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(121, 124, shape).byte()
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            n_weights += parameter.numel()
    safetensors.torch.save_file(tensors, path)
    model, dense = (
        check(Checkpoint(tmp_path, reference), each_device),
        tiny("gpt_oss").load(each_device),
    )
    saved = dense.core._backend.weight_bytes - model.core._backend.weight_bytes
    assert saved == n_weights * (32 - 4.5) / 8


def test_yarn_lengthens_a_context_that_its_config_left_short(tmp_path):
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    assert tiny("qwen2").edited(tmp_path, rope_scaling=rope).load().context_length == 32768
    assert (
        tiny("gemma3")
        .edited(tmp_path, ["rope_parameters"], rope_scaling=rope)
        .load()
        .context_length
        == 32768
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"num_kv_shared_layers": 3}, "layer 1 shares K/V"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gpt_oss", {"swiglu_alpha": 1}, "swiglu_alpha"),
        ("lfm2", {"conv_L_cache": 5}, "conv_L_cache is 5"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "no attention layer"),
        ("qwen3_5", {"linear_key_head_dim": 256}, "linear_key_head_dim is 256"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6"),
    ],
)
def test_what_a_family_cannot_run_is_refused_by_name(name, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny(name).edited(tmp_path, **change).load()
