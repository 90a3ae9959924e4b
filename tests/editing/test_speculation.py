import pytest

import kvext
from kvext.runtime.runtime import Runtime
from tests.checkpoints import (
    EOS,
    NO_EOS,
    PAGE_BYTES,
    SMOL_135M,
    SMOL_360M,
    finish,
    generate,
    hub_folder,
    new_generator,
    random_tokens,
    tiny,
)

OPTIONS = [
    NO_EOS,
    {"repetition_penalty": 0.5, **NO_EOS},
    {"no_repeat_ngram_size": 3},
    {"do_sample": True, "random_seed": 2, "temperature": 0.3},
    {"batch_size": 2},
]


@pytest.fixture
def passes(monkeypatch):
    """Each forward pass's runtime and token count."""
    seen, run = [], Runtime._run

    def counted(self, step, *more):
        seen.append((self, len(step.tokens)))
        return run(self, step, *more)

    monkeypatch.setattr(Runtime, "_run", counted)
    return lambda model: [size for runtime, size in seen if runtime is model.core.runtime]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("draft", ["ngrams", "phi3_narrow", "llama"])
def test_the_tokens_are_those_of_plain_decoding(checkpoint, each_device, draft, options):
    """A seed gives the same samples, and so the distribution is the same too."""
    model = checkpoint.load(each_device)
    speculation = {"ngram_size": 1} if draft == "ngrams" else {"draft_model": tiny(draft).load()}
    plain = new_generator(model, random_tokens(20), max_length=90, **options)
    ahead = new_generator(model, random_tokens(20), speculation, max_length=90, **options)
    while not plain.is_done():
        assert generate(ahead, 1) == generate(plain, 1)
        assert ahead.get_next_tokens().tolist() == plain.get_next_tokens().tolist()
    assert ahead.stop_reason() == plain.stop_reason()


def test_good_drafts_are_verified_in_few_passes_and_stay_exact(checkpoint, model, passes):
    speculation = {"draft_model": checkpoint.load()}
    generator = new_generator(model, random_tokens(20), speculation, **NO_EOS)
    for _ in range(40):
        generate(generator, 1)
        checkpoint.assert_exact(generator)
    assert len(passes(model)) <= 12


def test_a_stop_id_inside_a_draft_ends_the_row(checkpoint, tmp_path):
    free = generate(new_generator(checkpoint.load(), [5], **NO_EOS), 7)
    stops = checkpoint.edited(tmp_path, eos_token_id=[EOS, free[-1]])
    generator = new_generator(stops.load(), [5], {"draft_model": checkpoint.load()})
    assert finish(generator) == free[: free.index(free[-1])]
    generator.append_tokens([9])
    checkpoint.assert_exact(generator)


def test_drafts_that_keep_failing_are_seldom_tried(checkpoint, passes):
    model, small = checkpoint.load(), tiny("llama").load()
    generate(new_generator(model, random_tokens(50), {"draft_model": small}, **NO_EOS), 200)
    assert 0 < sum(size > 1 for size in passes(model)[1:]) < 40


def test_drafts_give_way_in_a_full_pool(checkpoint):
    model = checkpoint.load(max_cache_bytes=2 * PAGE_BYTES)
    generator = new_generator(model, [5], {"draft_model": checkpoint.load()}, **NO_EOS)
    generate(generator, 31)
    checkpoint.assert_exact(generator)


def test_bad_speculative_options_are_named(checkpoint, tmp_path):
    params = kvext.GeneratorParams(model := checkpoint.load())
    with pytest.raises(ValueError, match="ngram_size is 17, but must be from 0 to 16"):
        params.set_speculative_options(ngram_size=17)
    with pytest.raises(TypeError, match=r"draft_model must be a kvext\.Model"):
        params.set_speculative_options(ngram_size=2, draft_model="small")
    assert params.get_speculative_options()["ngram_size"] == 0
    with pytest.raises(ValueError, match="num_beams is 2, but speculation needs one beam"):
        new_generator(model, None, {"ngram_size": 2}, num_beams=2)


@pytest.mark.slow
@pytest.mark.hub
def test_a_small_real_model_drafts_for_a_larger_one(checkpoint, passes):
    small, large = (kvext.Model(hub_folder(name), "cpu") for name in (SMOL_135M, SMOL_360M))
    prompt = kvext.Tokenizer(large).encode("The months of the year are January,")
    drafted = generate(new_generator(large, prompt, {"draft_model": small}), 20)
    assert len(passes(large)) < 10
    assert drafted == generate(new_generator(large, prompt), 20)
    with pytest.raises(ValueError, match="vocabulary of 131 ids, but must have the model's 49152"):
        new_generator(large, None, {"draft_model": checkpoint.load()})


@pytest.mark.parametrize("seed", range(8))
def test_drafts_never_take_the_room_that_plain_decoding_needs(seed):
    model, options = tiny("llama").load(max_cache_bytes=4 * PAGE_BYTES), {"max_length": 64} | NO_EOS
    with new_generator(model, random_tokens(20, seed), **options) as plain:
        expected = finish(plain)
    ahead = new_generator(model, random_tokens(20, seed), {"ngram_size": 1}, **options)
    assert finish(ahead) == expected
