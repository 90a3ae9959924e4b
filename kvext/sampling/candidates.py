"""From one row's logits to the tokens it may take. Nothing here sorts the whole vocabulary."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvext.errors import InputError

_FLOORS = (1e-2, 1e-3, 2e-4, 3e-5, 1e-6, 1e-8, 0)  # as shares of the best token's weight
COLDEST, HOTTEST = 1e-30, 1e30  # temperatures beyond these are as good as 0, or as the limit


class SamplingParams(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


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
        raise no_choice(best, logits[best])
    return best


def no_choice(best: int, top: float) -> InputError:
    problem = "no finite value" if top < 0 else f"{top} at id {best}"
    return InputError(f"cannot choose a token: the logits hold {problem}")


def largest(values: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """Where the `count` largest values are, and any that tie with the last, in index order."""
    # The count-th largest of a few columns' maxima is a floor that only a few values pass.
    n_columns = min(len(values), max(1024, 4 * count))
    maxima = values[: len(values) // n_columns * n_columns].reshape(-1, n_columns).max(0)
    above = np.flatnonzero(values >= np.partition(maxima, -count)[-count])
    found = values[above]
    return np.compress(found >= np.partition(found, -count)[-count], above)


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
    if temperature < COLDEST:
        return Candidates(np.array([best]), np.ones(1, np.float32))
    top, ids = logits[best], None
    if 0 < top_k < len(logits):
        ids = largest(logits, top_k)
        logits = logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - top
        weights /= np.float32(min(temperature, HOTTEST))
        np.exp(weights, out=weights)

    if 0 < top_p < 1:
        needed = top_p * float(weights.sum())
        # Lower a floor until the tokens above it hold enough, so that only those are sorted.
        for floor in _FLOORS:
            kept = np.flatnonzero(weights >= max(floor, min_p))
            if floor <= min_p or weights[kept].sum(dtype=np.float64) >= needed:
                break
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = kept[: np.searchsorted(np.cumsum(weights[kept], dtype=np.float64), needed) + 1]
    elif min_p > 0:
        kept = np.flatnonzero(weights >= min_p)
    else:
        return Candidates(ids, weights)
    return Candidates(kept if ids is None else ids[kept], weights[kept])
