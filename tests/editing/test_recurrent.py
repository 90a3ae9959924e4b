"""Checkpoints of a recurrent state: what a rewind costs, who shares them, and what bounds them."""

import functools

import pytest

import kvext
from tests.checkpoints import NO_EOS, assert_close, generate, new_generator, random_tokens, tiny
from tests.editing.faults import assert_pool_is_sound
from tests.editing.test_windows import cost

TOKENS = random_tokens(3000)


@pytest.fixture(params=["lfm2", "qwen3_5"])
def checkpoint(request):
    return tiny(request.param)


def sizes(model):
    """Of a page, and of a checkpoint."""
    storage = model.core.runtime.storage
    return storage.page_bytes, storage.snapshot_pages * storage.page_bytes


def test_a_rewind_runs_the_tail_from_the_nearest_checkpoint(checkpoint):
    generator = new_generator(model := checkpoint.load(prefix_cache=False), TOKENS, **NO_EOS)
    generate(generator, 40)
    page, state = sizes(model)
    assert 2 * state <= model.cache_stats().used_bytes - 190 * page <= 10 * state
    for length, n_run in (3035, 11), (3000, 1), (2990, 174), (1700, 164):
        twin = generator.fork()
        twin.rewind_to(length)
        assert cost(model, twin.get_logits) == n_run
        checkpoint.assert_exact(twin)
    assert_pool_is_sound(model)


def test_a_rewind_to_each_length_is_exact(checkpoint):
    generator = new_generator(checkpoint.load(), TOKENS[:20], **NO_EOS)
    generate(generator, 3)
    for length in range(1, 24):
        (twin := generator.fork()).rewind_to(length)
        checkpoint.assert_exact(twin)


def test_a_pool_that_is_over_half_full_still_keeps_the_near_checkpoints(checkpoint):
    page, state = sizes(checkpoint.load())
    model = checkpoint.load(max_cache_bytes=70 * page + 10 * state)
    generator = new_generator(model, TOKENS[:1000], {"ngram_size": 1}, **NO_EOS)
    assert cost(model, functools.partial(generate, generator, 40)) < 100
    generator.rewind_to(1000)
    assert cost(model, generator.get_logits) == 1


def test_a_short_common_prefix_is_reused_once_two_prompts_have_parted_there(checkpoint):
    model, prompts = checkpoint.load(), [TOKENS[:100] + random_tokens(30, s) for s in range(1, 7)]
    costs = [cost(model, functools.partial(new_generator, model, tokens)) for tokens in prompts]
    assert costs == [130, 130, *[130 - 96] * 4]
    checkpoint.assert_exact(new_generator(model, prompts[2]))


def test_undoing_a_turn_of_a_chat_runs_one_token(checkpoint, model):
    generator, lengths = new_generator(model, **NO_EOS), []
    for turn in range(2):
        lengths.append(generator.token_count())
        generator.append_tokens(random_tokens(21, turn))
        lengths.append(generator.token_count())
        for token in generate(generator, 10)[-10:]:
            generator.append_tokens([token])
    for length in reversed(lengths[1:]):
        generator.rewind_to(length)
        assert cost(model, generator.get_logits) == 1
        checkpoint.assert_exact(generator)


def test_forks_and_reused_prefixes_share_checkpoints(checkpoint):
    generator = new_generator(model := checkpoint.load(), TOKENS[:600])
    before = model.cache_stats()
    forks = [generator.fork() for _ in range(3)]
    assert model.cache_stats() == before
    for each in generator, *forks:
        each.close()
    for tokens, n_run in (TOKENS[:600], 8), (TOKENS[:700], 108), ([*TOKENS[:550], 3], 39):
        generator = new_generator(model)
        assert cost(model, functools.partial(generator.append_tokens, tokens)) == n_run
        checkpoint.assert_exact(generator)


def test_rows_compute_a_common_prefix_once(checkpoint, model):
    rows = [TOKENS[:n] + random_tokens(60 - n, seed) for seed, n in enumerate([45, 45, 21], 1)]
    generator = new_generator(model, rows, batch_size=3)
    assert model.cache_stats().computed_tokens == 60 + 15 + 39
    checkpoint.assert_exact(generator, rows)


