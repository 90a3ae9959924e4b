"""What a layer is given when it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from kvext.nn.activations import Activations
from kvext.nn.weights import LayerWeights
from kvext.ops.backend import AttentionRule, Backend, LayerPages, States, StepIndices
from kvext.ops.native import Kernels

# It gets a layer's index, its rotated queries [n_tokens, n_heads, head_dim], and what they see.
OnQueries = Callable[[int, Tensor, LayerPages, StepIndices, AttentionRule], None]


class StepCache(NamedTuple):
    """The pool's pages, and the indices by which one step's tokens reach them."""

    groups: Sequence[StepIndices]  # for each layer group
    pages: Mapping[int, tuple[int, LayerPages]]  # a layer's group, and its K and V, if it keeps any
    states: States
    overflow_flags: Sequence[Tensor]  # int32 [1] for each layer: set if float16 cannot hold it
    on_queries: OnQueries | None = None  # only with a queue that runs each kernel at once


class LayerContext(NamedTuple):
    """One layer's view of a forward pass: its own weights, and what all layers share."""

    backend: Backend
    queue: Kernels
    activations: Activations
    cache: StepCache
    norm_eps: float
    layer_norm: bool
    layer_index: int
    weights: LayerWeights
    first_cell: int  # where this layer's recurrent state starts in a snapshot

    def multiply(self, key: str, out: Tensor, x: Tensor) -> None:
        """Set `out` to x times the layer's matrix of that key, with the tokens' adapters."""
        matrix = self.weights.matrices[key]
        runs = self.activations.runs
        self.activations.multiply(self.queue, out, x, matrix, (self.layer_index, key), runs)

    def normalise(
        self, key: str, out: Tensor, x: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> None:
        """Set `out` to the norm of x, with the layer's weights of that key.

        With `residual`, first set that to (residual + x) * scale, and take its norm instead.
        """
        norm = self.weights.norms[key]
        self.queue.norm(
            out, x, residual, norm.weight, norm.bias, self.norm_eps, self.layer_norm, scale
        )
