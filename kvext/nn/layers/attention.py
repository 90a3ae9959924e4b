"""Attention over a row's pages."""

from typing import NamedTuple

from torch import Tensor

from kvext.nn.architecture import Heads
from kvext.nn.weights import Norm
from kvext.ops.backend import AttentionRule, Backend, LayerPages, StepIndices
from kvext.ops.native import Kernels


class HeadViews(NamedTuple):
    """Of the first matrix's result, each as [n_tokens, heads, head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None

    @classmethod
    def of(cls, qkv: Tensor, heads: Heads, is_gated: bool) -> "HeadViews":
        q, k, v = qkv.split(heads.qkv_sizes(is_gated), 1)
        k, v = (part.unflatten(1, (-1, heads.head_dim)) for part in (k, v))
        q, *gates = q.unflatten(1, (heads.n_heads, -1, heads.head_dim)).unbind(2)
        return cls(q, k, v, gates[0] if gates else None)


def append(
    queue: Kernels,
    heads: HeadViews,
    norms: dict[str, Norm],
    eps: float,
    pages: LayerPages,
    slots: Tensor,
    rotation: Tensor,
) -> None:
    """`norms` has those of "q", "k" and "v" that the layer has."""
    for name in "vqk":  # a GPU joins the last two to the rope
        if name in norms:
            part = getattr(heads, name)
            queue.norm(part, part, None, norms[name].weight, norms[name].bias, eps, False, 1)
    queue.rope_append(*pages, heads.q, heads.k, heads.v, slots, rotation)


def attend(
    backend: Backend,
    queue: Kernels,
    out: Tensor,
    heads: HeadViews,
    pages: LayerPages,
    step: StepIndices,
    rule: AttentionRule,
) -> None:
    backend.attention(queue, out, heads.q, pages, step, rule)
    if heads.gate is not None:
        queue.activate(out, heads.gate, "gated_sigmoid", 0, out)
