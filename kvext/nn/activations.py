"""The buffers of a forward pass."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kvext.nn.adapter import AdapterRun, MatrixId, padded_rank
from kvext.nn.rope import Rope
from kvext.ops.backend import Backend, Matrix
from kvext.ops.native import Kernels


class Activations:
    """Every buffer of a forward pass. They never move, so the pass can be recorded and replayed."""

    def __init__(
        self,
        backend: Backend,
        hidden_size: int,
        tokens: Tensor,
        positions: Tensor,
        rotations: Mapping[Rope, Tensor],
        runs: tuple[AdapterRun, ...],
    ) -> None:
        self._backend = backend
        self._buffers: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}
        self.tokens = tokens  # int32 [n_tokens]
        self.positions = positions  # int32 [n_tokens]
        self.rotations = rotations  # each is float32 [n_tokens, 2, n_pairs]
        self.runs = runs
        self.no_slots = self.buffer("no_slots", dtype=torch.int32).fill_(-1)
        # The embeddings of learned positions. It stays zero in a model that has none.
        self.positional = self.buffer("positional", hidden_size).zero_()
        self.residual = self.buffer("residual", hidden_size, dtype=torch.float32)
        self.update = self.buffer("update", hidden_size)  # the next norm adds it to the residual
        self.normed = self.buffer("normed", hidden_size)
        ranks = (part.rank for run in runs for part in run.adapter.parts.values())
        self.low_rank = self.buffer("low_rank", padded_rank(max(ranks, default=0)))

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a buffer of [n_tokens, *shape], by default in the back end's activation type.

        Layers that ask with the same name, shape and type share one buffer.
        """
        dtype = dtype or self._backend.activation_dtype
        key = name, shape, dtype
        if key not in self._buffers:
            device = self._backend.device
            self._buffers[key] = torch.empty(len(self.tokens), *shape, dtype=dtype, device=device)
        return self._buffers[key]

    def multiply(
        self,
        queue: Kernels,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        matrix_id: MatrixId,
        runs: Sequence[AdapterRun],
    ) -> None:
        """Set `out` to x times the matrix, plus each run's adapter's update of that matrix."""
        self._backend.multiply(queue, out, x, matrix)
        for adapter, first, end, mask in runs:
            if part := adapter.parts.get(matrix_id):
                low = self.low_rank[first:end, : part.rank]
                self._backend.multiply(queue, low, x[first:end], part.down)
                part.add_ups(self._backend, queue, out[first:end], low, mask)
