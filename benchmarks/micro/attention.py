"""Decode attention."""

import functools
import importlib.util
from collections.abc import Iterator, Sequence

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

        k, v = dense[:, -1].double()
        scores = q[-1].view(N_KV_HEADS, group, -1).double() @ k.mT / head_dim**0.5
        expected = (scores.softmax(2) @ v).flatten()

        def check(out: torch.Tensor, expected: torch.Tensor = expected) -> None:
            error = (out[-1].flatten() - expected).norm() / expected.norm()
            assert error < 2e-3, f"a relative error of {error:.1e}"

        case = pool.shape._asdict() | {"group": group}
        yield harness.compare(Result("decode attention", case, pool.shape.n_bytes), makers, check)
