"""Log-probabilities of given tokens, and of the best ids in their places, from the raw logits."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvext.cache.row import Row
from kvext.errors import InputError
from kvext.ops.uploads import uploaded
from kvext.runtime.logits import Results
from kvext.runtime.runtime import Chunking, Runtime


class Logprobs(NamedTuple):
    """Holds a token's log-probability, and those of the best ids in its place."""

    token: int
    logprob: float
    best: dict[int, float]  # best first


def logprobs_of(
    logits: torch.Tensor, tokens: Sequence[int], n_best: Sequence[int]
) -> list[Logprobs]:
    """Return one entry for each row of `logits`, which is [n, vocab_size]."""
    table = logits.log_softmax(1)
    width = min(max(n_best), table.shape[1])
    best_values, best_ids = table.topk(width)
    own = table.gather(1, uploaded(torch.tensor(tokens, device="cpu")[:, None], table.device))
    # One tensor comes back, so that a GPU is waited for once. A float32 holds any id exactly.
    rows = torch.cat([own, best_values, best_ids.float()], 1).tolist()
    found = []
    for token, count, (logprob, *best) in zip(tokens, n_best, rows, strict=True):
        ids = map(int, best[width : width + count])
        found.append(Logprobs(token, logprob, dict(zip(ids, best, strict=False))))
    return found


def check_scorable(n_before: int, n_tokens: int, n_positions: int) -> None:
    if n_before + n_tokens > n_positions:
        raise InputError(
            f"cannot score {n_tokens} tokens after {n_before}: "
            f"the model's context holds {n_positions}"
        )


class Scoring:
    """Holds tokens that are to be scored after a context, and their scores so far."""

    def __init__(self, row: Row, tokens: list[int], n_best: int = 0) -> None:
        """`row` holds the context. It is extended as the tokens are scored."""
        self.row = row
        self.n_context = len(row.tokens)
        self.tokens = tokens
        self.n_best = n_best
        self.found: list[Logprobs] = []

    @property
    def is_done(self) -> bool:
        return len(self.found) == len(self.tokens)


def score_more(
    runtime: Runtime, scorings: list[Scoring], chunking: Chunking, most_tokens: int
) -> None:
    """Score up to `most_tokens` more tokens in all.

    Each token is scored in the rope regime of the tokens before it. So a scoring stops at the
    threshold, and goes on from there in the next call.
    """
    wanted: dict[Row, int] = {}
    active = []
    for scoring in scorings:
        count = _prepare(runtime, scoring, most_tokens)
        if count:
            wanted[scoring.row] = count
            active.append(scoring)
            most_tokens -= count
    unscored = [iter(scoring.tokens[len(scoring.found) :]) for scoring in active]

    def note(targets: list[int], results: Results) -> None:
        logits = torch.from_numpy(results) if isinstance(results, np.ndarray) else results
        tokens = [next(unscored[target]) for target in targets]
        n_best = [active[target].n_best for target in targets]
        for target, found in zip(targets, logprobs_of(logits, tokens, n_best), strict=True):
            active[target].found.append(found)

    runtime.forward(wanted, chunking._replace(stops_after_one=False), note)


def _prepare(runtime: Runtime, scoring: Scoring, most_tokens: int) -> int:
    """Give the row all that precedes the last token to be scored now. Return how many will be."""
    row = scoring.row
    n_scored = len(scoring.found)
    if len(row.tokens) > scoring.n_context + n_scored:  # A full pool refused the last call.
        runtime.rows.truncate(row, scoring.n_context + n_scored)
    row.tokens.extend(scoring.tokens[len(row.tokens) - scoring.n_context : n_scored])
    extents = range(row.extent, row.extent + min(len(scoring.tokens) - n_scored, most_tokens))
    regime_of = runtime.architecture.rope.regime_of
    count = bisect.bisect_right(extents, regime_of(row.extent), key=regime_of)
    if count:
        row.tokens.extend(scoring.tokens[n_scored : n_scored + count - 1])
    return count
