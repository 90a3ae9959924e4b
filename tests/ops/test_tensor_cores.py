"""Attention's tensor-core kernel, to the same tolerance as the plain one."""

import pytest
import torch

from kvext import ops
from kvext.ops import native, queues
from tests.conftest import use_build
from tests.ops.pages import DTYPES, NAN, Rows, assert_rounded, attend, ints
from tests.ops.test_attention import check, queries
from tests.ops.test_shared_pages import int8_pool, keys_of

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def test_small_attention_on_tensor_cores(cuda):
    rows = Rows([600, 5], 1, 64, torch.float16, cuda)
    check(rows, queries(rows, 5))


def test_long_splits_on_tensor_cores(cuda):
    rows = Rows([8500], 1, 64, torch.bfloat16, cuda)
    check(rows, queries(rows, 2))


@SIXTEEN_BITS
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("group", [1, 7, 16, 19])
def test_every_size_and_group_on_ragged_rows(cuda, dtype, head_dim, group):
    rows = Rows([1, 17, 0, 273], 2, head_dim, dtype, cuda)
    check(rows, queries(rows, group))


@pytest.mark.parametrize(("page_size", "window"), [(1, None), (7, 40), (1000, 300)])
def test_page_sizes_windows_and_starts(cuda, page_size, window):
    rows = Rows([600, 40, 40], 1, 64, torch.bfloat16, cuda, page_size)
    check(rows, queries(rows, 3), starts=[13, 39, 40], window=window, scale=0.1)


def test_pages_outside_a_window_are_skipped_and_one_outside_the_pool_gives_nan(cuda):
    rows = Rows([100, 100], 1, 96, torch.float16, cuda)
    rows.v_pages[rows.table[0, 4], :, :6] = NAN
    rows.table[0, :4], rows.table[1, 5] = -1, len(rows.k_pages)
    q = queries(rows, 2)
    out = ops.decode_attention(q, *rows.arguments, window=30)
    assert_rounded(out[0], rows.attend(q[0], 0, 70)[0])
    assert out[1].isnan().all()


def test_block_sparse_heads_see_their_own_blocks(cuda):
    rows = Rows([300], 1, 128, torch.float16, cuda)
    q, blocks = queries(rows, 10), torch.arange(300) // 24
    out = q.new_empty(q.shape)
    queues.queue(q.device).attention(
        out, None, q, *rows.arguments, None, None, None, 0, (24, 2, 7, 1), None
    )
    seen = (blocks[-1] - blocks < 2) | ((blocks + torch.arange(10)[:, None] + 1) % 7 == 0)
    assert_rounded(out[0], rows.attend(q[0], 0, seen=seen)[0])


@pytest.mark.large
def test_it_reaches_past_two_to_the_31_elements(cuda):
    memory = torch.empty(2**31 + 1024, dtype=torch.float16, device=cuda)
    k_pages, v_pages = (memory.as_strided((3, 1, 4, 64), (2**30, 0, 64, 1), at) for at in (0, 512))
    k, v = torch.randn(2, 4, 1, 64).half()
    k_pages[2, 0], v_pages[2, 0] = k[:, 0], v[:, 0]
    q = torch.randn(1, 2, 64).half().to(cuda)
    out = ops.decode_attention(q, k_pages, v_pages, ints([[2]], cuda), ints([4], cuda))
    assert_rounded(out[0], attend(q[0], k, v)[0])


@pytest.mark.parametrize(
    ("head_dim", "dtype", "is_used"),
    [
        (64, torch.float16, True),
        (256, torch.bfloat16, True),
        (80, torch.float16, False),
        (64, torch.float32, False),
    ],
)
def test_only_its_own_shapes_take_it(cuda, monkeypatch, head_dim, dtype, is_used):
    rows = Rows([200], 2, head_dim, dtype, cuda)
    q = queries(rows, 8)
    _, lse = ops.decode_attention(q, *rows.arguments, return_lse=True)
    use_build("cuda_plain", monkeypatch)
    _, plain_lse = ops.decode_attention(q, *rows.arguments, return_lse=True)
    assert torch.equal(lse, plain_lse) != is_used  # the two sum in different orders


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_small_float32_queries_of_any_size_lose_nothing(cuda, head_dim, size):
    rows = Rows([40, 3], 1, head_dim, torch.float16, cuda)
    check(rows, queries(rows, 11, torch.float32) * size, scale=head_dim**-0.5 / size)


@DTYPES
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_small_int8_pages_of_any_size_take_it(cuda, dtype, head_dim, size):
    pool, table, lengths = int8_pool(10, head_dim, cuda), torch.randperm(10).int(), [150, 21]
    q, k, v = torch.randn(150, 14, head_dim).split([10, 2, 2], 1)
    v *= size * torch.logspace(-3, 0, 150)[torch.randperm(150), None, None]
    at = torch.arange(150)
    slots = (table[at // 16] * 16 + at % 16).int().to(cuda)
    heads = (part.to(cuda) for part in (q, k, v))
    queues.queue(slots.device).rope_append(
        *pool, *heads, slots, torch.empty(150, 2, 0, device=cuda)
    )
    k, v = (keys_of(codes.cpu().double() * scales.cpu(), table, 0, 150) for codes, scales in pool)

    q, indices = q[:2].to(cuda, dtype), (table.expand(2, -1).to(cuda), ints(lengths, cuda))
    fast, plain = torch.full((2, *q.shape), NAN, device=cuda)
    for out, paths in (fast, native.FastPaths()), (plain, native.PLAIN):
        queue = native.cuda_queue(q.device, paths)
        queue.attention(out, None, q, *pool, *indices, None, None, None, 0, None, None)
    assert not torch.equal(fast, plain)  # The two sum in different orders.
    for row, end in enumerate(lengths):
        assert_rounded(fast[row] / size, attend(q[row], k[:end], v[:end])[0] / size)


@pytest.mark.parametrize("group", [1, 4, 20])
def test_a_row_has_the_same_bits_alone_and_among_rows_that_share_its_pages(each_cuda_path, group):
    rows = Rows([300, 2100, 5], 2, 64, torch.bfloat16, each_cuda_path)
    order = [1, 0, 0, 2, 0, 1, 0]
    table, lengths = rows.table[order], rows.lengths[order] - ints([0, 0, 0, 0, 9, 1, 0], "cuda")
    q = torch.randn(len(order), 2 * group, 64).to("cuda", torch.bfloat16)
    _, together = ops.decode_attention(q, *rows.arguments[:2], table, lengths, return_lse=True)
    for row in 2, 4:
        own = table[row : row + 1, :19], lengths[row : row + 1]
        _, alone = ops.decode_attention(
            q[row : row + 1], *rows.arguments[:2], *own, return_lse=True
        )
        assert torch.equal(alone[0], together[row])
