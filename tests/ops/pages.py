"""Pools laid out as callers really have them, and plain float64 references for the kernels."""

import pytest
import torch

from kvext.checks import ceil_div
from kvext.ops import queues

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
HEAD_DIMS = [*range(8, 257, 8), 264, 512]
NAN = float("nan")


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def random_bits(*shape, dtype, device):
    """Return random values of any bit pattern, NaN payloads included."""
    raw = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype).to(device)


def assert_rounded(actual, expected, slack=1e-5):
    """Assert equality with float64, allowing for float32 arithmetic and one final rounding."""
    rounding = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=rounding + slack, atol=slack)


def looked_up(matrix, ids, n_inputs, device="cpu"):
    out = torch.full((len(ids), n_inputs), NAN, device=device)
    queues.queue(out.device).look_up(out, matrix.weights, ints(list(ids), device), 1)
    return out.cpu()


def far_apart_pages(dtype, device):
    """Return three pages, the last of them past 2^31 elements. Untouched memory costs nothing."""
    stride = 2**30 + 64
    memory = torch.empty(2 * stride + 1024, dtype=dtype, device=device)
    return [memory.as_strided((3, 2, 4, 16), (stride, 64, 16, 1), start) for start in (0, 512)]


class Rows:
    """Rows of random K/V in shuffled pages of a layered pool, with NaN in every unused slot."""

    def __init__(self, lengths, n_kv_heads, head_dim, dtype, device, page_size=16):
        counts = [ceil_div(length, page_size) for length in lengths]
        order = torch.randperm(sum(counts) + 2, dtype=torch.int32)
        block = torch.full((len(order), 2, 2, n_kv_heads, page_size, head_dim), NAN, dtype=dtype)
        table = torch.full((len(lengths), max(counts) + 1), -7, dtype=torch.int32)
        self.dense = []  # for each row, [2, length, n_kv_heads, head_dim]
        for row, pages in enumerate(order[:-2].split(counts)):
            table[row, : len(pages)] = pages
            at = torch.arange(lengths[row])
            kv = torch.randn(len(at), 2, n_kv_heads, head_dim).to(dtype)
            block[pages[at // page_size].long(), 1, :, :, at % page_size] = kv
            self.dense.append(kv.transpose(0, 1))
        self.k_pages, self.v_pages = block.to(device)[:, 1].unbind(1)
        self.table, self.lengths = table.to(device), ints(lengths, device)

    @property
    def arguments(self):
        return self.k_pages, self.v_pages, self.table, self.lengths

    def attend(self, q, row, begin=0, end=None, scale=None, seen=None, cap=None):
        return attend(q, *self.dense[row][:, begin:end], scale, seen, cap)


def attend(q, k, v, scale=None, seen=None, cap=None):
    """Return the result and lse of q [n_heads, dim] attending to k, v [length, n_kv_heads, dim]."""
    k, v = (x.cpu().double().repeat_interleave(len(q) // x.shape[1], 1) for x in (k, v))
    scale = q.shape[1] ** -0.5 if scale is None else scale
    scores = torch.einsum("hd,thd->ht", q.cpu().double(), k) * scale
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("ht,thd->hd", scores.softmax(1), v), scores.logsumexp(1)
