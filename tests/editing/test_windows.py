"""Layer groups: pages behind a window are freed, and every edit stays exact."""

import functools
from dataclasses import replace

import pytest
import torch
import transformers

import kvext
from kvext.runtime.layout import LayerCache, grouped
from kvext.saving import state_file
from tests.checkpoints import (
    NO_EOS,
    PAGE_BYTES,
    assert_close,
    generate,
    new_folder,
    new_generator,
    random_tokens,
    tiny,
)
from tests.editing.faults import assert_pool_is_sound
from tests.editing.machine import edit_at_random

WINDOW, MARGIN = 64, 512
HELD = (WINDOW + MARGIN + 16) // 16 * PAGE_BYTES
TOKENS = random_tokens(1500)


@functools.cache
def mistral():
    edited = tiny("mistral_unwindowed").edited(new_folder(), sliding_window=WINDOW)
    reference = transformers.AutoModelForCausalLM.from_pretrained(edited.folder)
    return replace(edited, reference=reference.eval())


@pytest.fixture
def checkpoint():
    return mistral()


def cost(model, work):
    before = model.cache_stats().computed_tokens
    work()
    return model.cache_stats().computed_tokens - before


@pytest.mark.parametrize("cap", [None, HELD])
def test_a_long_prompt_holds_the_window_and_a_margin_during_the_prefill_too(checkpoint, cap):
    model = checkpoint.load(max_cache_bytes=cap)
    generator = new_generator(model, random_tokens(6000), chunk_size=16 if cap else 0)
    stats = model.cache_stats()
    assert stats.used_bytes <= HELD
    assert stats.reserved_bytes <= 2 * HELD
    checkpoint.assert_exact(generator)


def test_generating_frees_pages_as_it_goes(checkpoint):
    generator = new_generator(model := checkpoint.load(), TOKENS[:550], **NO_EOS)
    generate(generator, 100)
    assert model.cache_stats().used_bytes <= HELD
    checkpoint.assert_exact(generator)


def test_a_rewind_within_the_margin_runs_one_token_and_a_deeper_one_runs_all(checkpoint, model):
    generator = new_generator(model, TOKENS)
    twin = generator.fork()
    for length, n_run in (1500 - MARGIN, 1), (700, 700):
        generator.rewind_to(length)
        assert cost(model, generator.get_logits) == n_run
        checkpoint.assert_exact(generator)
    assert cost(model, lambda: twin.append_tokens([5])) == 1
    checkpoint.assert_exact(twin)
    assert_pool_is_sound(model)


def test_a_prefix_is_reused_wherever_its_window_is_still_there(checkpoint):
    model = checkpoint.load()
    new_generator(model, TOKENS[:1000]).append_tokens(TOKENS[1000:] * 2)
    for length, n_run in (1000, 1000 % 16 + 1), (800, 1), (300, 301):
        generator = new_generator(model)
        assert (
            cost(model, functools.partial(generator.append_tokens, [*TOKENS[:length], 3])) == n_run
        )
        checkpoint.assert_exact(generator)


def test_rows_compute_a_common_prefix_once_however_far_behind_it_lies(checkpoint):
    model = checkpoint.load(prefix_cache=False)
    rows = [TOKENS[:n] + random_tokens(1500 - n, seed) for seed, n in enumerate([900, 900, 96], 1)]
    generator = new_generator(model, rows, batch_size=3)
    assert model.cache_stats().computed_tokens == 1500 + 600 + 1404
    checkpoint.assert_exact(generator, rows)


def test_a_document_that_a_batch_has_shared_serves_later_prompts(checkpoint):
    model, prompts = checkpoint.load(), [TOKENS[:800] + random_tokens(700, s) for s in range(1, 6)]
    list(model.generate_many(prompts, 1, batch_size=2))
    assert model.cache_stats().computed_tokens == 800 + 5 * 700


