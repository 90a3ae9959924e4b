"""Int8 K/V, and layers whose keys or values need a wider type."""

import copy
import functools
import itertools
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import kvext
from kvext.nn import cache_types
from tests.checkpoints import (
    NO_EOS,
    Checkpoint,
    assert_close,
    generate,
    mean_kl,
    new_folder,
    new_generator,
    random_tokens,
    randomise,
    tiny,
)
from tests.editing.faults import assert_pool_is_sound

TOKENS = random_tokens(200)


@functools.cache
@torch.no_grad()
def qwen(k_bias=0, v_scale=1, v_bias=0, channel=0, v_spread=1, stored=torch.float32):
    """Only its first layer is changed."""
    reference = copy.deepcopy(tiny("qwen2", stored).reference)
    attention = reference.model.layers[0].self_attn
    if k_bias:
        attention.k_proj.bias.view(-1, 2, 32)[:, :, -1] = k_bias
        attention.q_proj.bias.view(-1, 2, 32)[:, :, -1] = 20
    if v_bias:
        attention.v_proj.bias += v_bias
        columns = attention.o_proj.weight.view(448, -1, 64)
        columns -= columns.mean(2, keepdim=True)
    if channel:  # large keys that come from the residual stream, and not from a bias
        reference.model.embed_tokens.weight[:, 0] = 1.5
        attention.k_proj.weight.view(-1, 2, 32, 448)[:, :, -1, 0] = channel
        attention.q_proj.weight.view(-1, 2, 32, 448)[:, :, -1, 0] = 1
    for part in attention.v_proj.weight, attention.v_proj.bias:
        part[:24] /= v_spread
    attention.o_proj.weight.view(448, -1, 64)[..., :24] *= v_spread
    attention.v_proj.weight *= v_scale
    attention.v_proj.bias *= v_scale
    attention.o_proj.weight /= v_scale
    copy.deepcopy(reference).to(stored).save_pretrained(folder := new_folder())
    return Checkpoint(folder, reference)


def divergence(checkpoint, model):
    """Over a prefill, and over steps of one token."""
    generator = new_generator(model, TOKENS[:190])
    logits = list(generator.get_output("logits")[0])
    for token in TOKENS[190:]:
        generator.append_tokens([token])
        logits.append(generator.get_logits()[0, 0])
    expected = checkpoint.all_logits(TOKENS)
    return max(mean_kl(expected, logits), mean_kl(expected[190:], logits[190:]))


def types_of(model):
    return [cache.dtype for cache in model.core.runtime.storage.caches.values()]


@pytest.mark.parametrize(
    "change",
    [
        {"k_bias": 400},
        {"k_bias": 40},
        {"channel": 3},
        {"v_bias": 1000},
        {"v_scale": 2**15},
        {"v_scale": 2**-22},
    ],
    ids=str,
)
def test_a_layer_that_float16_cannot_hold_takes_float32(change):
    model = qwen(**change).load(dtype="auto")
    assert types_of(model) == [torch.float32, torch.float16]
    assert divergence(qwen(**change), model) < 1e-4


def test_large_keys_cost_a_16_bit_model_no_accuracy_on_cuda(cuda):
    checkpoint = qwen(k_bias=400, stored=torch.float16)
    assert divergence(checkpoint, checkpoint.load(cuda, "auto")) < 1e-4


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_values_that_float16_cannot_hold_give_the_right_logits_on_cuda(cuda):
    checkpoint = qwen(v_scale=2**15, stored=torch.float16)
    # The output matrix has lost bits to float16, so the oracle must have the stored weights.
    load = transformers.AutoModelForCausalLM.from_pretrained
    checkpoint = Checkpoint(checkpoint.folder, load(checkpoint.folder, dtype=torch.float32))
    assert divergence(checkpoint, checkpoint.load(cuda, "auto")) < 1e-4


@functools.cache
@torch.no_grad()
def loud_gemma():
    """Return a float16 Gemma 3 whose MLPs and updates pass 65504, as the real ones' do."""
    config = copy.deepcopy(tiny("gemma3").reference.config)
    config.hidden_size, config.intermediate_size, config.num_attention_heads = 64, 96, 4
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(reference, torch.float16)
    for layer in reference.model.layers:
        for matrix in layer.mlp.gate_proj, layer.mlp.up_proj:
            matrix.weight *= 512
        for norm in layer.post_attention_layernorm, layer.post_feedforward_layernorm:
            norm.weight.copy_((norm.weight * 2**13 + 2**15).half())
    copy.deepcopy(reference).half().save_pretrained(folder := new_folder())
    return Checkpoint(folder, reference)


def assert_right_at_each_size_of_step(checkpoint, model):
    tokens, generator = random_tokens(3 + 40 + 260), new_generator(model)
    expected = checkpoint.all_logits(tokens)
    for end in 3, 43, len(tokens):
        generator.append_tokens(tokens[generator.token_count() : end])
        assert mean_kl([expected[end - 1]], generator.get_logits()[0]) < 1e-4


def test_activations_beyond_float16s_range_give_the_right_logits(each_device):
    assert_right_at_each_size_of_step(loud_gemma(), loud_gemma().load(each_device, "auto"))


@pytest.mark.parametrize(
    "change",
    [{}, {"k_bias": 200}, {"v_bias": 200}, {"v_scale": 2**15}, {"channel": 3}, {"v_spread": 20}],
    ids=str,
)
def test_int8_stays_near_float32(each_device, change):
    model = qwen(**change).load(each_device, "auto", cache_dtype="int8")
    is_biased = any(key != "v_scale" for key in change)
    assert [dtype == torch.int8 for dtype in types_of(model)] == [not is_biased, True]
    assert divergence(qwen(**change), model) < 5e-3


