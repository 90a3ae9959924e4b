"""The one decoder, for every family and both devices."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvext.nn.adapter import Adapter, LowRank, Place
from kvext.nn.architecture import Architecture, Heads
from kvext.nn.routing import route
from kvext.nn.weights import Experts, Mlp, Norm, Weights
from kvext.ops.backend import Backend, LayerPages, Matrix, StepIndices
from kvext.ops.native import Kernels
from kvext.ops.uploads import uploaded


class AdapterRun(NamedTuple):
    """Neighbouring tokens of a step that have one adapter."""

    adapter: Adapter
    first: int
    end: int


def adapter_runs(adapters: Sequence[Adapter | None]) -> tuple[AdapterRun, ...]:
    """From each token's."""
    runs, end = [], 0
    for adapter, tokens in itertools.groupby(adapters) if any(adapters) else ():
        first, end = end, end + len(list(tokens))
        runs += [AdapterRun(adapter, first, end)] if adapter else []
    return tuple(runs)


class HeadBuffers(NamedTuple):
    """[n_tokens, ...]: q, k and v are views of `qkv`."""

    qkv: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    attended: Tensor


class Activations:
    """Every buffer of a forward pass. They never move, so the pass can be replayed."""

    def __init__(
        self,
        decoder: "Decoder",
        tokens: Tensor,
        positions: Tensor,
        rotation: Tensor,
        runs: tuple[AdapterRun, ...],
    ) -> None:
        arch, backend = decoder.architecture, decoder.backend

        def buffer(*shape: int, dtype: torch.dtype = backend.activation_dtype) -> Tensor:
            return torch.empty(len(tokens), *shape, dtype=dtype, device=backend.device)

        @functools.cache
        def for_heads(heads: Heads, dtype: torch.dtype) -> HeadBuffers:
            qkv = buffer(sum(heads.qkv_sizes), dtype=dtype)
            q, k, v = (x.unflatten(1, (-1, heads.head_dim)) for x in qkv.split(heads.qkv_sizes, 1))
            return HeadBuffers(qkv, q, k, v, buffer(heads.n_heads, heads.head_dim))

        self.tokens, self.positions = tokens, positions  # int32 [n_tokens]
        self.rotation = rotation  # [n_tokens, 2, n_pairs]
        self.positional = buffer(arch.hidden_size).zero_()  # learned positions, if there are any
        self.residual = buffer(arch.hidden_size, dtype=torch.float32)
        self.update = buffer(arch.hidden_size)  # what the next norm adds to the residual
        self.normed = buffer(arch.hidden_size)
        # For each layer. One that keeps float32 K/V must not round them on the way there.
        self.heads = [
            for_heads(
                arch.heads(index), kept if kept == torch.float32 else backend.activation_dtype
            )
            for index, kept in enumerate(decoder.cache_types)
        ]
        self.up = buffer(sum(arch.up_sizes))
        self.activated = buffer(arch.mlp_size)
        self.runs = runs
        ranks = (part.rank for run in runs for part in run.adapter.parts.values())
        self.low_rank = buffer(-(-max(ranks, default=0) // 8) * 8)  # each row on a 16-byte boundary


class Decoder:
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend,
        cache_types: Sequence[torch.dtype],
    ) -> None:
        self.cache_types = cache_types  # of each layer's K/V
        self.architecture = architecture
        self.backend = backend
        self._weights = weights
        self._unused_ids = torch.tensor(architecture.unused_ids, device=backend.device)

    @property
    def is_replayable(self) -> bool:
        """Whether `layers` launches the same kernels whatever the tokens."""
        return not self.architecture.n_experts

    def place_embeddings(self, vectors: Mapping[int, Any], a: Activations) -> None:
        """By index in the step. Their tokens' ids are negative, so `layers` leaves them there."""
        scaled = (
            torch.from_numpy(np.stack(list(vectors.values()))) * self.architecture.embedding_scale
        )
        a.low_rank.zero_()  # so an adapter of the embedding, which looks nothing up, adds nothing
        indices = torch.tensor(list(vectors), device="cpu")
        a.residual[uploaded(indices, self.backend.device)] = uploaded(scaled, self.backend.device)

    def layers(
        self,
        queue: Kernels,
        a: Activations,
        groups: Sequence[StepIndices],
        pages: Sequence[tuple[int, LayerPages]],
    ) -> None:
        """Store the tokens' K/V, and leave their final hidden states in `a.normed`. `pages` has
        each layer's group, and its K and V."""
        arch, weights = self.architecture, self._weights
        queue.look_up(a.residual, weights.embedding.weights, a.tokens, arch.embedding_scale)
        for adapter, first, end in a.runs:
            if part := adapter.parts.get((-1, "embedding")):
                low = a.low_rank[first:end, : part.rank]
                queue.look_up(low, part.down.weights, a.tokens[first:end], 1)
                self._add_ups(queue, a.residual[first:end], low, part)
        if weights.positions:
            queue.look_up(a.positional, weights.positions.weights, a.positions, 1)
        update = a.positional
        for index, (layer, (group, kv), rule, h) in enumerate(
            zip(weights.layers, pages, arch.attention, a.heads, strict=True)
        ):
            self._norm(queue, layer.attention_norm, a.normed, update, a.residual)
            update, step = a.update, groups[group]
            self._multiply(queue, a, (index, "qkv"), h.qkv, a.normed, layer.qkv)
            for norm, heads in zip(layer.qk_norms, (h.q, h.k), strict=False):
                self._norm(queue, norm, heads, heads)
            queue.rope_append(*kv, h.q, h.k, h.v, step.slots, a.rotation)
            self.backend.attention(queue, h.attended, h.q, kv, step, rule)
            attended = h.attended.flatten(1)
            self._multiply(
                queue, a, (index, "attention_out"), a.update, attended, layer.attention_out
            )
            self._norm(queue, layer.mlp_norm, a.normed, a.update, a.residual)
            if isinstance(layer.mlp, Experts):
                self._experts(queue, a, index, layer.mlp)
            else:
                self._mlp(queue, a, index, layer.mlp, a.update, a.normed)
        self._norm(queue, weights.final_norm, a.normed, a.update, a.residual)

    def head(
        self,
        queue: Kernels,
        a: Activations,
        out: Tensor,
        hidden: Tensor,
        runs: Sequence[AdapterRun],
    ) -> None:
        """[n, hidden_size] to float32 [n, vocab_size], which `finished` makes logits of."""
        self._multiply(queue, a, (-1, "head"), out, hidden, self._weights.head, runs)

    def _multiply(
        self,
        queue: Kernels,
        a: Activations,
        place: Place,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        runs: Sequence[AdapterRun] | None = None,
    ) -> None:
        """`runs` is for an x that has only some of the step's tokens."""
        self.backend.multiply(queue, out, x, matrix)
        for adapter, first, end in a.runs if runs is None else runs:
            if part := adapter.parts.get(place):
                low = a.low_rank[first:end, : part.rank]
                self.backend.multiply(queue, low, x[first:end], part.down)
                self._add_ups(queue, out[first:end], low, part)

    def _add_ups(self, queue: Kernels, out: Tensor, low: Tensor, part: LowRank) -> None:
        for matrix, ranks, outputs in part.ups:
            self.backend.multiply(queue, out[:, outputs], low[:, ranks], matrix, adds=True)

    def finished(self, logits: Tensor) -> Tensor:
        arch = self.architecture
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

    def _mlp(
        self, queue: Kernels, a: Activations, index: int, mlp: Mlp, out: Tensor, x: Tensor
    ) -> None:
        arch, up, activated = self.architecture, a.up[: len(x)], a.activated[: len(x)]
        self._multiply(queue, a, (index, "up"), up, x, mlp.up)
        queue.activate(activated, up, arch.activation, arch.activation_limit)
        self._multiply(queue, a, (index, "down"), out, activated, mlp.down)

    def _experts(self, queue: Kernels, a: Activations, index: int, experts: Experts) -> None:
        scores = a.normed.new_empty(len(a.normed), len(experts.mlps))
        self.backend.multiply(queue, scores, a.normed, experts.router)
        chosen, weights = route(scores, self.architecture.router_jitter)
        for expert in chosen.unique().tolist():
            tokens, turns = torch.where(chosen == expert)
            out = a.update[: len(tokens)]
            self._mlp(queue, a, index, experts.mlps[expert], out, a.normed[tokens])
            a.residual.index_add_(0, tokens, out * weights[tokens, turns, None])
        a.update.zero_()
