"""Decode attention."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from benchmarks.micro.harness import OURS, PLAIN, Call, Harness, Result
from benchmarks.micro.pool import N_KV_HEADS, PAGE_SIZE, Pool
from kvext import ops
from kvext.ops.backend import Int8Pages
from kvext.ops.native import Kernels

_USUAL_GROUP = 4  # Llama-3-8B has four queries for each KV head.


def _ours(pool: Pool, q: torch.Tensor) -> Call:
    return functools.partial(ops.decode_attention, q, *pool.pages, pool.table, pool.lengths)


def _plain(queue: Kernels, pool: Pool, q: torch.Tensor) -> Call:
    out = torch.empty_like(q)
    arguments = out, None, q, *pool.pages, pool.table, pool.lengths, None, None, None, 0, None, None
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


def measure_int8(harness: Harness, pool: Pool) -> Iterator[Result]:
    """Round the pool to int8, as a model does. The peer is the same call on the float16 pages."""
    (batch, _, head_dim), n_pages = pool.shape, pool.pages.shape[1]
    shape = 2, N_KV_HEADS, PAGE_SIZE
    sizes = [math.prod(shape) * head_dim, math.prod(shape) * 4]
    block = torch.empty(n_pages, sum(sizes), dtype=torch.int8, device=harness.device)
    codes, scales = block.split(sizes, 1)
    codes = codes.unflatten(1, (*shape, head_dim)).transpose(0, 1)
    scales = scales.view(torch.float32).unflatten(1, (*shape, 1)).transpose(0, 1)
    for part in range(2):
        scales[part] = torch.linalg.vector_norm(pool.pages[part], torch.inf, 3, keepdim=True) / 127
        codes[part] = (pool.pages[part] / scales[part].half()).round_()

    q = torch.randn(batch, N_KV_HEADS * _USUAL_GROUP, head_dim, device=harness.device).half()
    out, queue = torch.empty_like(q), harness.queues()[OURS]
    pages, rows = map(Int8Pages, codes, scales), (pool.table, pool.lengths, None, None)
    arguments = out, None, q, *pages, *rows, None, 0, None, None
    makers = {
        OURS: lambda: lambda: queue.attention(*arguments) or out,
        "float16": functools.partial(_ours, pool, q),
    }
    # Both are checked against the float16 values, so the limit allows for int8's rounding.
    check = _check_of(q, -1, *_keys_of(pool, pool.table[-1]), most_error=0.02)
    case = {"rows": batch, "context": pool.shape.context, "head_dim": head_dim}
    result = Result("int8 attention", case, block.nbytes, {"float16": pool.shape.n_bytes})
    yield harness.compare(result, makers, check)


def measure_ragged(harness: Harness, pool: Pool) -> Iterator[Result]:
    """Give one row a quarter of the pool, and the other rows random lengths up to the context."""
    batch, context, head_dim = pool.shape
    n_joined = max(batch // 4, 1)
    longest, others = pool.table[:n_joined].flatten(), pool.table[n_joined:]
    table = torch.cat([longest[None], pad(others, (0, len(longest) - others.shape[1]))])
    random = np.random.default_rng(0)
    lengths = [n_joined * context, *random.integers(1, context + 1, len(others)).tolist()]
    on_device = torch.tensor(lengths, dtype=torch.int32, device=harness.device)
    q = torch.randn(len(table), N_KV_HEADS * _USUAL_GROUP, head_dim, device=harness.device).half()
    dense = [
        _keys_of(pool, row[: math.ceil(length / PAGE_SIZE)])[:, None, :, :length]
        for row, length in zip(table, lengths, strict=True)
    ]
    calls = [_sdpa(own, q[row : row + 1]) for row, own in enumerate(dense)]
    makers = {
        OURS: lambda: functools.partial(ops.decode_attention, q, *pool.pages, table, on_device),
        "SDPA, a call for each row": lambda: lambda: torch.cat([call() for call in calls]),
    }
    case = {"rows": len(table), "longest": lengths[0], "others": context, "head_dim": head_dim}
    result = Result("ragged attention", case, pool.shape.n_bytes // batch // context * sum(lengths))
    yield harness.compare(result, makers, _check_of(q, 0, *dense[0][:, 0]))


def _keys_of(pool: Pool, pages: torch.Tensor) -> torch.Tensor:
    """Return the K and V in those pages, as [2, n_kv_heads, n_keys, head_dim]."""
    return pool.pages[:, pages].transpose(1, 2).flatten(2, 3)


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
        yield harness.compare(result, makers, _check_of(q, 0, *_keys_of(pool, table[0])))


def _check_of(
    q: torch.Tensor, row: int, k: torch.Tensor, v: torch.Tensor, most_error: float = 2e-3
) -> Callable[[torch.Tensor], None]:
    """Of one row, whose k and v are [n_kv_heads, context, head_dim]."""
    scores = q[row].view(N_KV_HEADS, -1, q.shape[2]).double() @ k.double().mT / q.shape[2] ** 0.5
    expected = (scores.softmax(2) @ v.double()).flatten()

    def check(out: torch.Tensor) -> None:
        error = (out[row].flatten() - expected).norm() / expected.norm()
        assert error < most_error, f"a relative error of {error:.1e}"

    return check
