"""From one row's logits to the tokens it may take. Nothing here sorts the whole vocabulary."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError


class Candidates(NamedTuple):
    ids: NDArray[np.intp] | None  # None: the whole vocabulary
    weights: NDArray[np.float32]  # proportional to their probabilities

    def draw(self, uniform: float) -> int:
        """`uniform` is from 0 up to, and not including, 1."""
        running = np.cumsum(self.weights, dtype=np.float64)
        index = int(np.searchsorted(running, uniform * running[-1], side="right"))
        return index if self.ids is None else int(self.ids[index])


def greedy(logits: NDArray[np.float32]) -> int:
    """Ties take the lowest id."""
    best = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[best]):
        problem = "no finite value" if logits[best] < 0 else f"{logits[best]} at id {best}"
        raise InputError(f"cannot choose a token: the logits hold {problem}")
    return best


def candidates(
    logits: NDArray[np.float32],
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Candidates:
    """Temperature; then top-k, where ties with the k-th stay; then top-p, where a token stays
    while the probability before it is under top_p; then min-p. A limit of 0 is off."""
    best = greedy(logits)
    if temperature < 1e-30 or top_k == 1:
        return Candidates(np.array([best]), np.ones(1, np.float32))
    top, ids = logits[best], None
    if 0 < top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
        logits = logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - top
        weights /= np.float32(min(temperature, 1e30))
        np.exp(weights, out=weights)

    if 0 < top_p < 1:
        total = float(weights.sum())
        # All the tokens under this weight together hold less than the tail that top-p cuts off.
        kept = np.flatnonzero(weights >= max(min_p, 0.99 * (1 - top_p) * total / len(weights)))
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        running = np.cumsum(weights[kept], dtype=np.float64)
        kept = kept[: np.searchsorted(running, top_p * total) + 1]
    elif min_p > 0:
        kept = np.flatnonzero(weights >= min_p)
    else:
        return Candidates(ids, weights)
    return Candidates(kept if ids is None else ids[kept], weights[kept])
