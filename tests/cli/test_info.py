"""What `kvext info MODEL` says of a model."""

import re
import shutil

import pytest
import torch

from kvext.cli.main import main
from tests.checkpoints import SMOL_135M, new_generator, random_tokens, tiny
from tests.loading.gguf_files import write_gguf


@pytest.fixture
def info(capsys):
    def info(source):
        capsys.readouterr()
        assert main(["info", str(source)]) == 0
        return {line[:16].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}

    return info


def numbers(text):
    return [int(each.replace(",", "")) for each in re.findall(r"\d[\d,]*", text)]


@pytest.mark.parametrize(
    "name",
    ["llama_tied", "gpt2", "phimoe_plain", "gemma4", "gemma4_wide", "gpt_oss", "qwen3_5_moe"],
)
def test_the_sizes_are_those_of_transformers_with_only_a_config(name, info, tmp_path):
    reference = tiny(name).reference
    shutil.copy(tiny(name).folder / "config.json", tmp_path)
    facts = info(tmp_path)
    assert facts["family"] == reference.config.model_type
    assert numbers(facts["parameters"]) == [reference.num_parameters()]
    assert numbers(facts["layers"]) == [reference.config.num_hidden_layers]

    with torch.no_grad():
        cache = reference(torch.tensor([[5]]), use_cache=True).past_key_values
    stored = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    sizes = [2 * (layer.keys.numel() + layer.values.numel()) for layer in stored]
    in_windows = sum(size for size, layer in zip(sizes, stored, strict=True) if layer.is_sliding)
    window = [in_windows, reference.config.sliding_window] if in_windows else []
    assert numbers(facts["K/V a token"]) == [sum(sizes), *window]


def test_the_bytes_are_those_that_the_pool_takes(info):
    checkpoint = tiny("llama")
    facts = info(checkpoint.folder)
    for label, cache_dtype in ("K/V a token", "auto"), ("K/V in int8", "int8"):
        model = checkpoint.load(dtype="auto", cache_dtype=cache_dtype)
        with new_generator(model, random_tokens(32)):
            assert numbers(facts[label]) == [model.cache_stats().used_bytes / 32]


def test_experts_and_recurrent_state_are_given_where_there_are_any(info):
    facts = info(tiny("qwen3_5_moe").folder)
    assert facts["experts"] == "3 chosen of 6 in 3 layers"
    assert facts["attention"] == "4 heads and 1 KV heads of size 32 in 1 layer"
    snapshot = 2 * (2 * 14 * 24) * 4  # layers, each head's matrix, and the bytes of a float
    assert numbers(facts["recurrent state"])[0] >= snapshot
    assert not {"experts", "recurrent state"} & info(tiny("llama").folder).keys()


def test_a_gguf_file_is_described_as_its_folder_is(info, tmp_path):
    write_gguf(tmp_path / "model.gguf", "llama")
    assert info(tmp_path / "model.gguf") == info(tiny("llama").folder)


@pytest.mark.hub
def test_a_model_on_the_hub_is_described_without_its_weights(info, monkeypatch):
    monkeypatch.delattr("kvext.loading.description.SafetensorsFiles")
    facts = info(SMOL_135M)
    assert (facts["parameters"], facts["K/V a token"]) == ("134,515,008", "23,040 bytes")


def test_what_is_no_model_is_refused(tmp_path, capsys):
    assert main(["info", str(tmp_path)]) == main(["info", "--revision=main"]) == 1
    no_config, no_model = capsys.readouterr().err.splitlines()
    assert "has no config.json" in no_config
    assert "--revision needs a model" in no_model
