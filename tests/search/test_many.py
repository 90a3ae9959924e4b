import itertools

import numpy as np
import pytest

import kvext
from kvext.runtime.runtime import Runtime
from tests.checkpoints import (
    EOS,
    NO_EOS,
    PAD,
    PAGE_BYTES,
    TOLERANCE,
    generate,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import assert_pool_is_sound

PROMPTS = [random_tokens(n, seed=n) for n in (3, T - 4, 60, 1, T, 17, T - 9, 25, T + 1)]


@pytest.fixture
def steps(monkeypatch):
    """The sizes of each step's segments."""
    seen, run = [], Runtime._run
    monkeypatch.setattr(
        Runtime, "_run", lambda *a: seen.append([s.size for s in a[1].segments]) or run(*a)
    )
    return seen


@pytest.mark.parametrize("n_pages", [None, 9, 5])
def test_each_row_takes_the_oracles_tokens_in_any_pool(each_device, n_pages):
    checkpoint = tiny("phi3_narrow")
    model = checkpoint.load(each_device, max_cache_bytes=n_pages and n_pages * PAGE_BYTES)
    results = model.generate_many(PROMPTS, 12, batch_size=4, chunk_size=30, **NO_EOS)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert (len(result.tokens), result.text, result.stop_reason) == (12, None, "length")
        for index, token in enumerate(result.tokens):
            logits = checkpoint.logits(prompt + result.tokens[:index])
            assert logits[token] > np.delete(logits, EOS).max() - TOLERANCE
    assert model.cache_stats().used_bytes == 0
    assert_pool_is_sound(model)


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 30},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2},
        {"max_length": 24, "context_overflow": "slide", "keep_first": 2},
    ],
    ids=str,
)
def test_texts_and_stop_strings_give_what_a_generator_streams(options):
    model = talker().load()
    tokenizer, reasons = kvext.Tokenizer(model), set()
    texts = [f"Prompt number {n}." for n in range(0, 400, 13)]
    stop = ["~~", next(model.generate_many(texts, 5, **options)).text[2:]]
    for text, result in zip(texts, model.generate_many(texts, 40, stop, **options), strict=True):
        generator = new_generator(model, tokenizer.encode(text), **options)
        assert result.text == "".join(generator.stream(40, stop))
        assert result.stop_reason == generator.stop_reason()
        assert result.tokens[-5:] == generator.get_sequence(0)[-5:][-len(result.tokens) :].tolist()
        reasons.add(result.stop_reason)
    assert {"stop", "length"} <= reasons


def test_end_of_sequence_ends_a_row_and_is_left_out(tmp_path):
    checkpoint = tiny("llama")
    free = generate(new_generator(checkpoint.load(), [5], **NO_EOS), 3)
    [result] = checkpoint.edited(tmp_path, eos_token_id=free[-1]).load().generate_many([[5]])
    assert (result.tokens, result.stop_reason) == (free[1:-1], "eos")


def test_a_seeds_samples_do_not_depend_on_the_batch():
    def samples(batch_size, cap=None):
        model = tiny("llama").load(max_cache_bytes=cap)
        options = {"do_sample": True, "random_seed": 1, "batch_size": batch_size, **NO_EOS}
        return [tuple(r.tokens) for r in model.generate_many([[5, 6]] * 7, 40, **options)]

    assert len(set(alone := samples(1))) == 7
    assert samples(3) == samples(7, 4 * PAGE_BYTES) == alone


def test_rows_join_as_others_leave_and_prompts_share_their_steps(steps):
    model = tiny("llama").load(prefix_cache=False)
    prompts = [random_tokens(n, seed=n) for n in (97, 2, 40)]
    list(model.generate_many(prompts, 99, batch_size=2, max_length=100, chunk_size=16, **NO_EOS))
    assert steps[:2] == [[2, 14], [1, 15]]
    assert steps[6:12] == [[1, 8], [1, 1], [1, 1], [1, 15], [1, 15], [1, 10]]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_shared_prefix_is_computed_once(prefix_cache):
    model = tiny("llama").load(prefix_cache=prefix_cache, max_cache_bytes=30 * PAGE_BYTES)
    prompts = [[*random_tokens(320), last] for last in range(8)]
    list(model.generate_many(prompts, 2, chunk_size=100, **NO_EOS))
    assert model.cache_stats().computed_tokens == 320 + 8 * 2


