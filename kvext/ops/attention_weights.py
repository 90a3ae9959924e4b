"""The weights that queries put on a row's keys, which the attention kernels never store."""

import torch
from torch import Tensor

from kvext.cache.step import Segment
from kvext.ops import cublas, prefill
from kvext.ops.backend import AttentionRule, LayerPages, StepIndices

# Scores are held for a few queries at a time, so that memory grows only with the row's length.
_MOST_QUERIES = 32
_MOST_SCORES = 1 << 22


def add_weights(
    totals: Tensor,
    q: Tensor,
    pages: LayerPages,
    step: StepIndices,
    rule: AttentionRule,
    queries: Segment,
) -> None:
    """Add the weights of each of `queries` to float32 `totals`, which is [n_heads, n_keys].

    The step has one row, and `q` has all its tokens' queries, as [n_tokens, n_heads, head_dim].
    """
    keys = prefill.keys_in_reach(queries, step, rule, queries.kv_len)
    k = prefill.gathered(pages[0], step.page_table[0], keys, torch.float32).float()
    n_fitting = max(_MOST_SCORES // (q.shape[1] * len(keys)), 1)
    for piece in prefill.pieces(queries, min(n_fitting, _MOST_QUERIES)):
        part = slice(piece.first, piece.first + piece.size)
        tokens = step.of_tokens(part)
        end = piece.kv_len if step.kv_ends is None else queries.kv_len
        own_keys = prefill.keys_in_reach(piece, tokens, rule, end)
        seen = prefill.mask(q, piece, own_keys, tokens, rule)
        own_k = k.narrow(1, own_keys.start - keys.start, len(own_keys))
        totals[:, own_keys.start : own_keys.stop] += _weights(q[part], own_k, seen, rule).sum(1)


def _weights(q: Tensor, k: Tensor, seen: Tensor | None, rule: AttentionRule) -> Tensor:
    """Return [n_heads, n_queries, n_keys], given k as [n_kv_heads, n_keys, head_dim]."""
    n_queries, n_heads, head_dim = q.shape
    n_kv_heads, n_keys, _ = k.shape
    grouped = q.transpose(0, 1).reshape(n_kv_heads, -1, head_dim).float() * rule.scale
    scores = k.new_empty(n_heads, n_queries, n_keys)
    # With `out`, a caller's autocast cannot lower the product's precision.
    out = scores.view(n_kv_heads, -1, n_keys)
    cublas.with_float32_sums(torch.float32, lambda: torch.bmm(grouped, k.mT, out=out))
    if rule.score_cap:
        scores.div_(rule.score_cap).tanh_().mul_(rule.score_cap)
    if seen is None:
        seen = q.new_ones(n_queries, n_keys, dtype=torch.bool).tril(n_keys - n_queries)
    scores[None].masked_fill_(~seen, -torch.inf)
    log_sums = scores.logsumexp(2, keepdim=True)
    if rule.sinks is not None:  # A sink takes its share of the weight, which no key then has.
        log_sums = torch.logaddexp(log_sums, rule.sinks[:, None, None])
    return scores.sub_(log_sums).exp_()
