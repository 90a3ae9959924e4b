"""The three public kernels. The native modules check shapes, types, strides and devices."""

from typing import Literal, overload

import torch
from torch import Tensor

from kvext.checks import checked_flag, checked_float, checked_int, checked_type
from kvext.errors import InputError
from kvext.ops import native, queues


def refuse_autograd(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checked_type(name, tensor, Tensor, "a torch.Tensor")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{name} requires grad, but kvext has no backward: use torch.no_grad()"
            )


def _queue(**tensors: Tensor) -> native.Kernels:
    refuse_autograd(**tensors)
    return queues.queue(tensors["k_pages"].device)


def append(k_pages: Tensor, v_pages: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Copy each token's K and V into its slot. A negative slot is padding and is skipped.

    k_pages, v_pages  [n_pages, n_kv_heads, page_size, head_dim]
    k, v              [n_tokens, n_kv_heads, head_dim], of the pages' type; no view of the pages
    slots             [n_tokens] int32, distinct: page * page_size + offset
    """
    _queue(k_pages=k_pages, v_pages=v_pages, k=k, v=v).append(k_pages, v_pages, k, v, slots)


def compact(k_pages: Tensor, v_pages: Tensor, src_slots: Tensor, dst_slots: Tensor) -> None:
    """Copy K and V between slots, as if every read came before any write.

    k_pages, v_pages      [n_pages, n_kv_heads, page_size, head_dim], or with a leading layer axis
    src_slots, dst_slots  [n_moves] int32; destinations are distinct; a negative slot skips its move
    """
    _queue(k_pages=k_pages, v_pages=v_pages).compact(k_pages, v_pages, src_slots, dst_slots)


@overload
def decode_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def decode_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def decode_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend with one query for each row, over its keys from `kv_starts` up to `kv_lens`.

    With `window`, a query sees only that many of its last keys. A row with no keys gives zeros.
    Rows whose tables start with the same pages read those pages together.

    q                   [n_rows, n_heads, head_dim], of the pages' type or float32
    k_pages, v_pages    [n_pages, n_kv_heads, page_size, head_dim]
    page_table          [n_rows, max_pages] int32
    kv_lens, kv_starts  [n_rows] int32

    Returns a tensor like q and, with `return_lse`, the scores' log-sum-exp as float32
    [n_rows, n_heads]. `scale` defaults to head_dim ** -0.5.
    """
    queue = _queue(q=q, k_pages=k_pages, v_pages=v_pages)
    scale = None if scale is None else checked_float("scale", scale, -1e30, 1e30)
    window = 0 if window is None else checked_int("window", window, low=1)
    checked_flag("return_lse", return_lse)
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    queue.attention(
        out,
        lse,
        q,
        k_pages,
        v_pages,
        page_table,
        kv_lens,
        kv_starts,
        None,
        scale,
        window,
        None,
        None,
    )
    return out if lse is None else (out, lse)
