"""The one decoder, for every family and both devices."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvext.nn.architecture import Architecture
from kvext.nn.routing import route
from kvext.nn.weights import Experts, Mlp, Norm, Weights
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
        self._unused_ids = torch.tensor(architecture.unused_ids, device=backend.device)

    @property
    def is_replayable(self) -> bool:
        """Whether `layers` launches the same kernels whatever the tokens."""
        return not self.architecture.n_experts

    def embed(self, step: Step, a: Activations) -> None:
        n_tokens = len(step.tokens)  # any buffer rows beyond are padding
        a.residual[:n_tokens] = self._weights.embedding.rows([max(t, 0) for t in step.tokens])
        if n_tokens < len(a.residual):
            a.residual[n_tokens:].zero_()
        if step.embeddings:
            vectors = torch.from_numpy(np.stack(list(step.embeddings.values())))
            a.residual[list(step.embeddings)] = vectors.to(a.residual.device)
        if self.architecture.embedding_scale != 1:
            a.residual.mul_(self.architecture.embedding_scale)
        a.update.zero_()
        if self._weights.positions:
            a.update[:n_tokens] = self._weights.positions.rows(step.positions)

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
            self._norm(queue, layer.attention_norm, a.normed, a.update, a.residual)
            layer.qkv.multiply(queue, a.qkv, a.normed)
            for norm, heads in zip(layer.qk_norms, (a.q, a.k), strict=False):
                self._norm(queue, norm, heads, heads)
            queue.rope_append(*kv, a.q, a.k, a.v, step.slots, a.rotation)
            self.backend.attention(queue, a.attended, a.q, kv, step, rule)
            layer.attention_out.multiply(queue, a.update, a.attended.flatten(1))
            self._norm(queue, layer.mlp_norm, a.normed, a.update, a.residual)
            if isinstance(layer.mlp, Experts):
                self._experts(queue, a, layer.mlp)
            else:
                self._mlp(queue, a, layer.mlp, a.update, a.normed)
        self._norm(queue, self._weights.final_norm, a.normed, a.update, a.residual)

    def head(self, queue: Kernels, hidden: Tensor) -> Tensor:
        """[n, hidden_size] to float32 logits [n, vocab_size]."""
        arch = self.architecture
        logits = hidden.new_empty(len(hidden), arch.vocab_size, dtype=torch.float32)
        self._weights.head.multiply(queue, logits, hidden)
        if arch.logit_scale != 1:
            logits *= arch.logit_scale
        if arch.unused_ids:
            logits.index_fill_(1, self._unused_ids, torch.finfo(torch.float32).min)
        return logits

    def _norm(
        self, queue: Kernels, norm: Norm, out: Tensor, x: Tensor, residual: Tensor | None = None
    ) -> None:
        arch = self.architecture
        queue.norm(out, x, residual, norm.weight, norm.bias, arch.norm_eps, arch.layer_norm)

    def _mlp(self, queue: Kernels, a: Activations, mlp: Mlp, out: Tensor, x: Tensor) -> None:
        arch, up, activated = self.architecture, a.up[: len(x)], a.activated[: len(x)]
        mlp.up.multiply(queue, up, x)
        queue.activate(activated, up, arch.activation, arch.activation_limit)
        mlp.down.multiply(queue, out, activated)

    def _experts(self, queue: Kernels, a: Activations, experts: Experts) -> None:
        scores = a.normed.new_empty(len(a.normed), len(experts.mlps))
        experts.router.multiply(queue, scores, a.normed)
        chosen, weights = route(scores, self.architecture.router_jitter)
        for expert in chosen.unique().tolist():
            tokens, turns = torch.where(chosen == expert)
            out = a.update[: len(tokens)]
            self._mlp(queue, a, experts.mlps[expert], out, a.normed[tokens])
            a.residual.index_add_(0, tokens, out * weights[tokens, turns, None])
        a.update.zero_()
