"""Attention over rows that share pages, and over int8 pages."""

import random

import pytest
import torch

from kvext import ops
from kvext.checks import ceil_div
from kvext.ops import native, queues
from tests.ops.pages import DTYPES, NAN, assert_rounded, attend, ints


def forked_tables(n_rows, longest, page_size, seed):
    """Each row branches off an earlier one, so that shared runs nest. Some share a last page that
    they fill to different lengths."""
    draw, tables, lengths, n_pages = random.Random(seed), [[]], [], 0
    for _ in range(n_rows):
        lengths.append(draw.choice([longest, longest, longest - 3, draw.randint(1, longest)]))
        size = ceil_div(lengths[-1], page_size)
        parent = draw.choice(tables[1:] or tables)
        shared = parent[: draw.choice([size, size - 1, draw.randint(0, size)])]
        tables.append([*shared, *range(n_pages, n_pages := n_pages + size - len(shared))])
    width = max(map(len, tables))
    return ints([table + [-7] * (width - len(table)) for table in tables[1:]]), lengths, n_pages


def keys_of(pages, table, begin, end):
    at = torch.arange(begin, end)
    return pages[table[at // pages.shape[2]].long(), :, at % pages.shape[2]]


@DTYPES
@pytest.mark.parametrize(("group", "n_rows", "window"), [(1, 20, None), (3, 9, None), (2, 7, 650)])
def test_rows_that_share_nested_runs_match_float64(device, dtype, group, n_rows, window):
    table, lengths, n_pages = forked_tables(n_rows, 700 if window else 300, 16, seed=group)
    k, v = torch.randn(2, n_pages, 2, 16, 64).to(dtype)
    q = (torch.randn(n_rows, 2 * group, 64) * 2).to(dtype)
    arguments = (x.to(device) for x in (q, k, v, table, ints(lengths)))
    out, lse = ops.decode_attention(*arguments, window=window, return_lse=True)
    for row, length in enumerate(lengths):
        begin = max(length - (window or length), 0)
        expected = attend(q[row], *(keys_of(x, table[row], begin, length) for x in (k, v)))
        assert_rounded(out[row], expected[0])
        assert_rounded(lse[row], expected[1])


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_of_rows_and_runs_of_tokens_matches_float64(instruction_set, seed):
    draw = random.Random(seed)
    n_rows, group, size = draw.choice([2, 30, 80]), draw.choice([1, 5]), draw.choice([5, 16, 100])
    table, lengths, n_pages = forked_tables(n_rows, draw.choice([200, 1300]), size, seed)
    window, (k, v) = draw.choice([0, 0, 900]), torch.randn(2, n_pages, 1, size, 24)
    tokens = [
        (row, end)
        for row, length in enumerate(lengths)
        for end in range(1, length + 1)[-draw.choice([1, 1, 3, 9]) :]
    ]
    q = torch.randn(len(tokens), group, 24)
    rows, ends = map(ints, zip(*tokens, strict=True))
    out = torch.full_like(q, NAN)
    queues.queue(q.device).attention(
        out, None, q, k, v, table, ends, None, rows, None, window, None, None
    )
    for index, (row, end) in enumerate(tokens):
        seen = (keys_of(x, table[row], max(end - (window or end), 0), end) for x in (k, v))
        assert_rounded(out[index], attend(q[index], *seen)[0])


def int8_pool(n_pages, head_dim, device):
    """K and V as a model lays them out, with NaN for a scale in every unused slot."""
    block = torch.full((n_pages, 2 * 2 * 16 * (head_dim + 4)), -1, dtype=torch.int8, device=device)
    codes, scales = block.split([2 * 2 * 16 * head_dim, 2 * 2 * 16 * 4], 1)
    parts = (
        codes.unflatten(1, (2, 2, 16, -1)),
        scales.view(torch.float32).unflatten(1, (2, 2, 16, 1)),
    )
    return [tuple(part[:, index] for part in parts) for index in (0, 1)]


@DTYPES
@pytest.mark.parametrize(("head_dim", "n_queries"), [(8, 1), (40, 2), (64, 30), (256, 1)])
def test_int8_pages_hold_rounded_heads_and_are_attended_as_they_are(
    device, dtype, head_dim, n_queries
):
    length, pool, table = 150, int8_pool(10, head_dim, device), torch.randperm(10).int()
    dtype = dtype if device == "cuda" else torch.float32
    q, k, v = torch.randn(length, 10, head_dim).to(device, dtype).split([6, 2, 2], 1)
    v *= torch.logspace(-2, 0, length, device=device)[:, None, None]
    v[5] = 0
    at, queue = torch.arange(length), queues.queue(q.device)
    slots = (table[at // 16] * 16 + at % 16).int().to(device)
    queue.rope_append(*pool, q, k, v, slots, torch.empty(length, 2, 0, device=device))
    kept = [
        keys_of(codes.cpu().double() * scales.cpu(), table, 0, length) for codes, scales in pool
    ]
    for found, given in zip(kept, (k.cpu().double(), v.cpu().double()), strict=True):
        assert ((found - given).abs() <= given.abs().amax(2, keepdim=True) / 253.9).all()

    ends = list(range(length + 1 - n_queries, length + 1))
    q, out = q[:n_queries], torch.full((n_queries, 6, head_dim), NAN, device=device)
    indices = table[None].to(device), ints(ends, device), None, ints([0] * n_queries, device)
    queue.attention(out, None, q, *pool, *indices, None, 0, None, None)
    for index, end in enumerate(ends):
        assert_rounded(out[index], attend(q[index], kept[0][:end], kept[1][:end])[0])


@pytest.mark.parametrize("value", [NAN, float("inf")])
def test_a_head_that_is_not_finite_shows_in_the_result(device, value):
    pool, (q, k, v) = int8_pool(1, 8, device), torch.ones(3, 1, 2, 8, device=device)
    v[0, 1, 3] = value
    queue, zero, out = queues.queue(q.device), ints([0], device), torch.empty_like(q)
    queue.rope_append(*pool, q, k, v, zero, torch.empty(1, 2, 0, device=device))
    queue.attention(out, None, q, *pool, zero[None], zero + 1, None, None, None, 0, None, None)
    assert out.isnan().all(2).tolist() == [[False, True]]


@pytest.mark.parametrize(("head_dim", "window"), [(8, 0), (72, 0), (64, 45), (512, 0)])
@pytest.mark.parametrize("size", [1e-3, 1, 1e4])
def test_integer_products_are_as_fine_as_float16(instruction_set, head_dim, window, size):
    length, q = 150, torch.randn(37, 3, head_dim) / size
    k, v = (torch.randn(2, 1, 1, length, head_dim) * size).half()
    k[0, 0, 0] = q[20, 0].sign() * size  # an attention sink
    v[0, 0, 70:140, 1] = size  # the largest possible sum
    q[3] = 0
    ends, out = list(range(length - 36, length + 1)), torch.full_like(q, NAN)
    indices = ints([[0]]), ints(ends), None, ints([0] * 37)
    native.cpu_queue(2, attends_in_integers=True).attention(
        out, None, q, k, v, *indices, None, window, None, None
    )
    for index, end in enumerate(ends):
        seen = (x[0, :, max(end - (window or end), 0) : end].transpose(0, 1) for x in (k, v))
        assert (out[index] - attend(q[index], *seen)[0]).abs().max() < 2**-10 * size
