"""The dense feed-forward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvext.nn.layers.context import LayerContext
from kvext.nn.names import TensorNames
from kvext.nn.specs import MatrixSpec, Specs
from kvext.ops.blocks import Role
from kvext.ops.quantized import Weight


@dataclass(frozen=True)
class Mlp:
    """A feed-forward of two matrices, with an activation between them."""

    size: int
    activation: str = "gated_silu"  # as the kernel names it
    activation_limit: float = 0.0

    @property
    def up_sizes(self) -> list[int]:
        """The parts of the first matrix's result. Any gates come first."""
        return [self.size] if self.activation == "gelu_tanh" else [self.size, self.size]

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        reorder = gates_first if names.interleaved_gates else None
        # After K and V, rounding costs most in the matrices that write to the residual stream, and
        # in the layers at either end of the model.
        return {
            "up": MatrixSpec(
                names.up, self.up_sizes, hidden_size, is_sensitive_near_ends=True, reorder=reorder
            ),
            "down": MatrixSpec([names.down], [hidden_size], self.size, Role.SENSITIVE),
        }

    def run(self, context: LayerContext, out: Tensor, x: Tensor, prefix: str = "") -> None:
        """Queue the kernels. The keys of its two matrices start with `prefix`."""
        up = context.activations.buffer("up", sum(self.up_sizes))
        activated = context.activations.buffer("activated", self.size)
        context.multiply(prefix + "up", up, x)
        context.queue.activate(activated, up, self.activation, self.activation_limit, None)
        context.multiply(prefix + "down", out, activated)


def gates_first(outputs: Weight) -> Weight:
    """Sort outputs that alternate between gate and up into all gates, and then all the rest."""
    return outputs[torch.arange(len(outputs), device="cpu").view(-1, 2).T.flatten()]
