"""What the readers derive from the layers' declarations."""

import shutil

import pytest
import safetensors.torch

import kvext
from kvext.loading.description import describe, read_checkpoint
from kvext.loading.fingerprint import Fingerprinter
from kvext.loading.source import Source
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny

# How each fingerprint starts if no tensor has been read. Saved generators depend on these.
FINGERPRINTS = {
    "llama": "05681592b058",
    "mistral": "fd5e7773f897",
    "gpt2_fading": "b91d7ca5fb41",
    "phi3_128k": "8d2bc92f0e3a",
    "phimoe": "f95fb3dd4f73",
    "smollm3": "4870c23af255",
    "granite": "eeaa016dfc2b",
    "gemma3": "5284d1e5710d",
    "gemma4": "81ff8793934e",
    "gemma4_wide": "0c65dea111ca",
    "mixtral": "fe004132bd23",
    "qwen3_moe": "0930aea92e28",
    "qwen3_moe_mixed": "c7a5057439bf",
    "gpt_oss": "e8aae0c50d70",
    "lfm2": "edeaf9e729b6",
    "qwen3_5": "32a45d70b781",
}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_models_settings_keep_their_fingerprint(name):
    architecture = read_checkpoint(describe(Source(tiny(name).folder))).architecture
    assert Fingerprinter({}).result(architecture)[:12] == FINGERPRINTS[name]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gemma4_wide", "layers.1.self_attn.k_proj"),  # it also gives the values
        ("gemma4", "layers.0.per_layer_input_gate"),
        ("phimoe_plain", "layers.0.mlp.router"),
    ],
)
def test_an_adapter_of_a_module_that_cannot_take_one_is_refused(name, module):
    adapters = kvext.Adapters(tiny(name).load())
    with pytest.raises(ValueError, match=f"adapts model.{module}, which kvext cannot adapt"):
        adapters.load(tiny_adapter(name).folder, "a")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_with_another_familys_names_is_refused(tmp_path):
    """LFM2 calls the gate `feed_forward.w1`. Only the name is wrong here, and not the shapes."""
    folder = shutil.copytree(tiny_adapter("llama", ("gate_proj",)).folder, tmp_path / "adapter")
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    renamed = {k.replace("mlp.gate_proj", "feed_forward.w1"): v for k, v in tensors.items()}
    safetensors.torch.save_file(renamed, file)
    adapters = kvext.Adapters(tiny("llama").load())
    with pytest.raises(ValueError, match=r"adapts model.layers.0.feed_forward.w1, which kvext"):
        adapters.load(folder, "a")
