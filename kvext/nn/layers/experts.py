"""A mixture of experts. Only the matrices that some token has chosen are read."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvext.nn.architecture import Architecture, Routing
from kvext.nn.weights import Mlp
from kvext.ops.backend import Backend, Matrix
from kvext.ops.native import Kernels


class Experts:
    """The buffers of one step, which all its layers of experts use in turn."""

    def __init__(self, arch: Architecture, routing: Routing, buffer: Callable[..., Tensor]) -> None:
        self._arch, self._routing, n_chosen = arch, routing, routing.n_chosen
        self._scores = buffer(routing.n_experts, dtype=torch.float32)
        self._chosen = buffer(n_chosen, dtype=torch.int32)
        self._weights = buffer(n_chosen, dtype=torch.float32)
        self._up = buffer(n_chosen, 2 * routing.mlp_size).flatten(0, 1)
        self._activated = buffer(n_chosen, routing.mlp_size).flatten(0, 1)
        self._down = buffer(n_chosen, arch.hidden_size)

    def run(
        self, backend: Backend, queue: Kernels, out: Tensor, x: Tensor, router: Matrix, mlp: Mlp
    ) -> None:
        routing, chosen = self._routing, self._chosen
        backend.multiply(queue, self._scores, x, router)
        queue.route(chosen, self._weights, self._scores, routing.kind, routing.jitter)
        backend.multiply_experts(queue, self._up, x, mlp.up, chosen, routing.n_experts)
        queue.activate(
            self._activated, self._up, self._arch.activation, self._arch.activation_limit, None
        )
        down = self._down.flatten(0, 1)
        backend.multiply_experts(queue, down, self._activated, mlp.down, chosen, routing.n_experts)
        queue.mix(out, self._down, self._weights)