def test_prompts_are_read_lazily_and_abandoning_them_frees_the_pages():
    model, counter = tiny("llama").load(), itertools.count(1)
    results = model.generate_many(
        (random_tokens(n) for n in counter), 9, batch_size=4, max_length=12
    )
    assert len([next(results) for _ in range(2)]) == 2
    assert next(counter) <= 9
    results = model.generate_many([[5] * 60, *[[5]] * 9], 30, max_length=62, **NO_EOS)
    next(results)
    assert model.cache_stats().used_bytes > 0
    del results
    assert model.cache_stats().used_bytes == 0


def test_few_results_wait_behind_a_slow_row():
    counter = itertools.count()
    prompts = ([5] * (199 if n else 1) for n in counter)
    next(tiny("llama").load().generate_many(prompts, 199, batch_size=2, max_length=200, **NO_EOS))
    assert next(counter) == 32


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([5] * 100, ValueError, "has 100 tokens, .* max_length, which is 100"),
        ([5] * 70, kvext.CacheFullError, "with no other prompt running, the cache needs"),
        ([5] * 62, kvext.CacheFullError, "with no other prompt running"),
        ([], ValueError, "is empty"),
        ([131], ValueError, "id 131"),
        (None, TypeError, "text or ids, not NoneType"),
        ("\ud800", ValueError, "lone surrogate"),
        pytest.param("a" * 10**7, ValueError, "10000000 characters, but the limit", id="huge"),
    ],
)
def test_a_bad_prompt_names_its_index_once_those_before_it_are_done(prompt, error, message):
    model = talker().load(max_cache_bytes=4 * PAGE_BYTES)
    results = model.generate_many(["a", "b", prompt, "c"], 9, max_length=100, **NO_EOS)
    assert [len(next(results).tokens) for _ in range(2)] == [9, 9]
    with pytest.raises(error, match=rf"prompts\[2\]: .*{message}"):
        next(results)
    assert model.cache_stats().used_bytes == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": "text"}, TypeError, "a list of prompts, not str"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ({"num_beams": 2}, ValueError, "num_beams is 2"),
        ({"temprature": 1}, ValueError, "did you mean temperature"),
        ({"stop": "."}, ValueError, "has no tokenizer.json"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, error, message):
    with pytest.raises(error, match=message):
        tiny("llama").load().generate_many(**{"prompts": [[5]]} | arguments)


def test_no_prompts_and_no_new_tokens():
    model = talker().load()
    assert list(model.generate_many([])) == []
    [result] = model.generate_many(["a"], 0)
    assert (result.tokens, result.text, result.stop_reason) == ([], "", "length")


def test_an_iterable_that_raises_loses_no_earlier_result():
    def prompts():
        yield from PROMPTS[:3]
        raise KeyError("theirs")

    model = tiny("llama").load()
    results = model.generate_many(prompts(), 4)
    assert list(itertools.islice(results, 3)) == list(model.generate_many(PROMPTS[:3], 4))
    with pytest.raises(KeyError, match="theirs"):
        next(results)


@pytest.mark.parametrize("convert", [np.array, kvext.Tensor])
def test_a_padded_batch_runs_without_its_padding(convert):
    model, batch = tiny("llama").load(), convert([[5, 6, 7], [8, PAD, PAD]])
    assert list(model.generate_many(batch, 6)) == list(model.generate_many([[5, 6, 7], [8]], 6))


@pytest.mark.parametrize(
    ("given", "samples"),
    [
        ({"temperature": 1}, True),
        ({"top_k": 40}, True),
        ({"top_p": 0.99}, True),
        ({"min_p": 0.001}, True),
        ({"temperature": 0}, False),
        ({"top_k": 0}, False),
        ({"top_k": 1}, False),
        ({"top_p": 0}, False),
        ({"top_p": 1}, False),
        ({"min_p": 0}, False),
    ],
)
def test_only_a_value_that_needs_sampling_turns_it_on(given, samples):
    model = tiny("llama").load()
    prompts = [{"prompt": [5, 6]}, {"prompt": [5, 6], **given}]
    greedy, other = model.generate_many(prompts, max_new_tokens=12, random_seed=1, min_length=99)
    assert (other.tokens != greedy.tokens) == samples


@pytest.mark.parametrize("penalty", [-1, 1e-9, 1e9])
def test_a_bad_repetition_penalty_is_told_every_value_that_is_allowed(penalty):
    with pytest.raises(ValueError, match=r"must be from 1e-06 to 1e\+06, or 0 for none"):
        tiny("llama").load().generate_many([[5]], repetition_penalty=penalty)
