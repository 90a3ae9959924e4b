"""Attention on CUDA for a step in which some rows have many new tokens."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvext.cache.step import Segment
from kvext.checks import ceil_div
from kvext.ops import cublas, sdpa
from kvext.ops.backend import (
    SEEN_BITS,
    AttentionRule,
    Int8Pages,
    LayerPages,
    StepIndices,
    attend_in_pages,
)
from kvext.ops.dense import MOST_DECODE_TOKENS
from kvext.ops.native import Kernels

_LARGEST_MASK = 1 << 28  # bytes


def is_prefill(segment: Segment) -> bool:
    return segment.size > MOST_DECODE_TOKENS


def attend(
    queue: Kernels,
    out: Tensor,
    q: Tensor,
    pages: LayerPages,
    step: StepIndices,
    rule: AttentionRule,
) -> None:
    """Attend with SDPA for rows with many new tokens, and with kvext's kernel for the others.

    SDPA needs a row's K and V gathered from their pages. Neighbouring rows with few new tokens
    share one kernel call, which reads the pages in place.
    """
    mask_bytes = _mask_bytes(q.shape[1], rule)
    if step.seen is not None:
        mask_bytes += 4 * torch.int64.itemsize  # Each query has its own positions for the keys.
    runs = itertools.groupby(enumerate(step.segments), lambda item: is_prefill(item[1]))
    for uses_sdpa, run in runs:
        if uses_sdpa:
            for row, segment in run:
                # The masks must stay small, however long the row is.
                n_fitting = max(1, _LARGEST_MASK // (mask_bytes * segment.kv_len))
                for piece in pieces(segment, n_fitting):
                    part = slice(piece.first, piece.first + piece.size)
                    own = step.of_tokens(part)
                    end = piece.kv_len if step.kv_ends is None else segment.kv_len
                    keys = keys_in_reach(piece, own, rule, end)
                    seen = mask(q, piece, keys, own, rule)
                    k, v = (gathered(each, step.page_table[row], keys, q.dtype) for each in pages)
                    if step.seen is None or seen is None:
                        out[part] = _attend_gathered(q[part], k, v, seen, rule)
                    else:
                        out[part] = _attend_selecting(q[part], k, v, seen, rule)
        else:
            segments = [segment for _, segment in run]
            part = slice(segments[0].first, segments[-1].first + segments[-1].size)
            attend_in_pages(queue, out[part], q[part], pages, step.of_tokens(part), rule)


def _mask_bytes(n_heads: int, rule: AttentionRule) -> int:
    """Return the memory that is held for each pair of a query token and a key."""
    if rule.score_cap:
        return n_heads * torch.float32.itemsize  # The scores themselves are held.
    return n_heads if rule.sparsity else 1  # Block sparsity differs for each head.


def pieces(segment: Segment, most: int) -> Iterator[Segment]:
    """Cut a segment into runs of up to `most` queries."""
    for start in range(0, segment.size, most):
        end = min(start + most, segment.size)
        yield Segment(segment.first + start, end - start, segment.kv_len - segment.size + end)


def keys_in_reach(segment: Segment, tokens: StepIndices, rule: AttentionRule, end: int) -> range:
    """Return the keys up to `end`, less those that lie before every query's window."""
    first_query = segment.kv_len - segment.size
    if tokens.seen is not None:  # Each hidden key lets a window reach one key further back.
        first_query -= tokens.seen.shape[1] * SEEN_BITS
    return range(max(0, first_query + 1 - rule.window) if rule.window else 0, end)


def gathered(layer: Tensor | Int8Pages, table: Tensor, keys: range, dtype: torch.dtype) -> Tensor:
    """Return a row's K or V as [n_kv_heads, n_keys, head_dim]. Int8 is converted to `dtype`."""
    if isinstance(layer, Int8Pages):
        codes, scales = (gathered(part, table, keys, dtype) for part in layer)
        return (codes * scales).to(dtype)
    n_pages, _, page_size, _ = layer.shape
    first_page, start = divmod(keys.start, page_size)
    # With a mask, the first keys may lie before every window, in pages that the row has given up.
    used = table[first_page : ceil_div(keys.stop, page_size)].clamp(0, n_pages - 1)
    return layer.transpose(0, 1)[:, used].flatten(1, 2).narrow(1, start, len(keys))


