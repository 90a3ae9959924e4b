"""Attention over a row's pages."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.nn.layers.context import LayerContext
from kvext.nn.names import TensorNames
from kvext.nn.rope import QueryScale, Rope
from kvext.nn.specs import FixedNormSpec, KvCache, MatrixSpec, NormSpec, Specs, VectorSpec
from kvext.ops.backend import AttentionRule, LayerPages, StepIndices
from kvext.ops.blocks import Role
from kvext.ops.native import MAX_HEAD_DIM
from kvext.ops.quantized import Weight, dense


def check_head_dim(head_dim: int) -> int:
    if head_dim % 8 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise InputError(
            f"the model's head size is {head_dim}, "
            f"but kvext needs a multiple of 8, up to {MAX_HEAD_DIM}"
        )
    return head_dim


class HeadViews(NamedTuple):
    """The parts of the qkv matrix's result, each as [n_tokens, its heads, head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None


@dataclass(frozen=True)
class Attention:
    """The mixer of a layer with grouped-query attention."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    rope: Rope
    rule: AttentionRule
    has_qk_norms: bool = False
    has_value_norm: bool = False
    has_keys_as_values: bool = False  # V comes from K's weights
    has_sinks: bool = False
    has_gate: bool = False  # each query head is followed by as many gates for its result
    kv_source: int | None = None  # the earlier layer whose K/V it reads, if it keeps none
    query_scale: QueryScale | None = None
    sees_whole_images: bool = False  # whether an image's token also sees that image's later ones

    def __post_init__(self) -> None:
        check_head_dim(self.head_dim)
        if self.n_heads % self.n_kv_heads:
            raise InputError(
                f"the model's {self.n_heads} heads are no multiple "
                f"of its {self.n_kv_heads} KV heads"
            )

    def with_window(self, window: int) -> "Attention":
        return replace(self, rule=self.rule._replace(window=window))

    @property
    def cache(self) -> KvCache | None:
        if self.kv_source is not None:
            return None
        return KvCache(self.rule.window, self.n_kv_heads, self.head_dim)

    @property
    def qkv_sizes(self) -> list[int]:
        q_size = self.n_heads * self.head_dim
        kv_size = self.n_kv_heads * self.head_dim
        return [2 * q_size if self.has_gate else q_size, kv_size, kv_size]

    def declare(self, names: TensorNames, hidden_size: int) -> Specs:
        keeps_kv = self.kv_source is None
        sizes = self.qkv_sizes if keeps_kv else self.qkv_sizes[:1]
        qkv_names = names.qkv
        if self.has_keys_as_values:
            qkv_names = qkv_names[:2] + qkv_names[1:2]
        reorder = self._ungrouped if names.grouped_qkv else None
        specs: Specs = {
            # Rounding K's and V's weights costs the most accuracy for the bytes that it saves.
            "qkv": MatrixSpec(
                qkv_names, sizes, hidden_size, n_sensitive=sum(sizes[1:]), reorder=reorder
            ),
            "attention_out": MatrixSpec(
                [names.attention_out], [hidden_size], self.n_heads * self.head_dim, Role.SENSITIVE
            ),
        }
        if self.has_qk_norms:
            specs["q_norm"] = NormSpec(names.q_norm, self.head_dim)
        if self.has_qk_norms and keeps_kv:
            specs["k_norm"] = NormSpec(names.k_norm, self.head_dim)
        if self.has_value_norm and keeps_kv:
            specs["v_norm"] = FixedNormSpec(self.head_dim)
        if self.has_sinks:
            specs["sinks"] = VectorSpec(names.sinks, (self.n_heads,))
        return specs

    def _ungrouped(self, outputs: Weight) -> Weight:
        """Sort outputs that are grouped by KV head into all queries, all keys and all values."""
        heads = dense(outputs).unflatten(0, (self.n_kv_heads, -1, self.head_dim))
        return torch.cat([part.flatten(0, 2) for part in heads.tensor_split([-2, -1], 1)])

    def split(self, qkv: Tensor) -> HeadViews:
        """Return views of the heads in the qkv matrix's result."""
        q, k, v = qkv.split(self.qkv_sizes, 1)
        k, v = (part.unflatten(1, (-1, self.head_dim)) for part in (k, v))
        q, *gates = q.unflatten(1, (self.n_heads, -1, self.head_dim)).unbind(2)
        return HeadViews(q, k, v, gates[0] if gates else None)

    def run(self, context: LayerContext, out: Tensor, x: Tensor) -> None:
        heads = self.store_kv(context, x)
        indices, pages = self._pages(context)
        if indices.kv_ends is not None and not self.sees_whole_images:
            indices = replace(indices, kv_ends=None)
        rule = self.rule
        if self.has_sinks:
            rule = rule._replace(sinks=context.weights.vectors["sinks"])
        if context.cache.on_queries:
            context.cache.on_queries(context.layer_index, heads.q, pages, indices, rule)
        mixed = context.activations.buffer("mixed", self.n_heads * self.head_dim)
        by_head = mixed.view(heads.q.shape)
        context.backend.attention(context.queue, by_head, heads.q, pages, indices, rule)
        if heads.gate is not None:
            context.queue.activate(by_head, heads.gate, "gated_sigmoid", 0, by_head)
        context.multiply("attention_out", out, mixed)

    def store_kv(self, context: LayerContext, x: Tensor) -> HeadViews:
        """Compute q, k and v, rotate q and k, and write k and v to the tokens' slots."""
        activations = context.activations
        indices, pages = self._pages(context)
        # A layer that keeps float32 K/V must not round them on the way there.
        is_float32 = isinstance(pages[0], Tensor) and pages[0].dtype == torch.float32
        dtype = torch.float32 if is_float32 else None
        qkv = activations.buffer("qkv", sum(self.qkv_sizes), dtype=dtype)
        heads = self.split(qkv)
        if self.kv_source is None:
            context.multiply("qkv", qkv, x)
            slots = indices.slots
        else:
            context.multiply("qkv", qkv[:, : self.qkv_sizes[0]], x)
            slots = activations.no_slots
        # The norms of q and k come last, because a GPU fuses them with the kernel that follows.
        for key, part in ("v_norm", heads.v), ("q_norm", heads.q), ("k_norm", heads.k):
            if key in context.weights.norms:
                context.normalise(key, part, part)
        append = partial(context.queue.checked_rope_append, *pages, heads.q, heads.k, heads.v)
        overflowed = context.cache.overflow_flags[self._kv_layer(context)]
        append(slots, activations.rotations[self.rope], overflowed)
        if self.query_scale:
            # Without slots, the kernel stores nothing, and so changes only q.
            append(activations.no_slots, activations.rotations[self.query_scale], overflowed)
        return heads

    def _kv_layer(self, context: LayerContext) -> int:
        return context.layer_index if self.kv_source is None else self.kv_source

    def _pages(self, context: LayerContext) -> tuple[StepIndices, LayerPages]:
        group, pages = context.cache.pages[self._kv_layer(context)]
        return context.cache.groups[group], pages