def test_a_long_append_needs_no_room_for_the_old_margin(checkpoint):
    generator = new_generator(checkpoint.load(max_cache_bytes=HELD + PAGE_BYTES), TOKENS[:1100])
    generator.append_tokens(TOKENS[1100:])
    checkpoint.assert_exact(generator)


def test_a_whole_pass_can_be_read_and_scored(checkpoint):
    generator, expected = (
        new_generator(checkpoint.load(), TOKENS[:700]),
        checkpoint.all_logits(TOKENS),
    )
    assert_close(generator.get_output("logits")[0], expected[:700])
    scores = torch.from_numpy(expected[699:-1]).log_softmax(1)[range(800), TOKENS[700:]]
    assert_close(generator.score(TOKENS[700:]), scores.numpy())


def test_a_saved_state_holds_only_the_kept_pages(checkpoint, tmp_path):
    new_generator(checkpoint.load(), TOKENS).save(path := tmp_path / "state")
    assert path.stat().st_size < HELD + 5 * 4 * len(TOKENS)
    loaded = kvext.Generator.load(model := checkpoint.load(max_cache_bytes=2 * HELD), path)
    for length, n_run in (1200, 1), (100, 100):
        loaded.rewind_to(length)
        assert cost(model, loaded.get_logits) == n_run
        checkpoint.assert_exact(loaded)


def test_an_older_state_loads_into_a_model_with_groups(tmp_path):
    stored = tiny("qwen2_windowed")
    generator = new_generator(model := stored.load(), TOKENS[:100])
    generator.save(path := tmp_path / "state")
    as_version_2(path)
    model.core.runtime.rows.geometry.margin = 2
    loaded = kvext.Generator.load(model, path)
    assert cost(model, lambda: loaded.append_tokens([5])) == 1
    stored.assert_exact(loaded)
    assert_pool_is_sound(model)


def as_version_2(path):
    """Its layers have the same pages, so one table serves them all."""
    with state_file.opened(path) as (state, stored):
        tensors = {name: tensor.whole() for name, tensor in stored.items()}
    tensors["kv"] = torch.stack([tensors.pop("kv.0"), tensors.pop("kv.1")], 1)
    tensors["0.0.pages"] = tensors.pop("0.0.pages.0")
    with path.open("wb") as file:
        state_file.write(file, state, {k: state_file.Streamed.of(v) for k, v in tensors.items()})


def test_random_edits_are_exact_when_every_layer_has_a_window():
    edit_at_random("cpu", 10, tiny("phi3_windowed"))


@pytest.mark.parametrize(("n_full", "n_windowed"), [(3, 15), (4, 22), (12, 12), (5, 0), (0, 7)])
def test_groups_waste_little_and_hold_each_layer_once(n_full, n_windowed):
    layers = [LayerCache(w, 2, 64, torch.float16) for w in [0] * n_full + [512] * n_windowed]
    groups, page_bytes = grouped(dict(enumerate(layers)), 32768)
    assert sorted(index for group in groups for index in group.layers) == list(range(len(layers)))
    for group in groups:
        assert {layers[index].window for index in group.layers} == {group.window}
    assert sum(page_bytes for group in groups if not group.window) == n_full * layers[0].n_bytes
    assert page_bytes * len(groups) <= 1.1 * len(layers) * layers[0].n_bytes


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_a_system_prompt_before_long_questions_is_reused_by_the_third_request(each_device, name):
    """Gemma has layers with full attention beside its windows, and Mistral has none."""
    checkpoint = mistral() if name == "mistral" else tiny(name)
    model = checkpoint.load(each_device)
    costs = []
    for seed in range(1, 5):
        generator = new_generator(model)
        prompt = TOKENS[:1200] + random_tokens(600, seed)
        costs.append(cost(model, functools.partial(generator.append_tokens, prompt)))
    assert costs == [1800, 1800, 600, 600]
    checkpoint.assert_exact(generator)
    assert_pool_is_sound(model)
