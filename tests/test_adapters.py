import json
import shutil

import numpy as np
import pytest
import torch

import kvext
from kvext.cli.main import main
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    EOS,
    NO_EOS,
    TOLERANCE,
    assert_close,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import ERRORS, assert_pool_is_sound, fails, stages
from tests.search.test_turns import drained, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def loaded(model, **adapters):
    shelf = kvext.Adapters(model)
    for name, adapter in adapters.items():
        shelf.load(adapter.folder, name)
    return shelf


def assert_greedy(checkpoint, prompt, tokens):
    assert tokens
    for index, token in enumerate(tokens):
        logits = checkpoint.logits(prompt + tokens[:index])
        assert logits[token] > np.delete(logits, EOS).max() - TOLERANCE


@pytest.mark.parametrize(
    ("name", "targets", "settings"),
    [
        ("llama_biased", "all-linear", {}),
        ("llama", ("k_proj", "up_proj"), {"r": 37, "use_rslora": True}),
        (
            "llama",
            "all-linear",
            {"rank_pattern": (("v_proj", 1),), "alpha_pattern": ((r"1\.mlp\.down_proj", 30),)},
        ),
        ("llama", ("embed_tokens", "lm_head"), {}),
        ("llama_tied", ("lm_head",), {}),
        ("qwen3", "all-linear", {"layers_to_transform": None}),
        ("phi3_narrow", "all-linear", {}),
        ("gpt2", "all-linear", {}),
        ("lfm2", "all-linear", {}),
        ("qwen3_5", "all-linear", {}),
        (
            "qwen3_5_moe",
            ("q_proj", "in_proj_qkv", "shared_expert.up_proj", "shared_expert.down_proj"),
            {},
        ),
        ("granite4", "all-linear", {}),
        ("ministral3", "all-linear", {}),
        ("gemma4", ("q_proj", "k_proj", "o_proj", "gate_proj", "down_proj"), {}),
    ],
)
def test_it_is_exact_against_peft_when_switched_at_any_time(each_device, name, targets, settings):
    base, adapter = tiny(name), tiny_adapter(name, targets, **settings)
    model = base.load(each_device)
    adapters, generator = (
        loaded(model, a=adapter),
        new_generator(model, random_tokens(T - 2), **NO_EOS),
    )
    assert np.abs(adapter.logits([5, 6]) - base.logits([5, 6])).max() > 10 * TOLERANCE
    for chosen, oracle in [("a", adapter), (None, base), ("a", adapter)]:
        generator.set_active_adapter(adapters, chosen)
        oracle.assert_exact(generator)
        generate(generator, 3)
        oracle.assert_exact(generator)
    generator.rewind_to(17)
    adapter.assert_exact(generator.fork())
    expected = torch.tensor(adapter.logits([*random_tokens(T - 2)[:17], 5])).log_softmax(0)[6]
    assert_close(generator.score([5, 6])[1], expected)


def test_an_adapted_embedding_leaves_appended_vectors_alone(each_device):
    adapter, model = (
        tiny_adapter("llama", ("embed_tokens", "lm_head")),
        tiny("llama").load(each_device),
    )
    generator, vectors = new_generator(model), torch.randn(2, 48)
    generator.set_active_adapter(loaded(model, a=adapter), "a")
    generator.append_tokens([5, 6])
    generator.append_embeddings(vectors)
    with torch.no_grad():
        whole = torch.cat([adapter.reference.get_input_embeddings()(torch.tensor([5, 6])), vectors])
        expected = adapter.reference(inputs_embeds=whole[None]).logits[0, -1]
    assert_close(generator.get_logits()[0, 0], expected)


def test_it_runs_in_sixteen_bits_and_on_quantised_weights(each_device):
    adapter, tokens = tiny_adapter("llama3"), random_tokens(9)
    for stored, quantize in (torch.float16, None), (torch.float32, "int8"):
        model = tiny("llama3", stored).load(each_device, "auto", quantize=quantize)
        generator = new_generator(model, tokens)
        generator.set_active_adapter(loaded(model, a=adapter), "a")
        assert mean_kl([adapter.logits(tokens)], generator.get_logits()[0]) < 2e-3


