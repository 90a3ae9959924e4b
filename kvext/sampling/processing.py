"""Applies penalties, biases and a grammar's mask to logits, before a token is sampled."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.runtime.logits import Logits

LARGEST_BIAS = 1e30  # far enough from the limit of float32 that sums of biases stay finite
Additions = tuple[NDArray[np.int64], NDArray[np.float32]]  # distinct ids, and a value for each


class Processing(NamedTuple):
    """Describes the changes as data, so that the host and a GPU can both apply them."""

    allowed: NDArray[np.bool_] | None = None  # a grammar's mask
    penalised: NDArray[np.int64] | None = None  # the ids that get the repetition penalty
    penalty: float = 1.0
    banned: NDArray[np.int64] | None = None  # They stay allowed if a grammar has no other token.
    added: Additions | None = None  # added to the logits before the repetition penalty

    def applied(self, logits: Logits) -> Logits:
        if self.allowed is None:
            scores = logits.copy()
        else:
            scores = np.where(self.allowed, logits, np.float32(-np.inf))
        if self.added:
            ids, values = self.added
            scores[ids] += values
        if self.penalised is not None:
            seen = scores[self.penalised]
            penalty = np.float32(self.penalty)
            # A positive logit is divided, and a negative one is multiplied. That is the lower of
            # the two results for a penalty over 1. Picking by sign instead is several times slower.
            pick = np.minimum if penalty > 1 else np.maximum
            with np.errstate(over="ignore"):
                scores[self.penalised] = pick(seen / penalty, seen * penalty)
        if self.banned is not None:
            before_ban = None if self.allowed is None else scores[self.banned]
            scores[self.banned] = -np.inf
            if before_ban is not None and scores.max() == -np.inf:
                scores[self.banned] = before_ban
        return scores
