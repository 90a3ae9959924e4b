"""The sampler's input and result for one row, and sampling on the host with NumPy."""

import math
from typing import NamedTuple

import numpy as np

from kvext.runtime.logits import Logits, RowLogits
from kvext.sampling.candidates import SamplingParams, candidates, greedy, largest
from kvext.sampling.processing import Processing


class Ranking(NamedTuple):
    """Asks for a row's best few tokens in place of one, as beam search needs."""

    n_tokens: int
    offset: float  # the beam's log-probability so far
    random: np.random.Generator  # for a sampled ranking's noise


class SamplingInput(NamedTuple):
    """All that the sampler needs for one row: its logits, and how to sample from them."""

    logits: RowLogits
    processing: Processing | None = None
    sampling: SamplingParams | None = None  # None is greedy
    uniform: float = 0.0  # where a draw falls, from 0 up to 1
    ranking: Ranking | None = None


class Ranked(NamedTuple):
    """One of the tokens that a `Ranking` asked for."""

    token: int
    log_probability: float  # including the ranking's offset
    key: float  # what it is ranked by: the log-probability, plus any noise


class Sample(NamedTuple):
    """The sampler's result for one row: a token or, for a `Ranking`, the best few."""

    token: int = -1
    ranked: tuple[Ranked, ...] = ()  # in the order of their ids


def sample_on_host(sampling_input: SamplingInput) -> Sample:
    row, processing, sampling, uniform, ranking = sampling_input
    logits = row.values if processing is None else processing.applied(row.values)
    if ranking is not None:
        return Sample(ranked=_rank(logits, sampling, ranking))
    if sampling is None:
        return Sample(greedy(logits))
    return Sample(candidates(logits, *sampling).draw(uniform))


def _rank(logits: Logits, sampling: SamplingParams | None, ranking: Ranking) -> tuple[Ranked, ...]:
    totals = _log_probabilities(logits, sampling) + ranking.offset
    # The top of log-probabilities plus Gumbel noise is a sample without replacement.
    keys = totals + ranking.random.gumbel(size=len(totals)) if sampling else totals
    best = largest(keys, min(ranking.n_tokens, len(keys)))
    best = best[totals[best] > -np.inf]
    by_key = best[np.argsort(-keys[best], kind="stable")]
    ids = np.sort(by_key[: ranking.n_tokens])
    return tuple(map(Ranked, ids.tolist(), totals[ids].tolist(), keys[ids].tolist()))


def _log_probabilities(logits: Logits, sampling: SamplingParams | None) -> Logits:
    if sampling:
        ids, weights = candidates(logits, *sampling)
        logits = np.full_like(logits, -np.inf)
        with np.errstate(divide="ignore"):
            logits[slice(None) if ids is None else ids] = np.log(weights)
    with np.errstate(over="ignore"):
        shifted: Logits = logits - logits[greedy(logits)]
    return shifted - math.log(np.exp(shifted).sum())
