"""The one decoder, for every family and both devices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvext.nn.architecture import Architecture
from kvext.nn.weights import Mlp, Norm, Weights
from kvext.ops.backend import Backend, StepIndices
from kvext.ops.native import Kernels
from kvext.step import Step


class Activations:
    """Every buffer of a forward pass. They never move, so the pass can be replayed."""

    def __init__(self, arch: Architecture, backend: Backend, n_tokens: int) -> None:
        def buffer(*shape: int, dtype: torch.dtype = backend.activation_dtype) -> Tensor:
            return torch.empty(n_tokens, *shape, dtype=dtype, device=backend.device)

        self.rotation = buffer(2, arch.rope.n_pairs, dtype=torch.float32)
        self.residual = buffer(arch.hidden_size, dtype=torch.float32)
        self.update = buffer(arch.hidden_size)  # what the next norm adds to the residual
        self.normed = buffer(arch.hidden_size)
        self.qkv = buffer(sum(arch.qkv_sizes))
        self.q, self.k, self.v = (
            part.unflatten(1, (-1, arch.head_dim)) for part in self.qkv.split(arch.qkv_sizes, 1)
        )
        self.attended = buffer(arch.n_heads, arch.head_dim)
        self.up = buffer(sum(arch.up_sizes))
        self.activated = buffer(arch.mlp_size)


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        self._weights = weights

    def embed(self, step: Step, a: Activations) -> None:
        a.residual.copy_(self._weights.embedding.rows(step.tokens))
        a.update.zero_()

    def layers(
        self,
        queue: Kernels,
        a: Activations,
        step: StepIndices,
        pages: Sequence[tuple[Tensor, Tensor]],
    ) -> None:
        """Store the embedded tokens' K/V, and leave their final hidden states in `a.normed`."""
        rules = self.architecture.attention
        for layer, kv, rule in zip(self._weights.layers, pages, rules, strict=True):
            self._add_and_norm(queue, a, layer.attention_norm)
            layer.qkv.multiply(queue, a.qkv, a.normed)
            queue.rope_append(*kv, a.q, a.k, a.v, step.slots, a.rotation)
            self.backend.attention(queue, a.attended, a.q, kv, step, rule)
            layer.attention_out.multiply(queue, a.update, a.attended.flatten(1))
            self._add_and_norm(queue, a, layer.mlp_norm)
            self._mlp(queue, a, layer.mlp)
        self._add_and_norm(queue, a, self._weights.final_norm)

    def head(self, queue: Kernels, hidden: Tensor) -> Tensor:
        """[n, hidden_size] to float32 logits [n, vocab_size]."""
        logits = hidden.new_empty(len(hidden), self.architecture.vocab_size, dtype=torch.float32)
        self._weights.head.multiply(queue, logits, hidden)
        return logits

    def _add_and_norm(self, queue: Kernels, a: Activations, norm: Norm) -> None:
        eps = self.architecture.norm_eps
        queue.norm(a.normed, a.update, a.residual, norm.weight, norm.bias, eps, False)

    def _mlp(self, queue: Kernels, a: Activations, mlp: Mlp) -> None:
        mlp.up.multiply(queue, a.up, a.normed)
        queue.activate(a.activated, a.up, self.architecture.activation, 0.0)
        mlp.down.multiply(queue, a.update, a.activated)
