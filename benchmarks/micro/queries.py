"""Attention of several queries a row, in float32 at SmolLM2-135M's shape."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.micro.harness import OURS, Call, Harness, Result
from benchmarks.micro.pool import PAGE_SIZE
from kvext import ops
from kvext.checks import ceil_div

_N_HEADS = 9
_N_KV_HEADS = 3
_HEAD_DIM = 64


def measure(harness: Harness, context: int, query_counts: Sequence[int]) -> Iterator[Result]:
    """Time one row's last tokens as a chain, and as the nodes of a binary tree."""
    for n_queries in query_counts:
        for is_tree in False, True:
            yield _compare(harness, context, n_queries, is_tree)


def _ancestors(n_nodes: int, is_tree: bool) -> Tensor:
    mask = torch.eye(n_nodes, dtype=torch.bool)
    for node in range(1, n_nodes):
        mask[node] |= mask[(node - 1) // 2 if is_tree else node - 1]
    return mask


def _compare(harness: Harness, context: int, n_queries: int, is_tree: bool) -> Result:
    device = harness.device
    n_pages = ceil_div(context, PAGE_SIZE)
    pages = torch.randn(2, n_pages, _N_KV_HEADS, PAGE_SIZE, _HEAD_DIM, device=device)
    table = torch.randperm(n_pages, dtype=torch.int32, device=device)
    q = torch.randn(n_queries, _N_HEADS, _HEAD_DIM, device=device)
    mask = _ancestors(n_queries, is_tree).to(device)
    seen = torch.cat([mask.new_ones(n_queries, context - n_queries), mask], 1)

    def gathered(part: Tensor) -> Tensor:
        return part.transpose(0, 1).index_select(1, table).flatten(1, 2)[:, :context]

    def ours() -> Call:
        indices = torch.tensor([context, 0, n_queries], dtype=torch.int32, device=device)
        arguments = q, *pages, table[None], indices[:1], indices[1:]
        return functools.partial(ops.paged_attention, *arguments, mask=mask if is_tree else None)

    def sdpa() -> Tensor:
        k, v = (gathered(part)[None] for part in pages)
        out = scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, seen, enable_gqa=True)
        return out[0].transpose(0, 1)

    k, v = (gathered(part).double().repeat_interleave(_N_HEADS // _N_KV_HEADS, 0) for part in pages)
    scores = q.double().transpose(0, 1) @ k.mT / _HEAD_DIM**0.5
    expected = (scores.masked_fill(~seen, -torch.inf).softmax(2) @ v).transpose(0, 1)

    def check(out: Tensor) -> None:
        error = (out - expected).norm() / expected.norm()
        assert error < 1e-4, f"a relative error of {error:.1e}"

    case = {"queries": n_queries, "context": context, "mask": "tree" if is_tree else "causal"}
    result = Result("paged attention", case, n_bytes=0)  # It is bound by arithmetic.
    makers = {OURS: ours, "gather, then SDPA": lambda: sdpa}
    return harness.compare(result, makers, check, is_whole_call=True)
