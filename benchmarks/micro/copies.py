"""Append and compaction."""

from collections.abc import Iterator

import torch

from benchmarks.micro.harness import OURS, Call, Harness, Result
from benchmarks.micro.pool import N_KV_HEADS, PAGE_SIZE, Pool
from kvext import ops

INDEXING = "torch indexing"


def _heads(slots: torch.Tensor) -> torch.Tensor:
    """Where those slots' heads are, in pages flattened to [n, head_dim]."""
    heads = torch.arange(N_KV_HEADS, device=slots.device)
    page, offset = slots[:, None].long() // PAGE_SIZE, slots[:, None] % PAGE_SIZE
    return ((page * N_KV_HEADS + heads) * PAGE_SIZE + offset).flatten()


def _append(harness: Harness, pool: Pool) -> Result:
    slots = pool.slots.flatten()
    new, flat, index = pool.at(slots).contiguous(), pool.pages.flatten(1, 3), _heads(slots)
    arguments = *pool.pages, *new, slots

    def ours() -> Call:
        pool.pages.zero_()
        return lambda: ops.append(*arguments)

    def indexing() -> Call:
        pool.pages.zero_()
        return lambda: flat.index_copy_(1, index, new.flatten(1, 2))

    def check(_: object) -> None:
        assert torch.equal(pool.at(slots), new)

    result = Result("append", pool.shape._asdict(), 2 * new.nbytes)
    return harness.compare(result, {OURS: ours, INDEXING: indexing}, check)


def _compact(harness: Harness, pool: Pool, kind: str) -> Result:
    slots, context = pool.slots, pool.shape.context
    if kind == "disjoint":
        src, dst = slots[:, context // 2 :], slots[:, : context // 2]
    elif kind == "ascending":  # every eighth token is dropped
        src = slots.unflatten(1, (-1, 8))[..., 1:].flatten(1)
        dst = slots[:, : src.shape[1]]
    else:
        src, dst = slots[:, torch.randperm(context, device=slots.device)], slots
    src, dst = src.flatten().contiguous(), dst.flatten().contiguous()
    flat, sources, targets = pool.pages.flatten(1, 3), _heads(src), _heads(dst)
    arguments, moved = (*pool.pages, src, dst), pool.at(src)

    def noting(call: Call) -> Call:
        moved.copy_(pool.at(src))
        return call

    def check(_: object) -> None:
        assert torch.equal(pool.at(dst), moved)

    makers = {
        OURS: lambda: noting(lambda: ops.compact(*arguments)),
        INDEXING: lambda: noting(
            lambda: flat.index_copy_(1, targets, flat.index_select(1, sources))
        ),
    }
    return harness.compare(
        Result(f"compact, {kind}", pool.shape._asdict(), 2 * moved.nbytes), makers, check
    )


def measure(harness: Harness, pool: Pool) -> Iterator[Result]:
    """It changes the pool's contents."""
    yield _append(harness, pool)
    # This order leaves the most distinct values for each next check.
    for kind in ("permutation", "ascending", "disjoint"):
        yield _compact(harness, pool, kind)
