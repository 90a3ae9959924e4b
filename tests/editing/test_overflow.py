"""K/V beyond float16's range that the estimate at load has missed: the layer is widened."""

import copy
import functools
import itertools
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

import kvext
from kvext.nn import cache_types
from tests.checkpoints import (
    NO_EOS,
    Checkpoint,
    generate,
    mean_kl,
    new_folder,
    new_generator,
    random_tokens,
    tiny,
)
from tests.editing.faults import assert_pool_is_sound, fails, stages
from tests.test_cuda_step import assert_one_wait_a_step

LOUD = 7
QUIET = [token for token in random_tokens(800) if token != LOUD]
HALF, FULL = torch.float16, torch.float32


@functools.cache
@torch.no_grad()
def loud(name="llama", part="v"):
    """Return a float16 model in whose first layer only the token LOUD overflows.

    One output takes the difference of two channels, which are equal in every probe of the estimate
    and in every other token.
    """
    reference = copy.deepcopy(tiny(name, HALF).reference)
    embedding, layer = reference.model.embed_tokens.weight, reference.model.layers[0]
    attention = layer.self_attn
    signs = cache_types._signs(4, embedding.shape[1]).T
    pairs = itertools.combinations(range(len(signs)), 2)
    a, b = next((a, b) for a, b in pairs if torch.equal(signs[a], signs[b]))
    embedding[:, b] = embedding[:, a]
    embedding[LOUD, a], embedding[LOUD, b] = 2, -2
    layer.input_layernorm.weight[[a, b]] = 1
    size = attention.head_dim
    weight = (attention.v_proj if part == "v" else attention.k_proj).weight
    weight[size - 1, a], weight[size - 1, b] = 2**15, -(2**15)
    if part == "v":
        attention.o_proj.weight[:, size - 1 :: size] *= 2**-14
    else:  # Rope mixes this element with another.
        attention.q_proj.weight[size // 2 - 1 :: size // 2] *= 2**-15
    copy.deepcopy(reference.half()).save_pretrained(folder := new_folder())
    rotary = tiny(name, HALF).reference.model.rotary_emb  # Its frequencies must not be rounded.
    reference.float().model.rotary_emb = rotary
    return Checkpoint(folder, reference)


def first_type(model):
    return model.core.runtime.storage.caches[0].dtype


def assert_right(checkpoint, generator):
    expected = checkpoint.logits(generator.get_sequence(0))
    assert mean_kl([expected], generator.get_logits()[0]) < 1e-4


@pytest.mark.parametrize("n_before", [0, 70], ids=["recorded", "prefill"])
@pytest.mark.parametrize(("name", "part"), [("llama", "v"), ("llama", "k"), ("gemma3", "v")])
def test_a_layer_that_overflows_is_widened_and_every_row_stays_right(
    each_device, name, part, n_before
):
    checkpoint = loud(name, part)
    generator = new_generator(model := checkpoint.load(each_device, "auto"), QUIET[:40], **NO_EOS)
    twin = generator.fork()
    assert first_type(model) == HALF
    generator.append_tokens([*QUIET[40 : 40 + n_before], LOUD])
    assert_right(checkpoint, generator)
    appended = checkpoint.all_logits(generator.get_sequence(0))[40:]
    assert mean_kl(appended, generator.get_output("logits")[0]) < 1e-4
    assert [cache.dtype for cache in model.core.runtime.storage.caches.values()][:2] == [FULL, HALF]
    twin.append_tokens([5])
    assert_right(checkpoint, twin)
    generate(generator, 2)
    generator.rewind_to(41 + n_before)
    assert_right(checkpoint, generator)
    assert_pool_is_sound(model)


def test_a_score_that_overflows_in_a_later_pass_gives_each_token_once():
    tokens = [*QUIET[:60], LOUD, *QUIET[60:80]]
    generator = new_generator(loud().load(dtype="auto"), tokens[:10], chunk_size=16)
    expected = torch.from_numpy(loud().all_logits(tokens)[9:-1]).log_softmax(1)
    expected = expected[range(len(expected)), tokens[10:]]
    np.testing.assert_allclose(generator.score(tokens[10:]), expected, atol=0.02)


def test_prompts_beside_one_that_overflows_get_the_tokens_of_float32():
    prompts = [QUIET[:20], QUIET[:50], [*QUIET[:45], LOUD, 5], QUIET[30:60]]
    results = []
    for dtype in "auto", "float32":
        model = loud().load(dtype=dtype)
        results.append([list(r.tokens) for r in model.generate_many(prompts, 6, batch_size=2)])
        assert first_type(model) == FULL
    assert results[0] == results[1]


def test_attention_weights_count_no_pass_twice():
    weights = []
    for dtype in "auto", "float32":
        generator = new_generator(model := loud().load(dtype=dtype), QUIET[:40], chunk_size=16)
        generator.set_logits(np.eye(model.vocab_size, dtype=np.float32)[None, [LOUD]])
        generator.generate_next_token()  # That token has not run yet.
        assert first_type(model) == (HALF if dtype == "auto" else FULL)
        weights.append(generator.get_attention(30))
    np.testing.assert_allclose(*weights, atol=2e-3)


def compacted(model):
    generator = new_generator(model, QUIET[:60], **NO_EOS)
    generator.compact([0, *range(3, 60, 2)])
    return generator


def test_a_compacted_rows_tree_can_be_followed_after_another_row_overflows():
    logits = []
    for model in loud().load(dtype="auto"), loud().load():
        generator = compacted(model)
        generator.get_tree_logits([5, 6, 8, 9], [-1, -1, 1, 2])
        new_generator(model, [LOUD])
        generator.append_tokens([6, 8, 10])
        logits.append(generator.get_logits())
        assert_pool_is_sound(model)
    assert mean_kl(*logits) < 1e-4


def test_pages_on_disk_stay_right_across_an_overflow(tmp_path):
    for _ in range(2):
        model = loud().load(dtype="auto", cache_dir=tmp_path)
        for tokens in QUIET[:40], [*QUIET[:36], LOUD, *QUIET[40:70]]:
            assert_right(loud(), new_generator(model, tokens))
        model.flush_cache()


def test_compacted_rows_keep_their_kv_through_an_overflow(each_device):
    logits = []
    for model in loud().load(each_device, "auto"), loud().load():
        generator = compacted(model)
        twin = generator.fork()
        generator.append_tokens([LOUD, 5])
        twin.append_tokens([6])
        logits.append([generator.get_logits()[0, 0], twin.get_logits()[0, 0]])
        assert_pool_is_sound(model)
    assert mean_kl(*logits) < 1e-4


def test_an_overflow_is_refused_if_compacted_rows_would_not_fit(each_device):
    page_bytes = loud().load(each_device, "auto").core.runtime.storage.page_bytes
    model = loud().load(each_device, "auto", max_cache_bytes=5 * page_bytes)
    generator = new_generator(model, QUIET[:60])
    generator.compact(range(2, 60))
    logits, stats = generator.get_logits(), model.cache_stats()
    with pytest.raises(kvext.CacheFullError, match="layer 0 has K/V beyond the range of float16"):
        generator.append_tokens([LOUD])
    assert (first_type(model), model.cache_stats().used_bytes) == (HALF, stats.used_bytes)
    np.testing.assert_array_equal(generator.get_logits(), logits)
    generator.append_tokens([5])
    assert_pool_is_sound(model)


def test_a_widened_pool_stays_within_its_cap():
    cap = 9 * loud().load(dtype="auto").core.runtime.storage.page_bytes
    generator = new_generator(model := loud().load(dtype="auto", max_cache_bytes=cap), [LOUD])
    generator.append_tokens(QUIET[:95])
    with pytest.raises(kvext.CacheFullError):
        generator.append_tokens([5])
    assert model.cache_stats().reserved_bytes == cap


def test_a_saved_row_that_overflows_widens_the_model_that_loads_it(each_device, tmp_path):
    generator = compacted(loud().load(each_device, "auto"))
    generator.append_tokens([LOUD])
    generator.save(path := tmp_path / "state")
    loaded = kvext.Generator.load(model := loud().load(each_device, "auto"), path)
    assert first_type(model) == FULL
    for each in generator, loaded:
        each.append_tokens([5])
    np.testing.assert_array_equal(loaded.get_logits(), generator.get_logits())


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "gemma4"])
def test_recurrent_and_shared_layers_go_on_after_all_layers_are_widened(name):
    generator = new_generator(model := tiny(name).load(dtype="auto"), QUIET[:40])
    runtime = model.core.runtime
    runtime.transactions.run(lambda: runtime.widen(runtime.storage.caches))
    generator.append_tokens([5, 6])
    generator.rewind_to(41)
    tiny(name).assert_exact(generator)
    assert_pool_is_sound(model)