def test_one_batch_mixes_adapters_and_shares_no_pages_between_them(each_device):
    base, one, two = (
        tiny("llama"),
        tiny_adapter("llama"),
        tiny_adapter("llama", ("lm_head", "q_proj"), 1),
    )
    model, prompt = base.load(each_device), random_tokens(35)
    adapters, names = loaded(model, one=one, two=two), ["one", None, "two", "one"]
    for _ in range(2):
        prompts = [{"prompt": prompt, "adapter": (adapters, name)} for name in names]
        for name, result in zip(names, model.generate_many(prompts, 4, **NO_EOS), strict=True):
            assert_greedy({None: base, "one": one, "two": two}[name], prompt, result.tokens)
    assert model.cache_stats().computed_tokens == (3 * 35 + 1 + 4 * 3) + 4 * (3 + 3)


def test_a_turn_has_its_adapter():
    model, adapter = tiny("llama").load(), tiny_adapter("llama")
    engine, held = kvext.Engine(model), []
    options = kvext.TurnOptions(request := engine.create_request())
    options.set_max_generated_tokens(3), options.set_min_generated_tokens(3)
    for name, oracle in ("a", adapter), (None, tiny("llama")):
        options.set_active_adapter(loaded(model, a=adapter), name)
        request.begin_turn(prompt := random_tokens(20), options)
        assert_greedy(oracle, held + prompt, tokens := tokens_of(drained(engine)))
        held += prompt + tokens


def test_a_line_of_a_file_names_its_adapter(tmp_path):
    adapter, (source, target) = tiny_adapter("phi3_narrow"), (tmp_path / "in", tmp_path / "out")
    source.write_text(
        '{"prompt": [5], "adapter": "a", "min_length": 99}\n{"prompt": [5], "adapter": "b"}'
    )
    files = ["--input", source, "--output", target, "--adapter", f"a={adapter.folder}"]
    assert (
        main(
            [
                "generate",
                *map(str, [talker().folder, *files]),
                "--max-new-tokens",
                "4",
                "--dtype",
                "float32",
            ]
        )
        == 1
    )
    good, bad = map(json.loads, target.read_text().splitlines())
    assert_greedy(adapter, [5], good["tokens"])
    assert "no adapter is named 'b'" in bad["error"]


def test_a_saved_state_needs_its_own_adapter(tmp_path):
    adapter, model = tiny_adapter("llama"), tiny("llama").load()
    generator = new_generator(model, random_tokens(20), **NO_EOS)
    generator.set_active_adapter(adapters := loaded(model, a=adapter), "a")
    adapters.unload("a")
    generate(generator, 2)
    generator.save(tmp_path / "state")
    adapters.load(tiny_adapter("llama", seed=1).folder, "a")
    with pytest.raises(ValueError, match="saved with an adapter"):
        kvext.Generator.load(model, tmp_path / "state")
    adapters.load(adapter.folder, "another name")
    before, again = (
        model.cache_stats().computed_tokens,
        kvext.Generator.load(model, tmp_path / "state"),
    )
    adapter.assert_exact(again)
    assert model.cache_stats().computed_tokens == before + 1


def test_a_switch_that_is_cut_short_is_undone_or_done():
    base, adapter, model = tiny("llama"), tiny_adapter("llama"), tiny("llama").load()
    adapters, generator = loaded(model, a=adapter), new_generator(model, random_tokens(20))
    for stage in stages(lambda: generator.set_active_adapter(adapters, "a")):
        generator.set_active_adapter(None, None), generator.get_logits()
        fails(lambda: generator.set_active_adapter(adapters, "a"), stage, ERRORS[stage % 3])
        (adapter if generator.search.options.adapter else base).assert_exact(generator)
        assert_pool_is_sound(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
    ],
)
def test_other_kinds_are_refused_by_name(changes, message, tmp_path):
    shutil.copytree(tiny_adapter("llama").folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        kvext.Adapters(tiny("llama").load()).load(tmp_path, "a")


def test_what_is_for_another_model_or_runtime_is_refused():
    adapters = loaded(tiny("llama").load(), a=tiny_adapter("llama"))
    with pytest.raises(ValueError, match="not for this model"):
        adapters.load(tiny_adapter("qwen3").folder, "b")
    with pytest.raises(ValueError, match="give the peft folder"):
        adapters.load("legal.onnx_adapter", "b")
    with pytest.raises(ValueError, match="Adapters of this model"):
        new_generator(tiny("llama").load()).set_active_adapter(adapters, "a")
