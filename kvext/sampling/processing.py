"""What the options do to a sequence's logits before a token is chosen."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.runtime.logits import Logits


class Processing(NamedTuple):
    """As data, so that it can be applied on the host or on a GPU."""

    allowed: NDArray[np.bool_] | None = None  # a grammar's mask
    penalised: NDArray[np.int32] | None = None  # ids
    penalty: float = 1.0
    banned: list[int] | None = None  # unless that would leave the grammar no token
    added: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None  # to distinct ids, first

    def applied(self, logits: Logits) -> Logits:
        allowed, seen, penalty, banned = (
            self.allowed,
            self.penalised,
            np.float32(self.penalty),
            self.banned,
        )
        scores = (
            logits.copy() if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
        )
        if self.added:
            scores[self.added[0]] += self.added[1]
        if seen is not None:
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                # A penalty of 0 makes every positive logit the highest, as in onnxruntime-genai.
                divided = scores[seen] / penalty if penalty else np.finfo(np.float32).max
                multiplied = np.where(scores[seen] == -np.inf, scores[seen], scores[seen] * penalty)
                scores[seen] = np.where(scores[seen] > 0, divided, multiplied)
        if banned:
            kept = scores[banned]
            scores[banned] = -np.inf
            if allowed is not None and scores.max() == -np.inf:
                scores[banned] = kept
        return scores
