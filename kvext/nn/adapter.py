"""A LoRA adapter, laid out for the decoder."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvext.checks import ceil_div
from kvext.ops.backend import Backend, Matrix
from kvext.ops.native import Kernels

# A layer's index, and the key by which that layer declares a matrix.
MatrixId = tuple[int, str]
EMBEDDING: MatrixId = -1, "embedding"
HEAD: MatrixId = -1, "head"


class Up(NamedTuple):
    """One of LoRA's B matrices, already scaled."""

    matrix: Matrix
    ranks: slice  # the results of `down` that it takes
    outputs: slice  # the outputs of the adapted matrix that it adds to


class LowRank(NamedTuple):
    """The update of one matrix: its input goes through `down`, and then through each of `ups`.

    Modules that the decoder stacks into one matrix, such as q, k and v, share one `down`.
    """

    down: Matrix
    ups: list[Up]
    rank: int

    def add_ups(
        self, backend: Backend, queue: Kernels, out: Tensor, low: Tensor, mask: Tensor | None
    ) -> None:
        """Multiply `low`, which is the result of `down`, by each B, and add that to `out`."""
        for matrix, ranks, outputs in self.ups:
            backend.multiply(queue, out[:, outputs], low[:, ranks], matrix, adds=True, mask=mask)


def padded_rank(rank: int) -> int:
    """Return a width for the results of `down` that starts each row on a 16-byte boundary."""
    return ceil_div(rank, 8) * 8


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter: an update for each matrix that it adapts."""

    parts: dict[MatrixId, LowRank]
    fingerprint: str  # a hash of everything that decides its results
    # A and B, already scaled and on the host, by the name of the image encoder's weight.
    encoder_parts: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    encoder_fingerprint: str = ""  # a hash of those alone, or empty if there are none


class AdapterRun(NamedTuple):
    """Neighbouring tokens of a step that have the same adapter."""

    adapter: Adapter
    first: int
    end: int
    # If only some of these tokens have the adapter: int32 [end - first], 0 for the others.
    mask: Tensor | None = None


def adapter_runs(adapters: Sequence[Adapter | None]) -> tuple[AdapterRun, ...]:
    """Group tokens into runs, given each token's adapter. Tokens without one are left out."""
    if not any(adapters):
        return ()
    runs = []
    first = 0
    for adapter, tokens in itertools.groupby(adapters):
        end = first + len(list(tokens))
        if adapter:
            runs.append(AdapterRun(adapter, first, end))
        first = end
    return tuple(runs)
