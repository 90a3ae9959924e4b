"""A LoRA adapter, laid out for the decoder."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kvext.ops.backend import Matrix

Place = tuple[int, str]  # a layer's index and a matrix's role; the tables' index is -1


class Up(NamedTuple):
    matrix: Matrix
    ranks: slice  # the results of `down` that it takes
    outputs: slice


class LowRank(NamedTuple):
    """x, through `down` and then each of `ups`, is added to a matrix's result. Modules that are one
    matrix here, such as q, k and v, share one `down`."""

    down: Matrix
    ups: list[Up]
    rank: int


@dataclass(frozen=True, eq=False)
class Adapter:
    parts: dict[Place, LowRank]
    fingerprint: str  # of all that decides its results


class AdapterRun(NamedTuple):
    """Neighbouring tokens of a step that have one adapter."""

    adapter: Adapter
    first: int
    end: int
    # If only some of the tokens have it: int32 [end - first], which is 0 for the others.
    mask: Tensor | None = None


def adapter_runs(adapters: Sequence[Adapter | None]) -> tuple[AdapterRun, ...]:
    """From each token's."""
    runs, end = [], 0
    for adapter, tokens in itertools.groupby(adapters) if any(adapters) else ():
        first, end = end, end + len(list(tokens))
        runs += [AdapterRun(adapter, first, end)] if adapter else []
    return tuple(runs)
