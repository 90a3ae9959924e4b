"""LFM2's mixer."""

from dataclasses import dataclass

from torch import Tensor

from kvext.nn.layers.context import LayerContext
from kvext.nn.layers.convolution import convolution_cells, declare_taps
from kvext.nn.names import TensorNames
from kvext.nn.specs import MatrixSpec, Specs, StateCache, VectorSpec
from kvext.ops.blocks import Role


@dataclass(frozen=True)
class ShortConvolution:
    """A mixer that convolves the last few tokens, with a gate before and a gate after."""

    width: int
    length: int  # in tokens
    has_bias: bool

    @property
    def cache(self) -> StateCache:
        return StateCache(convolution_cells(self.width))

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        specs: Specs = {
            "recurrent_in": MatrixSpec(names.recurrent_in, [3 * self.width], hidden_size),
            "recurrent_out": MatrixSpec(
                [names.recurrent_out], [hidden_size], self.width, Role.SENSITIVE
            ),
            "taps": declare_taps(names, self.width, self.length),
        }
        if self.has_bias:
            specs["taps_bias"] = VectorSpec(f"{names.convolution}.bias", (self.width,))
        return specs

    def run(self, context: LayerContext, out: Tensor, x: Tensor) -> None:
        queue = context.queue
        buffer = context.activations.buffer
        projected = buffer("projected", 3 * self.width)
        context.multiply("recurrent_in", projected, x)
        gate_before, gate_after, values = projected.chunk(3, 1)

        gated = buffer("gated", self.width)
        queue.activate(gated, gate_before, "product", 0, values)
        convolved = buffer("convolved", self.width)
        taps = context.weights.vectors["taps"]
        bias = context.weights.vectors.get("taps_bias")
        queue.convolve(
            convolved, gated, taps, bias, False, context.cache.states, context.first_cell
        )
        mixed = buffer("mixed", self.width)
        queue.activate(mixed, gate_after, "product", 0, convolved)
        context.multiply("recurrent_out", out, mixed)
