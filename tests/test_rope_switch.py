"""Every way across the threshold, and what a crossing costs."""

import numpy as np
import pytest
import torch

import kvext
from kvext.cache.planner import Planner
from tests.checkpoints import (
    NO_EOS,
    PAD,
    PAGE_BYTES,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.machine import edit_at_random


@pytest.fixture
def checkpoint():
    return tiny("phi3_narrow")


@pytest.fixture
def model(checkpoint, each_device):
    return checkpoint.load(each_device)


def turn_off_the_recompute(monkeypatch):
    """New tokens get the right factors, and old K/V stays: the usual mistake."""

    make_room = Planner._make_room

    def relabel(self, rows):
        for row in rows:
            row.regime = self._regime_of(row.extent)
        return make_room(self, rows)

    monkeypatch.setattr(Planner, "_make_room", relabel)


def test_generating_across_recomputes_once_in_the_same_pages(checkpoint, model):
    generator = new_generator(model, random_tokens(T - 2), **NO_EOS)
    generate(generator, 6)
    checkpoint.assert_exact(generator)
    stats = model.cache_stats()
    assert stats.computed_tokens == (T + 4) + T
    assert stats.used_bytes == 3 * PAGE_BYTES
    assert model.core.runtime.rows.pool.n_pages == 3


def test_reading_logits_at_each_step_changes_nothing(checkpoint, model):
    generator = new_generator(model, random_tokens(T - 2), **NO_EOS)
    for _ in range(5):
        tokens = generate(generator, 1)
        checkpoint.assert_exact(generator)
    assert model.cache_stats().computed_tokens == (T + 3) + T
    assert generate(new_generator(model, random_tokens(T - 2), **NO_EOS), 5) == tokens


def test_one_append_jumps_it(checkpoint, model):
    generator = new_generator(model, random_tokens(T - 4))
    generator.append_tokens(random_tokens(9, seed=1))
    checkpoint.assert_exact(generator)


def test_chunks_that_straddle_it_are_computed_once(checkpoint, model):
    generator = new_generator(model, random_tokens(T + 5), chunk_size=18)
    checkpoint.assert_exact(generator)
    assert model.cache_stats().computed_tokens == T + 5


def test_rewinding_under_it_and_crossing_again_any_number_of_times(checkpoint, model):
    generator = new_generator(model, random_tokens(T + 5), **NO_EOS)
    for length in (T + 1, T, T - 1, T):
        generator.rewind_to(length)
        checkpoint.assert_exact(generator)
        generate(generator, 2)
        checkpoint.assert_exact(generator)
    generator.reset()
    generator.append_tokens(random_tokens(5))
    checkpoint.assert_exact(generator)


def test_an_edit_that_ends_on_the_same_side_recomputes_nothing(checkpoint, model):
    generator = new_generator(model, random_tokens(T + 5))
    generator.rewind_to(T - 3)
    generator.append_tokens(random_tokens(6, seed=1))
    checkpoint.assert_exact(generator)
    assert model.cache_stats().computed_tokens == T + 5 + 6


def test_rows_cross_on_their_own_and_padding_does_not_count(checkpoint, model):
    lengths = [T - 1, T - 3, 4, T + 2]
    prompts = [random_tokens(n, seed=n) for n in lengths]
    padded = [prompt + [PAD] * (T + 2 - len(prompt)) for prompt in prompts]
    generator = new_generator(model, padded, batch_size=4, **NO_EOS)
    for _ in range(5):
        generator.generate_next_token()
        for prompt, token in zip(prompts, generator.get_next_tokens(), strict=True):
            prompt.append(token)
        checkpoint.assert_exact(generator, prompts)
    assert model.cache_stats().computed_tokens == sum(map(len, prompts)) + 2 * T
    assert model.core.runtime.rows.pool.n_pages == 3 + 3 + 1 + 3


def test_beams_recompute_what_they_share_once(checkpoint, model):
    options = {"num_beams": 4, "num_return_sequences": 4, **NO_EOS}
    generator = new_generator(model, random_tokens(T - 5), **options)
    generate(generator, 6)
    before, held = model.cache_stats().computed_tokens, model.core.runtime.rows.pool.n_pages
    beams = [tuple(generator.get_sequence(rank)) for rank in range(4)]
    assert {len(beam) for beam in beams} == {T + 1}
    checkpoint.assert_exact(generator, beams)
    tree = {beam[: end + 1] for beam in beams for end in range(T + 1)}
    assert model.cache_stats().computed_tokens - before == len(tree)
    assert model.core.runtime.rows.pool.n_pages <= max(held, 2 + 4)


def test_an_images_rows_survive_rewinds_and_the_switch(each_device, tmp_path):
    checkpoint = tiny("phi3_narrow").edited(
        tmp_path, model_type="phi3_v", img_processor={"name": "clip"}
    )
    model, image = checkpoint.load(each_device), torch.randn(20, 48)
    generator = new_generator(model, random_tokens(6), repetition_penalty=1.2, **NO_EOS)
    given = image.clone()
    generator.append_embeddings(given)
    given.zero_()

    def check():
        ids = torch.tensor(generator.get_sequence(0))
        with torch.no_grad():
            inputs = checkpoint.reference.get_input_embeddings()(ids.clamp(min=0))
            inputs[ids == -1] = image[: (ids == -1).sum()]
            expected = checkpoint.reference(inputs_embeds=inputs[None], use_cache=False).logits
        assert_close(generator.get_logits(), expected[:, -1:].numpy())

    assert (model.type, generator.token_count()) == ("phi3v", 26)
    check()
    generator.append_tokens(random_tokens(T - 27))
    generate(generator, 3)
    check()
    generator.rewind_to(15)
    check()
    generator.append_tokens(random_tokens(T))
    check()


def test_rows_with_different_images_never_share_kv(checkpoint):
    model, images = checkpoint.load(), torch.randn(2, T, 48)
    generator = new_generator(model, batch_size=2)
    for row, image in enumerate(images):
        generator.append_embeddings(image, row=row)
    generator.append_tokens([[5], [5]])
    for image, logits in zip(images, generator.get_logits(), strict=True):
        alone = new_generator(model)
        alone.append_embeddings(image)
        alone.append_tokens(5)
        assert_close(logits, alone.get_logits()[0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ones((2, 47)), r"shape \[2, 47\], but must be \[n, 48\]"),
        (np.full((1, 48), np.nan), "NaN"),
    ],
)
def test_bad_embeddings_are_refused(checkpoint, rows, message):
    with pytest.raises(ValueError, match=message):
        new_generator(checkpoint.load()).append_embeddings(rows)


def cross_4096(device):
    checkpoint = tiny("phi3_real_threshold")
    generator = new_generator(checkpoint.load(device), random_tokens(4095), **NO_EOS)
    for _ in range(2):
        generate(generator, 1)
        checkpoint.assert_exact(generator)
    generator.rewind_to(4096)
    checkpoint.assert_exact(generator)


def test_the_real_threshold_is_crossed_both_ways(each_device):
    cross_4096(each_device)


@pytest.mark.parametrize("check", [cross_4096, edit_at_random])
def test_both_checks_fail_without_the_recompute(check, monkeypatch):
    turn_off_the_recompute(monkeypatch)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check("cpu")


def test_a_crossing_that_runs_out_of_pages_leaves_the_row_exact(checkpoint):
    model = checkpoint.load(max_cache_bytes=3 * PAGE_BYTES)
    generator = new_generator(model, random_tokens(T), chunk_size=16, **NO_EOS)
    with pytest.raises(kvext.CacheFullError):
        generator.append_tokens(random_tokens(20))
    generator.rewind_to(T - 1)
    checkpoint.assert_exact(generator)
