import numpy as np
import pytest

from tests.checkpoints import EOS, NO_EOS, PAGE_BYTES, generate, new_generator, random_tokens

SLIDING = {"context_overflow": "slide", "max_length": 48, "keep_first": 4, **NO_EOS}


def test_generation_slides_on_exactly_in_a_bounded_pool(checkpoint, each_device):
    model = checkpoint.load(each_device, max_cache_bytes=3 * PAGE_BYTES)
    generator = new_generator(model, tokens := random_tokens(45), **SLIDING)
    for _ in range(30):
        visible = generate(generator, 1)
        tokens = tokens + generator.get_next_tokens().tolist()
        if len(tokens) > 48:
            tokens = tokens[:4] + tokens[-24:]
        assert (visible, generator.is_done()) == (tokens, False)
        checkpoint.assert_exact(generator)
    generator.rewind_to(10)
    assert generator.get_sequence(0).tolist() == tokens[:10]
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize(("count", "n_old"), [(10, 14), (30, 0), (44, 0)])
def test_an_append_slides_and_is_kept_whole(checkpoint, count, n_old):
    old, new = random_tokens(45), random_tokens(count, seed=1)
    generator = new_generator(checkpoint.load(), old, **SLIDING)
    generator.append_tokens(new)
    assert generator.get_sequence(0).tolist() == old[:4] + old[45 - n_old :] + new
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cannot append 45 tokens to the 4 that a slide keeps: max_length is 48"),
        ({"keep_first": 24}, "keep_first is 24, .* at most 23"),
        ({"num_beams": 2}, "only one beam can slide"),
        ({"context_overflow": "wrap"}, "'wrap', but must be 'error' or 'slide'"),
    ],
)
def test_what_cannot_slide_is_named(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        new_generator(checkpoint.load(), [5] * 9, **SLIDING | options).append_tokens([5] * 45)


def test_tokens_that_slid_away_count_towards_min_length(checkpoint):
    generator = new_generator(checkpoint.load(), random_tokens(45), **SLIDING | {"min_length": 47})
    generator.append_tokens([5] * 5)
    generator.set_logits(np.eye(generator.get_logits().size)[EOS])
    generator.generate_next_token()
    assert (generator.token_count(), generator.stop_reason()) == (28, "eos")
