"""Applies temperature, top-k, top-p and min-p to one row, without sorting the vocabulary.

This runs for each row of each step. So it calls arrays' methods, and not NumPy's functions of the
same names, which wrap them in Python.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError

_FLOORS = (1e-2, 1e-3, 2e-4, 3e-5, 1e-6, 1e-8, 0)  # as shares of the best token's weight
MIN_TEMPERATURE = 1e-30  # a lower one is greedy
MAX_TEMPERATURE = 1e30  # a higher one counts as this


class SamplingParams(NamedTuple):
    """The options that shape the distribution from which a token is drawn."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Candidates(NamedTuple):
    """The tokens that the sampling parameters leave, with their weights."""

    ids: NDArray[np.intp] | None  # None stands for the whole vocabulary
    weights: NDArray[np.float32]  # proportional to their probabilities

    def draw(self, uniform: float) -> int:
        """Return the token at which `uniform` falls. It is at least 0 and under 1."""
        running = self.weights.cumsum(dtype=np.float64)
        index = int(running.searchsorted(uniform * running[-1], "right"))
        return index if self.ids is None else int(self.ids[index])


def greedy(logits: NDArray[np.float32]) -> int:
    """Return the token with the highest logit, and of equals the lowest id."""
    best = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[best]):
        raise no_token_error(best, logits[best])
    return best


def no_token_error(best: int, top: float) -> InputError:
    """Return the error for a row whose highest logit, `top` at id `best`, is not finite."""
    problem = "no finite value" if top < 0 else f"{top} at id {best}"
    return InputError(f"cannot sample a token: the logits hold {problem}")


def largest(values: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """Return the ascending indices of the `count` largest values, and of ties with the last."""
    # Fold the values into columns. At least `count` values reach the count-th largest of the
    # columns' maxima, and usually few more do, so only those need to be partitioned.
    n_columns = min(len(values), max(1024, 4 * count))
    maxima = values[: len(values) // n_columns * n_columns].reshape(-1, n_columns).max(0)
    maxima.partition(-count)
    [above] = (values >= maxima[-count]).nonzero()
    found = values[above]
    ranked = found.copy()
    ranked.partition(-count)
    indices: NDArray[np.intp] = above.compress(found >= ranked[-count])
    return indices


def candidates(
    logits: NDArray[np.float32],
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Candidates:
    """Apply temperature, top-k, top-p and min-p, in that order. A limit of 0 is off.

    Top-k keeps tokens that tie with the k-th. Top-p keeps a token while the total probability of
    those before it is under `top_p`.
    """
    best = greedy(logits)
    if temperature < MIN_TEMPERATURE:
        return Candidates(np.array([best]), np.ones(1, np.float32))
    top = logits[best]
    ids = None
    if 0 < top_k < len(logits):
        ids = largest(logits, top_k)
        logits = logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - top
        weights /= np.float32(min(temperature, MAX_TEMPERATURE))
        np.exp(weights, out=weights)

    if 0 < top_p < 1:
        needed = top_p * float(weights.sum())
        # Lower a floor until the tokens above it hold enough, so that only those are sorted.
        for floor in _FLOORS:
            [kept] = (weights >= max(floor, min_p)).nonzero()
            if floor <= min_p or weights[kept].sum(dtype=np.float64) >= needed:
                break
        kept = kept[(-weights[kept]).argsort(kind="stable")]
        running = weights[kept].cumsum(dtype=np.float64)
        kept = kept[: running.searchsorted(needed) + 1]
    elif min_p > 0:
        [kept] = (weights >= min_p).nonzero()
    else:
        return Candidates(ids, weights)
    return Candidates(kept if ids is None else ids[kept], weights[kept])
