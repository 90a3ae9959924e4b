"""A layer: a mixer and a feed-forward, each between a norm and the residual stream."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvext.nn.layers.context import LayerContext
from kvext.nn.layers.experts import Experts
from kvext.nn.layers.layer_inputs import LayerInputs
from kvext.nn.layers.mlp import Mlp
from kvext.nn.names import TensorNames
from kvext.nn.specs import KvCache, NormSpec, ScalarSpec, Specs, StateCache


class Mixer(Protocol):
    """The part of a layer through which a token sees earlier ones: attention or a recurrence."""

    @property
    def cache(self) -> KvCache | StateCache | None:
        """What it keeps between steps, or None if it reads another layer's K/V."""

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        """Return the weights that it needs."""

    def run(self, context: LayerContext, out: Tensor, x: Tensor) -> None:
        """Queue the kernels that compute `out` from x. Both are [n_tokens, hidden_size]."""


FeedForward = Mlp | Experts


@dataclass(frozen=True)
class Layer:
    """The description of one layer. It holds no weights, so equal layers can share one."""

    mixer: Mixer
    feed_forward: FeedForward
    has_post_norms: bool = False  # a norm on each part's result, before it joins the residual
    inputs: LayerInputs | None = None
    has_scale: bool = False  # a stored factor multiplies the residual stream at the layer's end

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        """Return all the layer's weights. The matrices are in the order in which they run."""
        specs = self.mixer.declare(names, hidden_size)
        specs |= self.feed_forward.declare(names, hidden_size)
        specs["mixer_norm"] = NormSpec(names.mixer_norm, hidden_size)
        specs["mlp_norm"] = NormSpec(names.mlp_norm, hidden_size)
        if self.has_post_norms:
            specs["post_mixer_norm"] = NormSpec(names.post_mixer_norm, hidden_size)
            specs["post_mlp_norm"] = NormSpec(names.post_mlp_norm, hidden_size)
        if self.inputs:
            specs |= self.inputs.declare(names, hidden_size)
        if self.has_scale:
            specs["scale"] = ScalarSpec(names.layer_scale)
        return specs

    def run(self, context: LayerContext) -> None:
        """Run the layer on the buffer `normed`, which has been through its "mixer_norm".

        The last result is left in the buffer `update`. The norm that follows the layer adds it to
        the residual stream, in the same kernel.
        """
        update = context.activations.update
        normed = context.activations.normed
        self.mixer.run(context, update, normed)
        if self.has_post_norms:
            context.normalise("post_mixer_norm", update, update)
        context.normalise("mlp_norm", normed, update, context.activations.residual)
        self.feed_forward.run(context, update, normed)
        if self.has_post_norms:
            context.normalise("post_mlp_norm", update, update)
        if self.inputs:
            self.inputs.run(context)
