import json
import shutil

import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvext
from kvext.ops import native
from tests.checkpoints import EOS, assert_close, longrope, new_generator, random_tokens, tiny

Q_PROJ = "model.layers.1.self_attn.q_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def assert_loads(checkpoint):
    checkpoint.assert_exact(new_generator(checkpoint.load(), random_tokens(70)))


def with_tensors(checkpoint, folder, change):
    edited = checkpoint.edited(folder)
    tensors = load_file(checkpoint.folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return edited


def test_a_sharded_checkpoint_loads():
    checkpoint = tiny("llama", shard_size="30KB")
    assert len(list(checkpoint.folder.glob("*.safetensors"))) > 3
    assert_loads(checkpoint)


def test_rope_settings_load_as_older_transformers_wrote_them(tmp_path):
    rope = json.loads((tiny("llama3").folder / "config.json").read_text())["rope_parameters"]
    rope["type"] = rope.pop("rope_type")
    theta = rope.pop("rope_theta")
    assert_loads(
        tiny("llama3").edited(tmp_path, ["rope_parameters"], rope_theta=theta, rope_scaling=rope)
    )


def test_a_config_saved_on_windows_loads_from_any_folder_name(tmp_path, monkeypatch):
    checkpoint = tiny("llama").edited(tmp_path / "my modèle 模型")
    path = checkpoint.folder / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoint.folder = "~/my modèle 模型"
    assert_loads(checkpoint)


@pytest.mark.parametrize("old_name", ["su", "yarn", "longrope"])
def test_phi3_loads_under_its_old_rope_names_and_the_top_threshold_wins(tmp_path, old_name):
    rope = longrope(8, old_name, original_max_position_embeddings=4096)
    del rope["rope_type"], rope["rope_theta"]
    assert_loads(tiny("phi3_narrow").edited(tmp_path, ["rope_parameters"], rope_scaling=rope))


def test_phi4_mini_loads_with_its_rotary_share_at_the_top(tmp_path):
    released = {"rope_scaling": longrope(48), "partial_rotary_factor": 0.75}
    assert_loads(tiny("phi4_mini").edited(tmp_path, ["rope_parameters"], **released))


def test_an_empty_rope_scaling_counts_as_absent(tmp_path):
    assert_loads(tiny("phi3_narrow").edited(tmp_path, rope_scaling={}))


def test_mistral_may_name_the_layers_that_have_a_window(tmp_path):
    checkpoint = tiny("mistral").edited(
        tmp_path, layer_types=["full_attention", "sliding_attention"]
    )
    checkpoint.reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_loads(checkpoint)


def test_qwen_derives_its_windows_without_layer_types(tmp_path):
    assert_loads(tiny("qwen2_windowed").edited(tmp_path / "on", ["layer_types"]))
    assert_loads(
        tiny("qwen2").edited(
            tmp_path / "off", ["layer_types"], sliding_window=5, max_window_layers=0
        )
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("phi3_narrow", {"rope_parameters": longrope(7)}, "short_factor has 7 entries, .* 8"),
        ("phi3_narrow", {"rope_parameters": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": longrope(8)}, "rope_type is 'longrope'"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function is 'gelu'"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok is 3"),
        ("phimoe", {"num_local_experts": 7}, "gate.weight has shape"),
        ("qwen3", {"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_family_refuses_what_it_does_not_implement(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny(name).edited(tmp_path, **changes).load()


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "phi3_narrow", "gpt2"])
def test_other_families_ignore_llamas_keys(tmp_path, name):
    assert_loads(tiny(name).edited(tmp_path, mlp_bias=True, lm_head_bias=True, num_local_experts=4))


def test_llama_ignores_foreign_keys(tmp_path):
    foreign = {
        "sliding_window": 4,
        "partial_rotary_factor": 0.5,
        "n_layer": 9,
        "lm_head_bias": True,
    }
    assert_loads(tiny("llama").edited(tmp_path, **foreign))


def test_a_tied_head_may_be_stored_under_either_name(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    assert_loads(with_tensors(tiny("llama_tied"), tmp_path, rename))


def test_a_head_of_its_own_wins_over_a_config_that_says_tied(tmp_path):
    assert_loads(tiny("llama").edited(tmp_path, tie_word_embeddings=True))


def test_generation_config_sets_the_search_defaults(tmp_path):
    checkpoint = tiny("llama").edited(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.9}')
    options = kvext.GeneratorParams(checkpoint.load()).get_search_options()
    assert (options["do_sample"], options["top_p"], options["max_length"]) == (True, 0.9, 8192)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma', but kvext implements only llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is LlamaForSequenceClass"),
        ({"is_causal": False}, "is_causal is false"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "dynamic"}}, "type is 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "48"}, "hidden_size must be an integer"),
        ({"vocab_size": 10**12}, "vocab_size is 1000000000000"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* but the config has 1 layer"),
        ({"num_key_value_heads": 2}, "3 heads are no multiple of its 2 KV heads"),
        ({"head_dim": 20}, "head size is 20"),
        ({"intermediate_size": 80}, r"shape \[72, 48\], but the config implies \[80, 48\]"),
        ({"eos_token_id": 131}, "eos_token_id is 131"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny("llama").edited(tmp_path, **changes).load()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(Q_PROJ), f"no tensor {Q_PROJ}"),
        (lambda t: t.pop("lm_head.weight"), "no tensor lm_head.weight"),
        (lambda t: t.update({Q_PROJ: t[Q_PROJ][:40]}), rf"{Q_PROJ} has shape \[40, 48\]"),
        (lambda t: t.update({Q_PROJ: t[Q_PROJ].to(torch.int8)}), f"{Q_PROJ} is torch.int8"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        with_tensors(tiny("llama"), tmp_path, change).load()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-9], "config.json in .* is not valid JSON"),
        ("config.json", lambda _: LFS_POINTER, "lfs pull"),
        ("generation_config.json", lambda _: b'{"top_p": 2}', "generation_config.json in .*top_p"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("model.safetensors", lambda data: data[:-100], "damaged or cut short"),
        ("model.safetensors", lambda _: b"", "damaged or cut short"),
        ("model.safetensors", lambda _: LFS_POINTER, "lfs pull"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, damage, message):
    checkpoint, path = tiny("llama").edited(tmp_path), tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ValueError, match=message):
        checkpoint.load()


def test_a_missing_shard_and_one_outside_the_folder_are_named(tmp_path):
    checkpoint = tiny("llama", shard_size="30KB").edited(tmp_path)
    shard = next(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"has no {shard.name}: fetch it again"):
        checkpoint.load()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(ValueError, match="outside the model's folder"):
        checkpoint.load()


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_link_to_nothing_is_not_taken_for_an_absent_file(tmp_path, name):
    checkpoint = tiny("llama").edited(tmp_path)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(ValueError, match=f"{name} in .* is a link to nothing"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("held", "remedy"),
    [
        ("snapshots", "under snapshots"),
        ("adapter_config.json", "kvext.Adapters"),
    ],
)
def test_a_folder_of_another_kind_is_named(tmp_path, held, remedy):
    (tmp_path / held).touch()
    with pytest.raises(ValueError, match=f"has no config.json: .*{remedy}"):
        kvext.Model(tmp_path)


def test_a_pad_id_outside_the_vocabulary_gives_way_to_the_stop_id(tmp_path):
    checkpoint = tiny("llama").edited(tmp_path, pad_token_id=131)
    (tmp_path / "generation_config.json").unlink()
    generator = new_generator(checkpoint.load(), [[5, 6], [7, EOS]], batch_size=2)
    assert_close(generator.get_logits()[1, 0], checkpoint.logits([7]))


def test_a_wrong_source_says_what_it_should_be(tmp_path):
    with pytest.raises(ValueError, match="no model folder at"):
        kvext.Model(tmp_path / "absent")
    with pytest.raises(ValueError, match="is a file: give the folder"):
        kvext.Model(tiny("llama").folder / "config.json")
    with pytest.raises(TypeError, match="source must be"):
        kvext.Model(None)


def test_a_hub_id_that_cannot_be_fetched_names_both_readings(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"'models/absent' is not a folder, and .* hub"):
        kvext.Model("models/absent")


def test_the_hubs_cache_of_links_loads_offline_and_a_lost_download_is_named(monkeypatch, tmp_path):
    checkpoint, repository = tiny("llama"), tmp_path / "models--someone--tiny"
    snapshot = repository / "snapshots" / ("0" * 40)
    for folder in snapshot, repository / "refs":
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    for blob in shutil.copytree(checkpoint.folder, repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for source in snapshot, "someone/tiny":
        checkpoint.assert_exact(new_generator(kvext.Model(source, "cpu", "float32"), [5, 6]))
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="check the network"):
        kvext.Model("someone/tiny")


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "intermediate_size", "head_dim"])
@pytest.mark.parametrize("size", [2**24, 2**40])
def test_an_absurd_size_is_refused_before_memory_is_taken(tmp_path, key, size):
    checkpoint, process = tiny("llama").edited(tmp_path, **{key: size}), psutil.Process()
    before = process.memory_info().rss
    with pytest.raises(ValueError, match=r"but (must be|kvext needs|the config implies)") as error:
        checkpoint.load()
    assert error.tb  # which keeps alive whatever was allocated
    assert process.memory_info().rss - before < 16 << 20


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [({"a": 2**31}, "damaged.*the id 2147483648"), ({"b": 0}, "cannot encode this text")],
)
def test_a_vocabulary_at_odds_with_itself_is_named(tmp_path, vocabulary, message):
    broken = tokenizers.Tokenizer(tokenizers.models.BPE({"b": 0}, [], unk_token="?"))
    definition = json.loads(broken.to_str())
    definition["model"]["vocab"] = vocabulary
    (tiny("llama").edited(tmp_path).folder / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(ValueError, match=message):
        kvext.Tokenizer(tmp_path).encode("a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"device": "mps"}, "device is 'mps'"), ({"dtype": "int8"}, "dtype is 'int8'")],
)
def test_an_unknown_device_or_dtype_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        kvext.Model(tiny("llama").folder, **arguments)


@pytest.mark.parametrize(("built", "message"), [(False, "without CUDA"), (True, "no CUDA device")])
def test_cuda_says_what_it_lacks_and_auto_falls_back(monkeypatch, built, message):
    monkeypatch.setattr(native, "has_cuda_build", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=message):
        tiny("llama").load("cuda")
    assert tiny("llama").load("auto").device_type == "CPU"
