"""Gemma 4's per-layer embeddings.

Each token has a small vector for each layer, which gates one more update of the residual stream.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvext.nn.activations import Activations
from kvext.nn.layers.context import LayerContext
from kvext.nn.names import TensorNames
from kvext.nn.specs import MatrixSpec, NormSpec, Specs
from kvext.nn.weights import InputTables
from kvext.ops.backend import Backend
from kvext.ops.native import Kernels


@dataclass(frozen=True)
class LayerInputs:
    """Computes the tokens' vectors once in a step, and applies one of them in each layer."""

    n_layers: int
    size: int  # of one token's vector for one layer
    activation: str
    pad_id: int  # an appended embedding has no id, so it takes this one's vectors

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        """Return the weights that each layer needs."""
        return {
            "input_gate": MatrixSpec([names.input_gate], [self.size], hidden_size),
            "input_out": MatrixSpec([names.input_out], [hidden_size], self.size),
            "post_input_norm": NormSpec(names.post_input_norm, hidden_size),
        }

    def vectors(self, activations: Activations) -> Tensor:
        """Return the buffer that `prepare` fills: [n_tokens, n_layers, size]."""
        return activations.buffer("layer_inputs", self.n_layers, self.size)

    def look_up(
        self, queue: Kernels, activations: Activations, tables: InputTables, tokens: Tensor
    ) -> Tensor:
        """Fill and return a buffer of the table's rows. Rows of negative ids stay as they are."""
        rows = activations.buffer("input_rows", self.n_layers, self.size, dtype=torch.float32)
        queue.look_up(rows.flatten(1), tables.table.weights, tokens, self.size**0.5)
        return rows

    def prepare(
        self,
        backend: Backend,
        queue: Kernels,
        activations: Activations,
        tables: InputTables,
        norm_eps: float,
    ) -> None:
        """Compute the tokens' vectors for all layers, from their ids and their embeddings."""
        embeddings = _add_to_residual(queue, activations, activations.positional)
        rows = self.look_up(queue, activations, tables, activations.tokens)
        vectors = self.vectors(activations)
        backend.multiply(queue, vectors.flatten(1), embeddings, tables.projection)
        # The model divides by sqrt(hidden_size) first. That changes the norm's result only through
        # its epsilon, so we scale the epsilon instead.
        eps = norm_eps * embeddings.shape[1]
        queue.norm(vectors, vectors, None, tables.norm.weight, None, eps, False, 1)
        # Without weights, the norm kernel only adds and scales.
        queue.norm(vectors, vectors, rows, None, None, 0, False, 0.5**0.5)

    def run(self, context: LayerContext) -> None:
        """Add the buffer `update` to the residual stream, and leave one more update in it."""
        activations = context.activations
        stream = _add_to_residual(context.queue, activations, activations.update)
        gate = activations.buffer("input_gate", self.size)
        context.multiply("input_gate", gate, stream)
        vectors = self.vectors(activations)[:, context.layer_index]
        context.queue.activate(gate, gate, self.activation, 0, vectors)
        context.multiply("input_out", activations.update, gate)
        context.normalise("post_input_norm", activations.update, activations.update)


def _add_to_residual(queue: Kernels, activations: Activations, x: Tensor) -> Tensor:
    """Add x to the residual stream, and return a copy of the sum in the activation type."""
    queue.norm(activations.normed, x, activations.residual, None, None, 0, False, 1)
    return activations.normed
