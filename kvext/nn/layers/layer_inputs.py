"""Gemma 4's per-layer embeddings: each token has a small vector for each layer, which gates one
more update of the residual stream."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvext.nn.architecture import Architecture
from kvext.nn.weights import InputTables, Mlp
from kvext.ops.backend import Backend
from kvext.ops.native import Kernels


class LayerInputs:
    """The buffers of one step."""

    def __init__(
        self,
        arch: Architecture,
        backend: Backend,
        tables: InputTables,
        buffer: Callable[..., Tensor],
    ) -> None:
        self._arch, self._backend, self._tables = arch, backend, tables
        shape = arch.n_layers, arch.layer_input_size
        self._looked_up, self.vectors = buffer(*shape, dtype=torch.float32), buffer(*shape)
        self._gate = buffer(arch.layer_input_size)

    def look_up(self, queue: Kernels, tokens: Tensor) -> None:
        """It leaves alone the rows of negative ids."""
        scale = self._arch.layer_input_size**0.5
        queue.look_up(self._looked_up.flatten(1), self._tables.table.weights, tokens, scale)

    def prepare(self, queue: Kernels, tokens: Tensor, embeddings: Tensor) -> None:
        self.look_up(queue, tokens)
        vectors, arch = self.vectors, self._arch
        self._backend.multiply(queue, vectors.flatten(1), embeddings, self._tables.projection)
        # The model divides by sqrt(hidden_size) first, which a norm feels only through its epsilon.
        eps = arch.norm_eps * arch.hidden_size
        queue.norm(vectors, vectors, None, self._tables.norm.weight, None, eps, False, 1)
        queue.norm(vectors, vectors, self._looked_up, None, None, 0, False, 0.5**0.5)

    def run(self, queue: Kernels, out: Tensor, stream: Tensor, layer: int, mlp: Mlp) -> None:
        self._backend.multiply(queue, self._gate, stream, mlp.up)
        queue.activate(self._gate, self._gate, self._arch.activation, 0, self.vectors[:, layer])
        self._backend.multiply(queue, out, self._gate, mlp.down)
