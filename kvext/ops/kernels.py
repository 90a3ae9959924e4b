"""The public kernels. The native modules check shapes, types, strides and devices.

Every index may be int32 or int64. Int8 pages come with `k_scales` and `v_scales`, float32
[n_pages, n_kv_heads, page_size], and a value is its code times its token's scale for that head.
"""

from typing import Literal, overload

import torch
from torch import Tensor

from kvext.checks import checked_flag, checked_float, checked_int, checked_type
from kvext.errors import InputError
from kvext.ops import int8_pages, native, queues, ragged
from kvext.ops.arguments import FLOATS, PAGE_AXES, check_shape, check_type, narrowed, saturated
from kvext.ops.backend import LayerPages


def refuse_autograd(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        checked_type(name, tensor, Tensor, "a torch.Tensor")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{name} requires grad, but kvext has no backward: use torch.no_grad()"
            )


def _queue(k_pages: Tensor, v_pages: Tensor, **optional: Tensor | None) -> native.Kernels:
    given = {name: tensor for name, tensor in optional.items() if tensor is not None}
    refuse_autograd(k_pages=k_pages, v_pages=v_pages, **given)
    return queues.queue(k_pages.device)


def append(
    k_pages: Tensor,
    v_pages: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> None:
    """Copy each token's K and V into its slot. A negative slot is padding and is skipped.

    k_pages, v_pages    [n_pages, n_kv_heads, page_size, head_dim]
    k, v                [n_tokens, n_kv_heads, head_dim], of the pages' type; no view of the pages
    slots               [n_tokens], distinct: page * page_size + offset
    k_scales, v_scales  float32 [n_pages, n_kv_heads, page_size], only for int8 pages

    For int8 pages, k and v are floats. Each head is scaled so that its largest element is 127.
    """
    queue = _queue(k_pages, v_pages, k=k, v=v, k_scales=k_scales, v_scales=v_scales)
    slots = narrowed("slots", slots)
    if scaled := int8_pages.paired(k_pages, v_pages, k_scales, v_scales):
        int8_pages.append(queue, scaled, k, v, slots)
    else:
        queue.append(k_pages, v_pages, k, v, slots)


def compact(
    k_pages: Tensor,
    v_pages: Tensor,
    src_slots: Tensor,
    dst_slots: Tensor,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> None:
    """Copy K and V between slots, as if every read came before any write.

    k_pages, v_pages      [n_pages, n_kv_heads, page_size, head_dim], or with a leading layer axis
    src_slots, dst_slots  [n_moves]; destinations are distinct; a negative slot skips its move
    k_scales, v_scales    float32, of the pages' shape without head_dim; only for int8 pages
    """
    queue = _queue(k_pages, v_pages, k_scales=k_scales, v_scales=v_scales)
    slots = narrowed("src_slots", src_slots), narrowed("dst_slots", dst_slots)
    if scaled := int8_pages.paired(k_pages, v_pages, k_scales, v_scales, may_have_layers=True):
        int8_pages.compact(scaled, *slots)
    else:
        queue.compact(k_pages, v_pages, *slots)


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
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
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
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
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
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend with one query for each row, over its keys from `kv_starts` up to `kv_lens`.

    With `window`, a query sees only that many of its last keys. A row with no keys gives zeros.
    Rows whose tables start with the same pages read those pages together.

    q                   [n_rows, n_heads, head_dim], of the pages' type or float32
    k_pages, v_pages    [n_pages, n_kv_heads, page_size, head_dim]
    page_table          [n_rows, max_pages]
    kv_lens, kv_starts  [n_rows]
    sinks               [n_heads]: the score of one more key, whose value is zero
    k_scales, v_scales  float32 [n_pages, n_kv_heads, page_size], only for int8 pages

    Returns a tensor like q and, with `return_lse`, the scores' log-sum-exp as float32
    [n_rows, n_heads]. `scale` defaults to head_dim ** -0.5.
    """
    queue = _queue(k_pages, v_pages, q=q, sinks=sinks, k_scales=k_scales, v_scales=v_scales)
    pages = int8_pages.paired(k_pages, v_pages, k_scales, v_scales) or (k_pages, v_pages)
    table = saturated("page_table", page_table)
    starts = None if kv_starts is None else saturated("kv_starts", kv_starts)
    queries = ragged.Queries(None, starts, (narrowed("kv_lens", kv_lens), None, None, None))
    return _attend(queue, q, pages, table, queries, scale, window, sinks, return_lse)


@overload
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_starts: Tensor,
    *,
    mask: Tensor | None = None,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_starts: Tensor,
    *,
    mask: Tensor | None = None,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_starts: Tensor,
    *,
    mask: Tensor | None = None,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend with any number of queries for each row, whose own K and V are already in the pages.

    Row r has the queries `q[q_starts[r] : q_starts[r + 1]]`, which are the last of its `kv_lens[r]`
    tokens. A query sees all of the row's earlier tokens. `mask` says which of the queries' own
    tokens it sees, and the default is causal.

    With `window`, a query sees only the last `window - 1` of its visible keys before its own. A
    hidden key does not count, so a node of a tree has the window that it would have in a chain.

    q         [n_tokens, n_heads, head_dim], of the pages' type or float32
    q_starts  [n_rows + 1], ascending from 0 to n_tokens
    mask      bool [n_tokens, most queries in a row]

    The other arguments and the results are as in `decode_attention`.
    """
    queue = _queue(k_pages, v_pages, q=q, sinks=sinks, k_scales=k_scales, v_scales=v_scales)
    pages = int8_pages.paired(k_pages, v_pages, k_scales, v_scales) or (k_pages, v_pages)
    table = saturated("page_table", page_table)
    starts = None if kv_starts is None else saturated("kv_starts", kv_starts)
    lengths = narrowed("kv_lens", kv_lens)
    q_starts = narrowed("q_starts", q_starts)
    device = k_pages.device
    check_type("q", q, *FLOATS)
    check_shape("k_pages", k_pages, dict.fromkeys(PAGE_AXES), device)
    axes = {"n_tokens": None, "n_heads": None, "head_dim": k_pages.shape[3]}
    check_shape("q", q, axes, device)
    check_shape("page_table", table, {"n_rows": None, "max_pages": None}, device)
    check_shape("kv_lens", lengths, {"n_rows": len(table)}, device)
    capacity = table.shape[1] * k_pages.shape[2]
    queries = ragged.queries_of(len(q), q_starts, starts, lengths, mask, capacity)
    return _attend(queue, q, pages, table, queries, scale, window, sinks, return_lse)


def _attend(
    queue: native.Kernels,
    q: Tensor,
    pages: LayerPages,
    table: Tensor,
    queries: ragged.Queries,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    checked_type("q", q, Tensor, "a torch.Tensor")
    scale = None if scale is None else checked_float("scale", scale, -1e30, 1e30)
    window = 0 if window is None else checked_int("window", window, low=1)
    checked_flag("return_lse", return_lse)
    if sinks is not None:
        check_type("sinks", sinks, *FLOATS)
        sinks = sinks.float()
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    rows, starts, keys = queries
    queue.attention(out, lse, q, *pages, table, keys, starts, rows, scale, window, None, sinks)
    return out if lse is None else (out, lse)
