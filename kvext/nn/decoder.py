"""The one decoder, for every family and both devices."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvext.nn.adapter import AdapterRun, LowRank, Place
from kvext.nn.architecture import Architecture
from kvext.nn.layers import attention
from kvext.nn.layers.attention import HeadViews
from kvext.nn.layers.experts import Experts
from kvext.nn.layers.layer_inputs import LayerInputs
from kvext.nn.weights import Layer, Norm, Weights
from kvext.ops.backend import Backend, LayerPages, Matrix, States, StepIndices
from kvext.ops.native import Kernels
from kvext.ops.uploads import uploaded


class Stretch(Enum):
    """Of a pass. Its two parts meet where the last K/V is stored."""

    WHOLE = auto()
    UP_TO_KV = auto()
    AFTER_KV = auto()


class Activations:
    """Every buffer of a forward pass. They never move, so the pass can be replayed."""

    def __init__(
        self,
        decoder: "Decoder",
        tokens: Tensor,
        positions: Tensor,
        rotations: Sequence[Tensor],
        runs: tuple[AdapterRun, ...],
    ) -> None:
        arch, backend, tables = decoder.architecture, decoder.backend, decoder.weights.input_tables

        def buffer(*shape: int, dtype: torch.dtype = backend.activation_dtype) -> Tensor:
            return torch.empty(len(tokens), *shape, dtype=dtype, device=backend.device)

        @functools.cache
        def named(name: str, width: int, dtype: torch.dtype = backend.activation_dtype) -> Tensor:
            return buffer(width, dtype=dtype)

        self.named = named  # layers that ask alike get the same buffer
        self.tokens, self.positions = tokens, positions  # int32 [n_tokens]
        self.rotations = dict(zip(arch.ropes, rotations, strict=True))  # [n_tokens, 2, n_pairs]
        self.no_slots = buffer(dtype=torch.int32).fill_(-1)
        self.positional = buffer(arch.hidden_size).zero_()  # learned positions, if there are any
        self.residual = buffer(arch.hidden_size, dtype=torch.float32)
        self.update = buffer(arch.hidden_size)  # what the next norm adds to the residual
        self.normed = buffer(arch.hidden_size)
        self.experts = arch.routing and Experts(arch, arch.routing, buffer)
        self.layer_inputs = tables and LayerInputs(arch, backend, tables, buffer)
        self.runs = runs
        ranks = (part.rank for run in runs for part in run.adapter.parts.values())
        self.low_rank = buffer(-(-max(ranks, default=0) // 8) * 8)  # each row on a 16-byte boundary

    def of_tokens(
        self, decoder: "Decoder", index: Tensor, runs: tuple[AdapterRun, ...]
    ) -> "Activations":
        """New buffers, in which only those tokens go on from the last K/V."""
        rotations = [rotation[index] for rotation in self.rotations.values()]
        few = Activations(decoder, self.tokens[index], self.positions[index], rotations, runs)
        few.residual.copy_(self.residual[index])
        if few.layer_inputs and self.layer_inputs:
            few.layer_inputs.vectors.copy_(self.layer_inputs.vectors[index])
        return few


class Decoder:
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend,
        cache_types: Mapping[int, torch.dtype],
    ) -> None:
        self.architecture, self.weights, self.backend = architecture, weights, backend
        self.cache_types = cache_types  # for each layer that keeps K/V
        sizes = (kind.recurrent.n_cells if kind.recurrent else 0 for kind in architecture.layers)
        *self._first_cells, self.n_cells = itertools.accumulate(sizes, initial=0)
        # Past this layer's K/V, a token matters only for its own logits. None: up to the end.
        last = max(i for i, kind in enumerate(architecture.layers) if kind.reads is None)
        self.last_kv_layer = None if architecture.layers[last].recurrent else last
        self._unused_ids = torch.tensor(architecture.unused_ids, device=backend.device)

    def place_embeddings(self, vectors: Mapping[int, Any], a: Activations) -> None:
        """By index in the step. Their tokens' ids are negative, so `layers` leaves them there."""
        arch = self.architecture
        scale = arch.embedding_scale if arch.scales_appended else 1
        scaled = torch.from_numpy(np.stack(list(vectors.values()))) * scale
        a.low_rank.zero_()  # so an adapter of the embedding, which looks nothing up, adds nothing
        indices = torch.tensor(list(vectors), device="cpu")
        a.residual[uploaded(indices, self.backend.device)] = uploaded(scaled, self.backend.device)
        if a.layer_inputs:
            pads = torch.full_like(a.tokens, arch.layer_input_pad)
            a.layer_inputs.look_up(self.backend.queue(), pads)

    def layers(
        self,
        queue: Kernels,
        a: Activations,
        groups: Sequence[StepIndices],
        pages: Mapping[int, tuple[int, LayerPages]],
        states: States,
        stretch: Stretch = Stretch.WHOLE,
    ) -> None:
        """Store the tokens' K/V and snapshots, and leave their final hidden states in `a.normed`.
        `pages` has the group, and the K and V, of each layer that keeps any."""
        if stretch is not Stretch.AFTER_KV:
            self._embed(queue, a)
        first = self.last_kv_layer if stretch is Stretch.AFTER_KV else 0
        update, scale = a.positional, 1.0
        for index in range(first or 0, self.architecture.n_layers):
            layer, kind = self.weights.layers[index], self.architecture.layers[index]
            self._norm(queue, layer.attention_norm, a.normed, update, a.residual, scale)
            update, scale = a.update, layer.scale
            mixed = a.named("mixed", self.architecture.mixed_size(index))
            if kind.recurrent:
                x, scratch = (a.named(name, sum(kind.recurrent.input_sizes)) for name in "xy")
                self._multiply(queue, a, (index, "qkv"), x, a.normed, layer.qkv)
                first_cell = self._first_cells[index]
                kind.recurrent.run(queue, mixed, x, scratch, layer.vectors, states, first_cell)
            else:
                group, kv = pages[index if kind.reads is None else kind.reads]
                stops = stretch is Stretch.UP_TO_KV and index == self.last_kv_layer
                self._attention(queue, a, index, None if stops else mixed, groups[group], kv)
                if stops:
                    return
            self._multiply(queue, a, (index, "attention_out"), update, mixed, layer.attention_out)
            self._after(queue, a, layer, 0)
            self._norm(queue, layer.mlp_norm, a.normed, update, a.residual)
            self._mlp(queue, a, index, layer)
            self._after(queue, a, layer, 1)
            if a.layer_inputs and layer.input_mlp:
                self._norm(queue, None, a.normed, update, a.residual)
                a.layer_inputs.run(queue, update, a.normed, index, layer.input_mlp)
                self._after(queue, a, layer, 2)
        self._norm(queue, self.weights.final_norm, a.normed, update, a.residual, scale)

    def _embed(self, queue: Kernels, a: Activations) -> None:
        arch, weights = self.architecture, self.weights
        queue.look_up(a.residual, weights.embedding.weights, a.tokens, arch.embedding_scale)
        for adapter, first, end, mask in a.runs:
            if part := adapter.parts.get((-1, "embedding")):
                low = a.low_rank[first:end, : part.rank]
                queue.look_up(low, part.down.weights, a.tokens[first:end], 1)
                self._add_ups(queue, a.residual[first:end], low, part, mask)
        if weights.positions:
            queue.look_up(a.positional, weights.positions.weights, a.positions, 1)
        if a.layer_inputs:
            self._norm(queue, None, a.normed, a.positional, a.residual)
            a.layer_inputs.prepare(queue, a.tokens, a.normed)

    def _attention(
        self,
        queue: Kernels,
        a: Activations,
        index: int,
        out: Tensor | None,
        step: StepIndices,
        kv: LayerPages,
    ) -> None:
        """Without `out`, it only stores K and V."""
        arch, layer = self.architecture, self.weights.layers[index]
        kind, rule = arch.layers[index], arch.attention[index]
        # A layer that keeps float32 K/V must not round them on the way there.
        kept = self.cache_types[index if kind.reads is None else kind.reads]
        dtype = kept if kept == torch.float32 else a.normed.dtype
        qkv = a.named("qkv", sum(kind.heads.qkv_sizes(arch.has_attention_gate)), dtype)
        own = qkv if kind.keeps_kv else qkv[:, : sum(arch.input_sizes(index))]
        self._multiply(queue, a, (index, "qkv"), own, a.normed, layer.qkv)
        heads = HeadViews.of(qkv, kind.heads, arch.has_attention_gate)
        slots, rotation = step.slots if kind.keeps_kv else a.no_slots, a.rotations[kind.rope]
        attention.append(queue, heads, layer.head_norms, arch.norm_eps, kv, slots, rotation)
        if out is not None:
            rule = rule._replace(sinks=layer.vectors[0]) if layer.vectors else rule
            attention.attend(self.backend, queue, out.view(heads.q.shape), heads, kv, step, rule)

    def _mlp(self, queue: Kernels, a: Activations, index: int, layer: Layer) -> None:
        if a.experts and layer.router:
            return a.experts.run(self.backend, queue, a.update, a.normed, layer.router, layer.mlp)
        arch, size = self.architecture, self.architecture.layers[index].mlp_size
        up, activated = a.named("up", sum(arch.up_sizes(size))), a.named("activated", size)
        self._multiply(queue, a, (index, "up"), up, a.normed, layer.mlp.up)
        queue.activate(activated, up, arch.activation, arch.activation_limit, None)
        self._multiply(queue, a, (index, "down"), a.update, activated, layer.mlp.down)

    def head(
        self,
        queue: Kernels,
        a: Activations,
        out: Tensor,
        hidden: Tensor,
        runs: Sequence[AdapterRun],
    ) -> None:
        """[n, hidden_size] to float32 [n, vocab_size], which `finished` makes logits of."""
        self._multiply(queue, a, (-1, "head"), out, hidden, self.weights.head, runs)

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
        for adapter, first, end, mask in a.runs if runs is None else runs:
            if part := adapter.parts.get(place):
                low = a.low_rank[first:end, : part.rank]
                self.backend.multiply(queue, low, x[first:end], part.down)
                self._add_ups(queue, out[first:end], low, part, mask)

    def _add_ups(
        self, queue: Kernels, out: Tensor, low: Tensor, part: LowRank, mask: Tensor | None
    ) -> None:
        for matrix, ranks, outputs in part.ups:
            self.backend.multiply(
                queue, out[:, outputs], low[:, ranks], matrix, adds=True, mask=mask
            )

    def finished(self, logits: Tensor) -> Tensor:
        arch = self.architecture
        if arch.logit_scale != 1:
            logits *= arch.logit_scale
        if arch.logit_cap:
            logits.div_(arch.logit_cap).tanh_().mul_(arch.logit_cap)
        if arch.unused_ids:
            logits.index_fill_(1, self._unused_ids, torch.finfo(torch.float32).min)
        return logits

    def _after(self, queue: Kernels, a: Activations, layer: Layer, which: int) -> None:
        if layer.after_norms:
            self._norm(queue, layer.after_norms[which], a.update, a.update)

    def _norm(
        self,
        queue: Kernels,
        norm: Norm | None,
        out: Tensor,
        x: Tensor,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> None:
        """x first joins any `residual`, which is then scaled. Without a norm, out is that sum."""
        arch, (weight, bias) = self.architecture, (norm.weight, norm.bias) if norm else (None, None)
        queue.norm(out, x, residual, weight, bias, arch.norm_eps, arch.layer_norm, scale)
