"""Recognises the quantised formats of Hugging Face folders that kvext cannot read, to name them."""

from collections.abc import Iterable

from kvext.errors import InputError
from kvext.nn.architecture import Architecture
from kvext.nn.layers.experts import Experts
from kvext.settings import Settings

# Some tools describe their format in a key or a file of their own, so only the tensors show it.
# The order matters, because AWQ and GPTQ have `.scales` too.
_FORMAT_OF_ENDING = {
    ".qweight": "AWQ or GPTQ",
    ".weight_scale": "compressed-tensors or ModelOpt",
    ".scales": "MLX",
}


def check_quantization_config(config: Settings, architecture: Architecture) -> None:
    """Refuse a config that declares any quantisation but that of MXFP4 experts."""
    if "quantization_config" not in config:
        return
    method = _method(config)
    if method != "mxfp4" or not isinstance(architecture.base_feed_forward, Experts):
        raise config.error(_refusal(method))


def check_tensor_names(names: Iterable[str], origin: str) -> None:
    """Refuse a checkpoint that has the tensors of a quantised format, whatever its config says."""
    ordered = sorted(names)
    for ending, method in _FORMAT_OF_ENDING.items():
        if found := next((name for name in ordered if name.endswith(ending)), None):
            raise InputError(f"{origin} has the tensor {found:.200}, so {_refusal(method)}")


def _method(config: Settings) -> str:
    quantization = config.section("quantization_config")
    if "quant_method" in quantization:
        return quantization.text("quant_method")
    if "quantization" in config:
        return "MLX"
    # Early versions of transformers had only this method, and did not name it.
    if "load_in_8bit" in quantization:
        return "bitsandbytes"
    return "an unnamed method"


def _refusal(method: str) -> str:
    return (
        f"the weights are quantised with {method:.80}, which kvext cannot read; "
        "load the original checkpoint with quantize='int8' or 'int4', or a GGUF file"
    )