@pytest.mark.parametrize("n_right", range(6))
def test_a_rejected_draft_costs_no_more_than_its_own_length(checkpoint, monkeypatch, n_right):
    plain = generate(new_generator(checkpoint.load(), TOKENS[:37], **NO_EOS), 30)

    def draft(_, sequence, proposed):
        at = len(sequence)
        return [*plain[at : at + n_right], *[0] * (5 - n_right)] if at == 39 else []

    monkeypatch.setattr("kvext.search.speculation.Speculator.draft", draft)
    generator = new_generator(model := checkpoint.load(), TOKENS[:37], {"ngram_size": 1}, **NO_EOS)
    assert generate(generator, 30) == plain
    assert model.cache_stats().computed_tokens - (37 + 29) <= (5 if n_right < 5 else 0)


def test_spare_checkpoints_give_way_under_a_cap(checkpoint):
    page, state = sizes(checkpoint.load())
    model = checkpoint.load(max_cache_bytes=(cap := 127 * page + 2 * state))
    generator = new_generator(model, TOKENS[:600], **NO_EOS)
    assert model.cache_stats().used_bytes > 38 * page + state
    generator.append_tokens(TOKENS[600:2000])
    generate(generator, 10)
    checkpoint.assert_exact(generator)
    with pytest.raises(kvext.CacheFullError):
        generator.append_tokens(TOKENS[:100])
    generator.rewind_to(1500)
    checkpoint.assert_exact(generator)
    assert model.cache_stats().reserved_bytes <= cap
    with pytest.raises(ValueError, match="two snapshots of the state"):
        checkpoint.load(max_cache_bytes=2 * state)


def test_a_loaded_state_goes_on_without_a_prefill(checkpoint, each_device, tmp_path):
    generator = new_generator(checkpoint.load(each_device), TOKENS[:40], **NO_EOS)
    generate(generator, 2)
    generator.save(path := tmp_path / "state")
    loaded = kvext.Generator.load(model := checkpoint.load(each_device), path)
    assert_close(loaded.get_logits(), generator.get_logits())
    assert model.cache_stats().computed_tokens == 1
    loaded.rewind_to(20)
    checkpoint.assert_exact(loaded)


def test_compacting_is_refused_by_name(checkpoint):
    with pytest.raises(ValueError, match=r"cannot compact: .* recurrent state"):
        new_generator(checkpoint.load(), TOKENS[:9]).compact([0, 5])


def test_a_rewind_after_a_save_costs_what_it_would_have_without(checkpoint, each_device, tmp_path):
    load = functools.partial(checkpoint.load, each_device, prefix_cache=False)
    generator = new_generator(model := load(), TOKENS[:530], **NO_EOS)
    generator.append_tokens(TOKENS[530:600])
    generator.save(path := tmp_path / "state")
    loaded = kvext.Generator.load(other := load(), path)

    def costs(model, generator):
        found = []
        for n_generated in 0, 20:  # Snapshots that would not have lasted are gone by then.
            generate(generator, n_generated)
            for length in 597, 590, 531, 300:
                (twin := generator.fork()).rewind_to(length)
                found.append(cost(model, twin.get_logits))
        checkpoint.assert_exact(twin)
        return found

    expected = costs(model, generator)
    assert expected[0] == 5
    assert costs(other, loaded) == expected
    assert_pool_is_sound(other)


def test_a_saved_state_loads_into_a_pool_with_no_room_for_its_spare_snapshots(checkpoint, tmp_path):
    new_generator(model := checkpoint.load(), TOKENS[:1100]).save(path := tmp_path / "state")
    page, state = sizes(model)
    tight = checkpoint.load(max_cache_bytes=70 * page + 2 * state)
    loaded = kvext.Generator.load(tight, path)
    assert cost(tight, lambda: loaded.append_tokens([5])) == 1
    checkpoint.assert_exact(loaded)
    assert_pool_is_sound(tight)
