"""Sampling on the device, compared with float64 torch and with sampling on the host."""

import numpy as np
import pytest
import torch

from kvext.runtime.logits import RowLogits
from kvext.sampling import on_device
from kvext.sampling.candidates import SamplingParams
from kvext.sampling.inputs import Ranking, SamplingInput
from kvext.sampling.processing import Processing
from kvext.sampling.sampler import sample_all, sample_each
from tests.search.test_sampling import SETTINGS, intended


def on_gpu(logits):
    return RowLogits(torch.tensor(logits, dtype=torch.float32).to("cuda"))


def normal(size, spread=2, seed=0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def drawn(row, sampling, uniforms, processing=None):
    return [
        c.token for c in sample_all([SamplingInput(row, processing, sampling, u) for u in uniforms])
    ]


def assert_drawn_as_intended(logits, settings, uniforms):
    """Check that each uniform falls in its token's interval of the cumulative probabilities."""
    expected, sampling = intended(logits, *settings), SamplingParams(*settings)
    order = np.argsort(-expected, kind="stable") if sampling.top_p < 1 else np.arange(len(logits))
    ends = np.empty_like(expected)
    ends[order] = expected[order].cumsum()
    tokens = drawn(on_gpu(logits), sampling, uniforms)
    assert expected[tokens].all()
    assert (ends[tokens] - expected[tokens] - 1e-6 <= uniforms).all()
    assert (uniforms <= ends[tokens] + 1e-6).all()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("has_ties", [False, True])
def test_tokens_are_drawn_with_their_intended_probabilities(cuda, settings, has_ties):
    logits = normal(300).round() if has_ties else normal(300)
    logits[::7] = -np.inf
    assert_drawn_as_intended(logits, settings, np.linspace(0, 1 - 1e-12, 24))


@pytest.mark.large
@pytest.mark.parametrize("settings", [(1, 50, 1), (1, 0, 0.9), (4, 3000, 0.99), (9, 0, 1)], ids=str)
def test_a_large_vocabulary(cuda, settings):
    assert_drawn_as_intended(normal(70_003, 3), settings, np.array([0, 0.3, 0.7, 0.99999]))


def test_small_choices_by_several_warps(cuda):
    assert_drawn_as_intended(normal(1500), (1.5, 400, 0.9), np.linspace(0, 0.99, 6))


def test_the_highest_temperature_draws_evenly_from_what_is_not_masked(cuda):
    row = on_gpu([9, -np.inf, -3, 0])
    assert drawn(row, SamplingParams(temperature=1e300), [0.3, 0.4, 0.7]) == [0, 2, 3]


def test_greedy_takes_the_lowest_best_id_and_zeros_of_either_sign_tie(cuda):
    row = on_gpu([-1] * 40 + [-0.0] + [0.0] * 600)
    for sampling in (None, SamplingParams(temperature=1e-40), SamplingParams(top_p=1e-9)):
        assert drawn(row, sampling, [0.99]) == [40]


def random_input(random, size):
    logits = (random.normal(0, 3, size) * 4).round().astype(np.float32) / 4

    def ids():
        return random.integers(size, size=random.integers(size)).astype(np.int32)

    allowed = random.random(size) < random.choice([0.02, 0.5]) if random.random() < 0.5 else None
    processing = Processing(allowed, ids(), random.choice([0.5, 1, 1.25]), ids())
    limits = [0.5, 1, 100], [0, 5, 10**6], [0, 0.7, 1], [0, 0.05]
    sampling = SamplingParams(*(random.choice(values).item() for values in limits))
    kind = random.integers(3)
    ranking = Ranking(int(random.choice([1, 6, 999])), -2.5, random) if kind == 2 else None
    return SamplingInput(
        RowLogits(logits), processing, sampling if kind == 1 else None, random.random(), ranking
    )


@pytest.mark.parametrize("size", [1, 33, 700])
def test_any_mix_of_rows_is_sampled_as_on_the_host(cuda, size, monkeypatch):
    monkeypatch.setattr(on_device, "_ROWS_AT_ONCE", 16)
    random = np.random.default_rng(size)
    inputs = [random_input(random, size) for _ in range(60)]
    moved = [item._replace(logits=on_gpu(item.logits.values)) for item in inputs]
    moved[7] = inputs[7]
    for item, ours, expected in zip(moved, sample_each(moved), sample_each(inputs), strict=True):
        if isinstance(expected, Exception):
            assert repr(ours) == repr(expected)
        elif item.ranking:
            np.testing.assert_allclose(ours.ranked, expected.ranked, rtol=0, atol=2e-5)
        else:
            assert ours.token == expected.token
    assert all(
        np.array_equal(a.logits.values, b.logits.values) for a, b in zip(moved, inputs, strict=True)
    )


def test_a_grammar_prevails_over_bans_that_would_leave_it_nothing(cuda):
    row, allowed = on_gpu([9, 1, 2, 3]), np.array([False, True, True, False])
    assert drawn(row, None, [0], Processing(allowed, banned=np.array([2]))) == [1]
    assert drawn(row, SamplingParams(), [0, 0.9], Processing(allowed, banned=np.array([1, 2]))) == [
        1,
        2,
    ]


def test_a_row_that_allows_no_choice_is_named_and_spoils_no_other(cuda):
    rows = [[-np.inf] * 3, [np.inf, np.nan, np.nan], [0, 1, np.inf], [0, 50, 0]]
    *errors, last = sample_each(
        [SamplingInput(on_gpu(row), None, SamplingParams(), 0.5) for row in rows]
    )
    problems = [str(error).partition("hold ")[2] for error in errors]
    assert problems == ["no finite value", "nan at id 1", "inf at id 2"]
    assert last.token == 1


def test_a_sampled_ranking_draws_without_replacement(cuda):
    logits, n = np.array([0, 1, -1, 0.5, -9], np.float32), 600
    ranking = Ranking(2, -3.0, np.random.default_rng(0))
    found = sample_all(
        [SamplingInput(on_gpu(logits), None, SamplingParams(top_k=4), 0, ranking)] * n
    )
    p, counts = intended(logits, 1, 4, 1), np.zeros((5, 5))
    for choice in found:
        first, second = sorted(choice.ranked, key=lambda ranked: -ranked.key)
        counts[first.token, second.token] += 1
        assert second.log_probability == pytest.approx(np.log(p[second.token]) - 3, abs=1e-5)
    expected = n * p[:, None] * p / (1 - p[:, None]) * (1 - np.eye(5))
    assert (np.abs(counts - expected) <= 4 * expected**0.5).all()
