"""A mixture of experts. A step reads only the matrices that some token has chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvext.nn.layers.context import LayerContext
from kvext.nn.layers.mlp import Mlp, gates_first
from kvext.nn.names import TensorNames
from kvext.nn.specs import MatrixSpec, Specs
from kvext.ops.blocks import Role


@dataclass(frozen=True)
class Experts:
    """A feed-forward in which a router sends each token to a few of many MLPs."""

    mlp: Mlp  # describes each expert
    n_experts: int
    n_chosen: int
    routing: str  # "softmax", "softmax_of_chosen" or "sparse_mixer"
    jitter: float = 0.0
    shared: Mlp | None = None  # one more expert, which every token takes, weighted by a sigmoid

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        reorder = gates_first if names.interleaved_gates else None
        up = MatrixSpec(names.expert_up, self.mlp.up_sizes, hidden_size, reorder=reorder)
        down = MatrixSpec([names.expert_down], [hidden_size], self.mlp.size, Role.SENSITIVE)
        specs: Specs = {
            "router": MatrixSpec([names.router], [self.n_experts], hidden_size, Role.ROUTER),
            "up": up._replace(n_experts=self.n_experts),
            "down": down._replace(n_experts=self.n_experts),
        }
        if shared := self.shared:
            # The shared expert keeps more bits when it is quantised. It is a small part of the
            # weights, but its rounding errors reach every token.
            specs["shared_up"] = MatrixSpec(
                names.shared_up, shared.up_sizes, hidden_size, Role.SENSITIVE
            )
            specs["shared_down"] = MatrixSpec(
                [names.shared_down], [hidden_size], shared.size, Role.SENSITIVE
            )
            specs["shared_gate"] = MatrixSpec([names.shared_gate], [1], hidden_size, Role.ROUTER)
        return specs

    def run(self, context: LayerContext, out: Tensor, x: Tensor) -> None:
        if self.shared is None:
            self._run_chosen(context, out, x)
            return
        buffer = context.activations.buffer
        # In `results` and `weights`, column 0 is for the weighted sum of the chosen experts, and
        # column 1 is for the shared expert.
        results = buffer("chosen_and_shared", 2, out.shape[1])
        weights = buffer("chosen_and_shared_weights", 2, dtype=torch.float32)
        gate = buffer("shared_gate", 1, dtype=torch.float32)
        self._run_chosen(context, results[:, 0], x)
        self.shared.run(context, results[:, 1], x, "shared_")
        context.multiply("shared_gate", gate, x)
        # The chosen experts' sum has a weight of 1. Torch's `fill_` is not recorded, but no kernel
        # overwrites that column, so it still holds 1 when the recording is replayed.
        ones = weights[:, :1].fill_(1)
        context.queue.activate(weights[:, 1:], gate, "gated_sigmoid", 0, ones)
        context.queue.mix(out, results, weights)

    def _run_chosen(self, context: LayerContext, out: Tensor, x: Tensor) -> None:
        queue = context.queue
        buffer = context.activations.buffer
        scores = buffer("expert_scores", self.n_experts, dtype=torch.float32)
        chosen = buffer("chosen_experts", self.n_chosen, dtype=torch.int32)
        shares = buffer("expert_shares", self.n_chosen, dtype=torch.float32)
        context.multiply("router", scores, x)
        queue.route(chosen, shares, scores, self.routing, self.jitter)

        def multiply(key: str, out: Tensor, x: Tensor) -> None:
            matrix = context.weights.matrices[key]
            context.backend.multiply_experts(queue, out, x, matrix, chosen, self.n_experts)

        # Flattened, these have a row for each choice of each token.
        up = buffer("up", self.n_chosen, sum(self.mlp.up_sizes)).flatten(0, 1)
        activated = buffer("activated", self.n_chosen, self.mlp.size).flatten(0, 1)
        down = buffer("down", self.n_chosen, out.shape[1])
        multiply("up", up, x)
        queue.activate(activated, up, self.mlp.activation, self.mlp.activation_limit, None)
        multiply("down", down.flatten(0, 1), activated)
        queue.mix(out, down, shares)
