import pytest

from tests.checkpoints import (
    NO_EOS,
    PAGE_BYTES,
    finish,
    generate,
    new_generator,
    random_tokens,
)
from tests.checkpoints import THRESHOLD as T

SAMPLED = {"do_sample": True, "random_seed": 5, **NO_EOS}


def test_forks_share_pages_until_they_write(checkpoint, model):
    parent = new_generator(model, random_tokens(100))
    forks = [parent.fork() for _ in range(3)]
    stats = model.cache_stats()
    assert (stats.used_bytes, stats.computed_tokens) == (7 * PAGE_BYTES, 100)
    for seed, fork in enumerate(forks):
        fork.append_tokens(random_tokens(3, seed))
    assert model.cache_stats().used_bytes == (7 + 3) * PAGE_BYTES
    parent.rewind_to(50)
    parent.append_tokens(random_tokens(60, seed=9))
    for generator in (parent, *forks):
        checkpoint.assert_exact(generator)


def test_a_fork_crosses_the_threshold_alone(checkpoint, model):
    parent = new_generator(model, random_tokens(T - 1), **NO_EOS)
    child = parent.fork()
    generate(child, 4)
    parent.append_tokens([5])
    for generator in parent, child:
        checkpoint.assert_exact(generator)


def test_each_fork_draws_its_own_numbers_repeatably(checkpoint):
    model = checkpoint.load()

    def family():
        parent = new_generator(model, [5], **SAMPLED)
        first, second = parent.fork(), parent.fork()
        return [tuple(generate(g, 8)) for g in (first.fork(), second, first, parent)]

    assert len(set(results := family())) == 4
    assert family() == results
    assert list(results[-1]) == generate(new_generator(model, [5], **SAMPLED), 8)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"batch_size": 2}], ids=str)
def test_a_fork_goes_on_as_its_parent_would(checkpoint, options):
    parent = new_generator(checkpoint.load(), random_tokens(8), max_length=30, **options)
    generate(parent, 3)
    child = parent.fork()
    expected = finish(parent)
    parent.close()
    assert finish(child) == expected


def test_samples_of_one_prompt_prefill_once(checkpoint, model):
    generator = new_generator(model, random_tokens(50), num_return_sequences=4, **SAMPLED)
    assert model.cache_stats().computed_tokens == 50
    generate(generator, 5)
    samples = [tuple(generator.get_sequence(index)) for index in range(4)]
    assert len(set(samples)) == 4
    checkpoint.assert_exact(generator, samples)
    assert model.cache_stats().used_bytes == (3 + 4) * PAGE_BYTES