def _attend_selecting(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, rule: AttentionRule) -> Tensor:
    """Attend so that a key or value that is not finite reaches only the queries that see it.

    SDPA hides a key by adding to its score and by multiplying its value, and NaN survives both.
    """
    is_faulty = ~(k.isfinite() & v.isfinite()).all(2).all(0)
    k, v = (x.masked_fill(is_faulty[:, None], 0) for x in (k, v))
    sees_a_fault = (seen[0] & is_faulty).any(2).T
    return _attend_gathered(q, k, v, seen, rule).masked_fill(sees_a_fault[..., None], torch.nan)


def _attend_gathered(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, rule: AttentionRule
) -> Tensor:
    if rule.score_cap:
        return _attend_capped(q, k, v, seen, rule)
    head_dim = q.shape[2]
    q = q.transpose(0, 1).to(k.dtype)
    if rule.sinks is not None:
        # SDPA has no attention sinks, so add an extra first key whose value is zero. Each head also
        # gets extra elements, which make a query's score for that key equal the sink's score.
        q = pad(q, (0, 8))
        k = pad(k, (0, 8, 1, 0))
        v = pad(v, (0, 8, 1, 0))
        q[..., -1] = rule.sinks[:, None] / rule.scale
        k[:, 0, -1].fill_(1)
        seen = None if seen is None else pad(seen, (1, 0), value=True)
    result = sdpa.attend(q[None], k[None], v[None], rule.scale, seen)
    return result[0, ..., :head_dim].transpose(0, 1)


def _attend_capped(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, rule: AttentionRule
) -> Tensor:
    """Attend with two float32 matrix products, because SDPA cannot cap its scores.

    q and the result are [n_queries, n_heads, head_dim]. k and v are [n_kv_heads, n_keys, head_dim].
    """
    n_queries, n_heads, head_dim = q.shape
    n_kv_heads, n_keys, _ = k.shape
    if seen is None:
        seen = q.new_ones(n_queries, n_keys, dtype=torch.bool).tril(n_keys - n_queries)
    grouped = q.transpose(0, 1).reshape(n_kv_heads, -1, head_dim).float()

    def products() -> Tensor:
        scores = torch.bmm(grouped * (rule.scale / rule.score_cap), k.float().mT)
        scores.tanh_().mul_(rule.score_cap)
        scores.view(1, n_heads, n_queries, n_keys).masked_fill_(~seen, -torch.inf)
        return torch.bmm(scores.softmax(2), v.float())

    result = cublas.with_float32_sums(torch.float32, products)
    return result.view(n_heads, n_queries, head_dim).transpose(0, 1)


def mask(
    q: Tensor, segment: Segment, reach: range, tokens: StepIndices, rule: AttentionRule
) -> Tensor | None:
    """Return which keys each query sees, as [1, 1 or n_heads, n_queries, n_keys].

    `tokens` has the queries' own indices. Return None if a plain causal mask would be the same.
    """
    sparsity = rule.sparsity
    is_windowed = 0 < rule.window < segment.kv_len
    if sparsity and segment.kv_len <= sparsity.block_size * sparsity.local_blocks:
        sparsity = None
    if not is_windowed and not sparsity and tokens.kv_ends is None and tokens.seen is None:
        return None
    keys = torch.arange(reach.start, reach.stop, device=q.device)
    queries = tokens.kv_lens[:, None].long() - 1
    seen = keys <= queries if tokens.kv_ends is None else keys < tokens.kv_ends[:, None]
    if tokens.seen is not None and tokens.seen_starts is not None:
        bit = keys - tokens.seen_starts[:, None]
        words = tokens.seen.gather(1, (bit // SEEN_BITS).clamp(0, tokens.seen.shape[1] - 1))
        is_hidden = (bit >= 0) & ((words >> bit % SEEN_BITS) & 1 == 0)
        seen &= ~is_hidden
        # From here on, these are positions, of which a hidden key takes up none.
        keys = keys - is_hidden.cumsum(1) + is_hidden
        queries = keys.gather(1, queries - reach.start)
    if is_windowed:
        seen &= keys > queries - rule.window
    if sparsity:
        block_size, local_blocks, stride, head_step = sparsity
        heads = torch.arange(q.shape[1], device=q.device)[:, None, None]
        local = queries // block_size - keys // block_size < local_blocks
        seen = seen & (local | ((keys // block_size + heads * head_step + 1) % stride == 0))
    return seen.view(1, -1, *seen.shape[-2:])
