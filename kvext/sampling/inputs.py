"""What a step asks of one row's logits, and how the host answers."""

import math
from typing import NamedTuple

import numpy as np

from kvext.runtime.logits import Logits, RowLogits
from kvext.sampling.candidates import SamplingParams, candidates, greedy, largest
from kvext.sampling.processing import Processing


class Ranking(NamedTuple):
    """Beam search wants a row's best few tokens, and not one."""

    n_tokens: int
    offset: float  # the beam's log-probability so far
    random: np.random.Generator  # for a sampled ranking's noise


class SamplingInput(NamedTuple):
    logits: RowLogits
    processing: Processing | None = None
    sampling: SamplingParams | None = None  # None: the best
    uniform: float = 0.0  # where a draw falls, from 0 up to 1
    ranking: Ranking | None = None


class Ranked(NamedTuple):
    token: int
    log_probability: float  # with the offset
    key: float  # what it is ranked by


class Sample(NamedTuple):
    token: int = -1
    ranked: tuple[Ranked, ...] = ()  # for a ranking, in the order of their ids


def sample_on_host(question: SamplingInput) -> Sample:
    row, processing, sampling, uniform, ranking = question
    logits = row.values if processing is None else processing.applied(row.values)
    if ranking is None:
        return Sample(candidates(logits, *sampling).draw(uniform) if sampling else greedy(logits))
    totals = _log_probabilities(logits, sampling) + ranking.offset
    # The top of log-probabilities plus Gumbel noise is a sample without replacement.
    keys = totals + ranking.random.gumbel(size=len(totals)) if sampling else totals
    best = largest(keys, min(ranking.n_tokens, len(keys)))
    best = best[totals[best] > -np.inf]
    best = np.sort(best[np.argsort(-keys[best], kind="stable")[: ranking.n_tokens]])
    return Sample(
        ranked=tuple(map(Ranked, best.tolist(), totals[best].tolist(), keys[best].tolist()))
    )


def _log_probabilities(logits: Logits, sampling: SamplingParams | None) -> Logits:
    if sampling:
        ids, weights = candidates(logits, *sampling)
        logits = np.full_like(logits, -np.inf)
        with np.errstate(divide="ignore"):
            logits[slice(None) if ids is None else ids] = np.log(weights)
    with np.errstate(over="ignore"):
        shifted: Logits = logits - logits[greedy(logits)]
    return shifted - math.log(np.exp(shifted).sum())
