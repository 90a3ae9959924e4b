"""Choosing one token from one row's logits. Nothing here sorts the whole vocabulary."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError


def greedy(logits: NDArray[np.float32]) -> int:
    """Ties take the lowest id."""
    best = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[best]):
        problem = "no finite value" if logits[best] < 0 else f"{logits[best]} at id {best}"
        raise InputError(f"cannot choose a token: the logits hold {problem}")
    return best


def sample(
    logits: NDArray[np.float32],
    uniform: Callable[[], float],
    temperature: float,
    top_k: int,
    top_p: float,
) -> int:
    """Temperature, then top-k (ties with the k-th stay), then top-p (a token stays while the
    probability before it is under top_p)."""
    best = greedy(logits)
    if temperature < np.finfo(np.float32).tiny or top_k == 1:
        return best
    top = logits[best]
    ids = None
    if 0 < top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
        logits = logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - top) / np.float32(min(temperature, 1e30)))

    if top_p < 1:
        total = float(weights.sum())
        # All the tokens under this weight together hold less than the tail that top-p cuts off.
        likely = np.flatnonzero(weights >= (1 - top_p) * total / len(weights) / 2)
        order = likely[np.argsort(-weights[likely], kind="stable")]
        running = np.cumsum(weights[order], dtype=np.float64)
        running = running[: np.searchsorted(running, top_p * total) + 1]
        ids = order if ids is None else ids[order]
    else:
        running = np.cumsum(weights, dtype=np.float64)
    index = int(np.searchsorted(running, uniform() * running[-1], side="right"))
    return index if ids is None else int(ids[index])
