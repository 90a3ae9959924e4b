import numpy as np
import pytest
import torch

import kvext
from kvext.sampling.candidates import candidates, greedy
from tests.checkpoints import VOCAB, new_generator, tiny


def intended(logits, temperature, top_k, top_p, min_p=0):
    scores = torch.tensor(logits).double() / temperature
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(top_k).values[-1]] = -torch.inf
    ranked, order = scores.softmax(0).sort(descending=True, stable=True)
    scores[order[ranked.cumsum(0) - ranked >= top_p]] = -torch.inf
    scores[scores.softmax(0) < min_p * scores.softmax(0).max()] = -torch.inf
    return scores.softmax(0).numpy()


SETTINGS = [
    (1, 0, 1),
    (0.5, 0, 1),
    (2, 7, 1),
    (1, 0, 0.3),
    (1.5, 0, 0.95),
    (0.8, 20, 0.7),
    (1, 999, 1),
    (2, 0, 1, 0.1),
    (1, 30, 0.9, 0.2),
    (1, 0, 0.5, 0.01),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tokens_are_drawn_with_their_intended_probabilities(settings):
    logits = np.random.default_rng(0).normal(0, 2, 300).astype(np.float32)
    logits[::7] = -np.inf
    before, n = logits.copy(), 4000
    drawn = list(map(candidates(logits, *settings).draw, (np.arange(n) + 0.5) / n))
    counts, expected = np.bincount(drawn, minlength=300), intended(logits, *settings)
    assert np.abs(counts - expected * n).max() < 1.01
    assert not counts[expected == 0].any()
    assert np.array_equal(logits, before)


@pytest.mark.parametrize("settings", [(1, 50, 1), (1, 3000, 1), (1, 0, 0.9), (4, 0, 0.99)], ids=str)
def test_the_shortcuts_keep_the_right_tokens_of_a_large_vocabulary(settings):
    logits = np.random.default_rng(0).normal(0, 3, 50_003).astype(np.float32)
    logits[-1] = 9
    kept = candidates(logits, *settings).ids
    assert sorted(kept) == np.flatnonzero(intended(logits, *settings)).tolist()


def test_ties_with_the_kth_value_stay():
    logits = np.array([1, 2, 1, 0], np.float32)
    assert {candidates(logits, top_k=2).draw(u) for u in np.linspace(0, 0.999, 50)} == {0, 1, 2}


@pytest.mark.parametrize("settings", [(0, 0, 1), (1, 0, 1e-9)], ids=str)
def test_greedy_settings_take_the_lowest_best_id(settings):
    assert candidates(np.array([0, 5, 5], np.float32), *settings).draw(0.99) == 1


def test_a_generator_with_top_k_of_one_takes_the_lowest_best_id():
    generator = new_generator(tiny("llama").load(), [5], do_sample=True, top_k=1)
    for _ in range(10):
        generator.set_logits(np.arange(VOCAB) // 100 * 5.0)
        generator.generate_next_token()
        assert generator.get_next_tokens() == 100


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([-np.inf] * 2, "no finite value"),
        ([0, np.nan], "nan at id 1"),
        ([np.inf, 0], "inf at id 0"),
    ],
)
def test_logits_that_allow_no_choice_raise(logits, message):
    with pytest.raises(ValueError, match=message):
        greedy(np.array(logits, np.float32))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temprature": 1}, ValueError, "did you mean temperature"),
        ({"temperature": -1}, ValueError, "temperature is -1, but must be at least 0"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5, but must be from 0 to 1"),
        ({"top_k": 2.5}, ValueError, "top_k is 2.5"),
        ({"top_k": "5"}, TypeError, "top_k must be an integer"),
        ({"do_sample": "no"}, TypeError, "do_sample must be True or False"),
        ({"max_length": 0}, ValueError, "max_length is 0"),
        ({"max_length": 8193}, ValueError, "max_length is 8193, but .* 8192"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, error, message):
    params = kvext.GeneratorParams(tiny("llama").load())
    before = params.get_search_options()
    with pytest.raises(error, match=message):
        params.set_search_options(min_length=3, **options)
    assert params.get_search_options() == before


def test_options_accumulate_and_take_numpy_scalars_and_their_own_report():
    params = kvext.GeneratorParams(tiny("llama").load())
    params.set_search_options(top_k=np.int64(7), do_sample=np.True_)
    params.set_search_options(temperature=np.float32(0.5))
    params.set_search_options(**params.get_search_options())
    options = params.get_search_options()
    assert (options["top_k"], options["do_sample"], options["temperature"]) == (7.0, True, 0.5)
