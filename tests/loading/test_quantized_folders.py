"""Each quantised format that kvext cannot read is refused by its name."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.utils.quantization_config import QuantizationMethod

from tests.checkpoints import tiny

# What each format stores for a matrix, in place of its `weight`.
AWQ = {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}
GPTQ = AWQ | {"g_idx": torch.int32}
BITSANDBYTES_4 = {"weight": torch.uint8, "weight.absmax": torch.float32}
BITSANDBYTES_8 = {"weight": torch.int8, "SCB": torch.float32}
COMPRESSED = {"weight_packed": torch.int32, "weight_scale": torch.float32}
FP8 = {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32}
MLX = {"weight": torch.uint32, "scales": torch.float16, "biases": torch.float16}
MODELOPT = {"weight": torch.float8_e4m3fn, "weight_scale": torch.float32}

MLX_SETTINGS = {"group_size": 64, "bits": 4, "mode": "affine"}
COMPRESSED_SETTINGS = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def declared(settings):
    return {"quantization_config": settings}


def quantized(folder, stored, changes, family="llama"):
    """Copy a checkpoint, with the names and types of `stored` for each projection's weight."""
    checkpoint = tiny(family).edited(folder, **changes)
    tensors = load_file(checkpoint.folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        shape = tensors.pop(name).shape
        for ending, dtype in stored.items():
            tensors[name.removesuffix("weight") + ending] = torch.zeros(shape, dtype=dtype)
    save_file(tensors, folder / "quantized")
    (folder / "quantized").replace(folder / "model.safetensors")
    return checkpoint


@pytest.mark.parametrize(
    ("name", "stored", "changes"),
    [
        ("awq", AWQ, declared(transformers.AwqConfig().to_dict())),
        ("gptq", GPTQ, declared(transformers.GPTQConfig(bits=4).to_dict())),
        (
            "bitsandbytes",
            BITSANDBYTES_4,
            declared(transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict()),
        ),
        ("bitsandbytes", BITSANDBYTES_8, declared({"load_in_8bit": True})),
        ("compressed-tensors", COMPRESSED, declared(COMPRESSED_SETTINGS)),
        ("fp8", FP8, declared(transformers.FineGrainedFP8Config().to_dict())),
        ("MLX", MLX, declared(MLX_SETTINGS) | {"quantization": MLX_SETTINGS}),
    ],
)
def test_a_format_is_named_from_the_config_before_any_weights_are_needed(
    tmp_path, name, stored, changes
):
    checkpoint = quantized(tmp_path, stored, changes)
    refusal = f"config.json .* quantised with {name}, .* quantize='int8'"
    with pytest.raises(ValueError, match=refusal):
        checkpoint.load()
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=refusal):
        checkpoint.load()


@pytest.mark.parametrize(
    ("name", "stored", "changes"),
    [
        ("AWQ or GPTQ", AWQ, {}),
        ("AWQ or GPTQ", GPTQ, {}),
        ("compressed-tensors or ModelOpt", COMPRESSED, {"compression_config": COMPRESSED_SETTINGS}),
        ("compressed-tensors or ModelOpt", MODELOPT, {}),
        ("MLX", MLX, {"quantization": MLX_SETTINGS}),
    ],
)
def test_a_format_without_a_quantization_config_is_named_from_its_tensors(
    tmp_path, name, stored, changes
):
    with pytest.raises(ValueError, match=rf"tensor model\.layers\.0\..* quantised with {name}, "):
        quantized(tmp_path, stored, changes).load()


def test_mlx_is_refused_though_the_config_still_says_mxfp4(tmp_path):
    changes = declared({"quant_method": "mxfp4"}) | {"quantization": MLX_SETTINGS}
    with pytest.raises(ValueError, match="quantised with MLX"):
        quantized(tmp_path, MLX, changes, "gpt_oss").load()


@pytest.mark.parametrize("method", [method.value for method in QuantizationMethod])
def test_every_method_that_transformers_knows_is_refused_in_a_dense_model(tmp_path, method):
    with pytest.raises(ValueError, match=f"quantised with {method}, "):
        tiny("llama").edited(tmp_path, **declared({"quant_method": method})).load()
