"""The one decoder, for every family and both devices."""

import itertools
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvext.nn.activations import Activations
from kvext.nn.adapter import EMBEDDING, HEAD, Adapter, AdapterRun, adapter_runs
from kvext.nn.architecture import Architecture
from kvext.nn.layers.context import LayerContext, StepCache
from kvext.nn.specs import StateCache
from kvext.nn.weights import Weights
from kvext.ops.backend import Backend
from kvext.ops.native import Kernels
from kvext.ops.uploads import uploaded


class LayerRange(Enum):
    """Which layers to run: all, those up to where the last K/V is stored, or those from there."""

    ALL = auto()
    UP_TO_LAST_KV = auto()
    FROM_LAST_KV = auto()


class Decoder:
    """Queues the kernels of a forward pass: the embedding, each layer in order, and the head."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend,
        cache_types: Mapping[int, torch.dtype],
    ) -> None:
        self.architecture = architecture
        self.weights = weights
        self.backend = backend
        self.cache_types = cache_types  # for each layer that keeps K/V
        caches = [layer.mixer.cache for layer in architecture.layers]
        # A snapshot has the states of all recurrent layers, end to end.
        sizes = [cache.n_cells if isinstance(cache, StateCache) else 0 for cache in caches]
        self.n_cells = sum(sizes)
        self._first_cells = list(itertools.accumulate(sizes, initial=0))
        # Once this layer has stored a token's K/V, the token matters only for its own logits.
        # It is None if a recurrent layer follows, whose state needs every token.
        last = max(architecture.kv_caches)
        self.last_kv_layer = None if any(sizes[last:]) else last
        self._layer_inputs = architecture.layers[0].inputs
        self._unused_ids = torch.tensor(architecture.unused_ids, device=backend.device)

    def activations(
        self,
        tokens: Tensor,
        positions: Tensor,
        rotations: Sequence[Tensor],
        runs: tuple[AdapterRun, ...],
    ) -> Activations:
        """Return new buffers for a pass. `rotations` has a tensor for each of the model's ropes."""
        arch = self.architecture
        by_rope = dict(zip(arch.ropes, rotations, strict=True))
        return Activations(self.backend, arch.hidden_size, tokens, positions, by_rope, runs)

    def select(
        self, activations: Activations, index: Tensor, runs: tuple[AdapterRun, ...]
    ) -> Activations:
        """Return new buffers in which only the tokens at `index` go on from the last K/V."""
        rotations = [rotation[index] for rotation in activations.rotations.values()]
        selected = self.activations(
            activations.tokens[index], activations.positions[index], rotations, runs
        )
        selected.residual.copy_(activations.residual[index])
        if inputs := self._layer_inputs:
            inputs.vectors(selected).copy_(inputs.vectors(activations)[index])
        return selected

    def place_embeddings(self, vectors: Mapping[int, Any], activations: Activations) -> None:
        """Write appended embeddings to the residual stream, by their indices in the step.

        Their tokens have negative ids, so the embedding's look-up does not overwrite them.
        """
        arch = self.architecture
        device = self.backend.device
        scale = arch.embedding_scale if arch.scales_appended else 1
        scaled = torch.from_numpy(np.stack(list(vectors.values()))) * scale
        indices = torch.tensor(list(vectors), device="cpu")
        activations.residual[uploaded(indices, device)] = uploaded(scaled, device)
        # An adapter of the embedding looks nothing up for them either, and so must find zeros.
        activations.low_rank.zero_()
        if self._layer_inputs and (tables := self.weights.input_tables):
            pads = torch.full_like(activations.tokens, self._layer_inputs.pad_id)
            self._layer_inputs.look_up(self.backend.queue(), activations, tables, pads)

    def layers(
        self,
        queue: Kernels,
        activations: Activations,
        cache: StepCache,
        which: LayerRange = LayerRange.ALL,
    ) -> None:
        """Store the tokens' K/V and snapshots, and leave their final states in `normed`."""
        arch = self.architecture
        first = 0
        if which is LayerRange.FROM_LAST_KV:
            first = self.last_kv_layer or 0
        else:
            self._embed(queue, activations)
        shared = self.backend, queue, activations, cache, arch.norm_eps, arch.layer_norm
        normed = activations.normed
        residual = activations.residual
        # Each norm first adds the last update to the residual stream, and then scales the sum.
        update = activations.positional
        scale = 1.0
        for index in range(first, arch.n_layers):
            weights = self.weights.layers[index]
            context = LayerContext(*shared, index, weights, self._first_cells[index])
            context.normalise("mixer_norm", normed, update, residual, scale)
            if which is LayerRange.UP_TO_LAST_KV and index == self.last_kv_layer:
                arch.attentions[index].store_kv(context, normed)
                return
            arch.layers[index].run(context)
            update = activations.update
            scale = weights.scalars.get("scale", 1.0)
        norm = self.weights.final_norm
        queue.norm(
            normed, update, residual, norm.weight, norm.bias, arch.norm_eps, arch.layer_norm, scale
        )

    def _embed(self, queue: Kernels, activations: Activations) -> None:
        arch = self.architecture
        weights = self.weights
        tokens = activations.tokens
        queue.look_up(activations.residual, weights.embedding.weights, tokens, arch.embedding_scale)
        for adapter, first, end, mask in activations.runs:
            if part := adapter.parts.get(EMBEDDING):
                low = activations.low_rank[first:end, : part.rank]
                queue.look_up(low, part.down.weights, tokens[first:end], 1)
                part.add_ups(self.backend, queue, activations.residual[first:end], low, mask)
        if weights.positions:
            table = weights.positions.weights
            queue.look_up(activations.positional, table, activations.positions, 1)
        if self._layer_inputs and (tables := weights.input_tables):
            self._layer_inputs.prepare(self.backend, queue, activations, tables, arch.norm_eps)

    def head(
        self,
        queue: Kernels,
        activations: Activations,
        out: Tensor,
        hidden: Tensor,
        runs: Sequence[AdapterRun],
    ) -> None:
        """Project hidden [n, hidden_size] to float32 out [n, vocab_size], for `finish_logits`."""
        activations.multiply(queue, out, hidden, self.weights.head, HEAD, runs)

    def logits_of(self, hidden: Tensor, adapter: Adapter | None) -> Tensor:
        """Return the finished logits for final states that an earlier pass has left."""
        runs = adapter_runs([adapter] * len(hidden))
        unused = hidden.new_empty(len(hidden), dtype=torch.int32)  # for the ids and the positions
        activations = Activations(self.backend, hidden.shape[1], unused, unused, {}, runs)
        logits = hidden.new_empty(len(hidden), self.architecture.vocab_size, dtype=torch.float32)
        self.head(self.backend.queue(), activations, logits, hidden, runs)
        return self.finish_logits(logits)

    def finish_logits(self, logits: Tensor) -> Tensor:
        """Scale and cap the head's result in place, rule out the unused ids, and return it."""
        arch = self.architecture
        if arch.logit_scale != 1:
            logits *= arch.logit_scale
        if arch.logit_cap:
            logits.div_(arch.logit_cap).tanh_().mul_(arch.logit_cap)
        if arch.unused_ids:
            logits.index_fill_(1, self._unused_ids, torch.finfo(torch.float32).min)
        return logits