def test_a_model_that_mostly_outgrows_int8_says_so(monkeypatch):
    monkeypatch.setitem(cache_types._MOST_NOISE, torch.int8, 0)
    with pytest.warns(UserWarning, match="2 of 2 layers have keys or values that int8 cannot hold"):
        qwen().load(cache_dtype="int8")


def test_an_adapter_that_outgrows_a_layers_type_is_reported(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.ones(1, 448), name.format("B"): torch.full((64, 1), 1e4)}
    safetensors.torch.save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.warns(RuntimeWarning, match="layer 1's keys and values .* float16"):
        kvext.Adapters(qwen().load(dtype="auto")).load(tmp_path, "large")
    with warnings.catch_warnings(action="error"):
        kvext.Adapters(qwen().load()).load(tmp_path, "large")


def test_int8_takes_little_over_half_the_bytes():
    sizes = []
    for kind in "auto", "int8":
        with new_generator(model := tiny("qwen3").load(dtype="auto", cache_dtype=kind), TOKENS):
            sizes.append(model.cache_stats().used_bytes)
    assert sizes[1] / sizes[0] == (128 + 4) / 256


@pytest.mark.parametrize("name", ["phi3_narrow", "qwen2_windowed", "llama_odd", "qwen3_5"])
def test_edits_of_int8_equal_a_fresh_pass_at_that_precision(each_device, name, tmp_path):
    load = functools.partial(tiny(name).load, each_device, cache_dtype="int8", prefix_cache=False)
    generator = new_generator(model := load(), TOKENS[:37], **NO_EOS)
    assert set(types_of(model)) == {torch.int8}
    generate(generator, 5)
    generator.rewind_to(21)
    generator = generator.fork()
    generator.append_tokens(TOKENS[50:53])
    generator.save(path := tmp_path / "state")
    loaded = kvext.Generator.load(load(), path)
    for each in generator, loaded:
        tokens = generate(each, 3)
        assert_close(each.get_logits(), new_generator(load(), tokens).get_logits())
    assert_pool_is_sound(model)


@pytest.mark.parametrize("kind", ["auto", "int8"])
def test_compaction_moves_every_type_of_layer(each_device, kind):
    models = qwen(k_bias=200).load(each_device, "auto", cache_dtype=kind), qwen(k_bias=200).load()
    logits = []
    for model in models:
        generator = new_generator(model, TOKENS[:60])
        generator.compact([0, *range(3, 60, 2)])
        generator.append_tokens([5, 6])
        logits.append(generator.get_logits())
    assert mean_kl(*logits) < (5e-3 if kind == "int8" else 1e-4)


def test_kv_that_was_saved_too_coarsely_is_computed_again(tmp_path, monkeypatch):
    checkpoint, path = qwen(k_bias=400), tmp_path / "state"
    with monkeypatch.context() as patch:
        patch.setattr("kvext.nn.cache_types.CacheTypes._holds", lambda *_: True)
        new_generator(checkpoint.load(dtype="auto"), TOKENS).save(path)
    loaded = kvext.Generator.load(model := checkpoint.load(dtype="auto"), path)
    assert np.array_equal(loaded.get_sequence(0), TOKENS)
    assert mean_kl(checkpoint.logits(TOKENS), loaded.get_logits()) < 1e-4
    assert model.cache_stats().computed_tokens == len(TOKENS)


def with_int8_only_in(monkeypatch, layers):
    holds = cache_types.CacheTypes._holds

    def only_there(self, index, dtype, *more):
        return (dtype != torch.int8 or index in layers) and holds(self, index, dtype, *more)

    monkeypatch.setattr(cache_types.CacheTypes, "_holds", only_there)


@pytest.mark.filterwarnings("ignore:.* int8 cannot hold")
@pytest.mark.parametrize("name", ["gemma3", "qwen2_windowed", "llama"])
def test_every_layer_that_takes_int8_saves_memory(name, monkeypatch):
    def loaded(layers):
        """Return the layers that take int8, if those could, and the bytes that a row then holds."""
        with monkeypatch.context() as patch:
            with_int8_only_in(patch, layers)
            model = tiny(name).load(dtype="auto", cache_dtype="int8")
        with new_generator(model, TOKENS[:16]):
            n_bytes = model.cache_stats().used_bytes
        return {i for i, dtype in enumerate(types_of(model)) if dtype == torch.int8}, n_bytes

    n_layers = tiny(name).reference.config.num_hidden_layers
    for flags in itertools.product([False, True], repeat=n_layers):
        taken, n_bytes = loaded(set(itertools.compress(range(n_layers), flags)))
        assert all(n_bytes < loaded(taken - {layer})[1] for layer in taken)
    assert len(taken) == n_layers


def test_a_file_with_int8_where_it_saves_nothing_still_loads(tmp_path, monkeypatch):
    with_int8_only_in(monkeypatch, {0})
    load = functools.partial(tiny("gemma3").load, dtype="auto", cache_dtype="int8")
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("kvext.core.row_sizes", lambda _, types: [-len(set(types.values()))])
        generator = new_generator(model := load(), TOKENS[:40])
    assert types_of(model)[0] == torch.int8
    generator.save(path := tmp_path / "state")
    with pytest.warns(UserWarning, match="in the others it would save no memory"):
        loaded = kvext.Generator.load(model := load(), path)
    assert torch.int8 not in types_of(model)
    for each in generator, loaded:
        each.append_tokens([5])
    assert mean_kl(generator.get_logits(), loaded.get_logits()) < 1e-4
    assert model.cache_stats().computed_tokens == 1