def test_a_call_that_another_thread_widens_under_starts_again(monkeypatch):
    model = loud().load(dtype="auto")
    generator, expected = compacted(model), compacted(loud().load())
    generator.set_search_options(chunk_size=16)
    transactions = model.core.runtime.transactions
    let_others_in = transactions.let_others_in

    def let_an_overflow_in():
        if first_type(model) == HALF:
            (thread := threading.Thread(target=new_generator, args=(model, [LOUD]))).start()
            while thread.is_alive():
                let_others_in()

    monkeypatch.setattr(transactions, "let_others_in", let_an_overflow_in)
    for each in generator, expected:
        each.append_tokens(QUIET[100:140])
    assert first_type(model) == FULL
    assert mean_kl(expected.get_logits(), generator.get_logits()) < 1e-4
    assert_pool_is_sound(model)


@pytest.mark.slow
def test_an_overflow_that_is_cut_short_anywhere_leaves_a_compacted_row_right():
    def prepared(dtype="auto"):
        generator = compacted(model := loud().load(dtype=dtype))
        return model, generator, functools.partial(generator.append_tokens, [LOUD])

    _, reference, append = prepared("float32")
    append()
    for stage in stages(prepared()[2])[::9]:
        model, generator, append = prepared()
        fails(append, stage, KeyboardInterrupt, model)
        if generator.token_count() < reference.token_count():
            append()
        assert mean_kl(reference.get_logits(), generator.get_logits()) < 1e-4
        assert_pool_is_sound(model)


@pytest.mark.filterwarnings("ignore:with .* keys and values")
def test_an_adapter_that_overflows_widens_its_layer(each_device, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.ones(1, 48), name.format("B"): torch.full((16, 1), 3e4)}
    safetensors.torch.save_file(weights, tmp_path / "adapter_model.safetensors")
    generator = new_generator(model := tiny("llama", HALF).load(each_device, "auto"), QUIET[:9])
    (adapters := kvext.Adapters(model)).load(tmp_path, "large")
    assert first_type(model) == HALF
    generator.set_active_adapter(adapters, "large")
    generator.get_logits()
    assert first_type(model) == FULL


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma4", "ministral3", "gpt2"])
def test_a_gpu_does_not_wait_for_the_flags_if_the_weights_rule_an_overflow_out(cuda, name):
    generator = new_generator(tiny(name, HALF).load(cuda, "auto"), QUIET[:3], **NO_EOS)
    assert_one_wait_a_step(generator)
