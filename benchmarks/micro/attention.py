"""Decode attention."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.micro.harness import OURS, PLAIN, Call, Harness, Result
from benchmarks.micro.pool import N_KV_HEADS, PAGE_SIZE, Pool
from kvext import ops
from kvext.ops.native import Kernels


def _ours(pool: Pool, q: torch.Tensor) -> Call:
    return functools.partial(ops.decode_attention, q, *pool.pages, pool.table, pool.lengths)


def _plain(queue: Kernels, pool: Pool, q: torch.Tensor) -> Call:
    out = torch.empty_like(q)
    arguments = out, None, q, *pool.pages, pool.table, pool.lengths, None, None, None, 0, None
    return lambda: queue.attention(*arguments) or out


def _sdpa(dense: torch.Tensor, q: torch.Tensor) -> Call:
    return functools.partial(scaled_dot_product_attention, q[:, :, None], *dense, enable_gqa=True)


def _flex(dense: torch.Tensor, q: torch.Tensor) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # or it soon gives up compiling, and runs unfused
    compiled = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, q[:, :, None], *dense, enable_gqa=True)


def _flashinfer(pool: Pool, q: torch.Tensor) -> Call:
    import flashinfer

    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=q.device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * pool.table.shape[1]
    last_pages = torch.full_like(pool.lengths, PAGE_SIZE)
    wrapper.plan(
        starts, pool.table.flatten(), last_pages, q.shape[1], N_KV_HEADS, q.shape[2], PAGE_SIZE
    )
    return functools.partial(wrapper.run, q, tuple(pool.pages))


def measure(
    harness: Harness, pool: Pool, groups: Sequence[int], with_flex: bool
) -> Iterator[Result]:
    dense, (batch, _, head_dim) = pool.dense(), pool.shape
    for group in groups:
        q = torch.randn(batch, N_KV_HEADS * group, head_dim, device=harness.device).half()
        makers = {OURS: functools.partial(_ours, pool, q)}
        if harness.is_cuda:
            makers[PLAIN] = functools.partial(_plain, harness.queues()[PLAIN], pool, q)
        makers["SDPA, dense"] = functools.partial(_sdpa, dense, q)
        if with_flex:
            makers["FlexAttention, dense"] = functools.partial(_flex, dense, q)
        if harness.is_cuda and importlib.util.find_spec("flashinfer"):
            makers["FlashInfer"] = functools.partial(_flashinfer, pool, q)

        check = _check_of(q, -1, *dense[:, -1])
        case = pool.shape._asdict() | {"group": group}
        yield harness.compare(Result("decode attention", case, pool.shape.n_bytes), makers, check)


def measure_shared(harness: Harness, pool: Pool, groups: Sequence[int]) -> Iterator[Result]:
    """Every row has the last one's pages, but for one of its own at the end. The peer is the same
    call on a copy of them for each row."""
    (batch, context, head_dim), common = pool.shape, pool.table[-1, :-1]
    for row in pool.table[:-1]:
        pool.pages[:, row[:-1]] = pool.pages[:, common]
    table = torch.cat([common.expand(batch, -1), pool.table[:, -1:]], 1)
    n_bytes = pool.shape.n_bytes // context * PAGE_SIZE + pool.shape.n_bytes // batch
    for group in groups:
        q = torch.randn(batch, N_KV_HEADS * group, head_dim, device=harness.device).half()
        shared = functools.partial(ops.decode_attention, q, *pool.pages, table, pool.lengths)
        makers = {
            OURS: lambda call=shared: call,
            "a copy for each row": functools.partial(_ours, pool, q),
        }
        case = {"rows": batch, "context": context, "head_dim": head_dim, "group": group}
        result = Result(
            "shared attention", case, n_bytes, {"a copy for each row": pool.shape.n_bytes}
        )
        first = pool.pages[:, table[0]].transpose(1, 2).flatten(2, 3)
        yield harness.compare(result, makers, _check_of(q, 0, *first))


def _check_of(
    q: torch.Tensor, row: int, k: torch.Tensor, v: torch.Tensor
) -> Callable[[torch.Tensor], None]:
    """Of one row, whose k and v are [n_kv_heads, context, head_dim]."""
    scores = q[row].view(N_KV_HEADS, -1, q.shape[2]).double() @ k.double().mT / q.shape[2] ** 0.5
    expected = (scores.softmax(2) @ v.double()).flatten()

    def check(out: torch.Tensor) -> None:
        error = (out[row].flatten() - expected).norm() / expected.norm()
        assert error < 2e-3, f"a relative error of {error:.1e}"

    return check
