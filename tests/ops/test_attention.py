import pytest
import torch

from kvext import ops
from kvext.ops import native, queues
from tests.ops.pages import (
    DTYPES,
    HEAD_DIMS,
    NAN,
    Rows,
    assert_rounded,
    attend,
    far_apart_pages,
    ints,
)
from tests.pretend import device as pretend


def check(rows, q, starts=None, window=None, scale=None):
    kv_starts = None if starts is None else ints(starts, q.device)
    out, lse = ops.decode_attention(
        q, *rows.arguments, kv_starts=kv_starts, scale=scale, window=window, return_lse=True
    )
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    for row, length in enumerate(rows.lengths.tolist()):
        begin = max(starts[row] if starts else 0, length - (window or length), 0)
        expected, expected_lse = rows.attend(q[row], row, begin, scale=scale)
        assert_rounded(out[row], expected)
        assert_rounded(lse[row], expected_lse)


def queries(rows, group, dtype=None):
    _, n_kv_heads, _, head_dim = rows.k_pages.shape
    q = torch.randn(len(rows.dense), n_kv_heads * group + 1, head_dim) * 2
    return q.to(rows.k_pages.device, dtype or rows.k_pages.dtype)[:, 1:]


@DTYPES
def test_attention_matches_float64_at_every_head_size(device, dtype):
    for head_dim in HEAD_DIMS:
        rows = Rows([70, 3], 1, head_dim, dtype, device)
        check(rows, queries(rows, 3))


@DTYPES
@pytest.mark.parametrize("group", [1, 3, 5, 7, 16])
def test_attention_takes_any_query_group_on_ragged_rows(device, dtype, group):
    rows = Rows([1, 16, 17, 0, 257, 600], 2, 40, dtype, device)
    check(rows, queries(rows, group))


def test_small_attention_over_several_splits(device):
    rows = Rows([300, 5], 1, 64, torch.float32, device)
    check(rows, queries(rows, 5))


def test_small_attention_of_many_rows(device):
    rows = Rows([600, 5, 130, 1] * 6, 1, 8, torch.float32, device)
    check(rows, queries(rows, 2))


def test_splits_of_several_chunks(device):
    rows = Rows([8500], 1, 16, torch.float32, device)
    check(rows, queries(rows, 4))


@pytest.mark.parametrize("length", [512, 2048, 8192])
def test_a_table_has_room_for_the_splits_on_both_sides_of_a_change_in_their_size(device, length):
    rows = Rows([length, length + 1], 1, 8, torch.float16, device)
    check(rows, queries(rows, 2))


@pytest.mark.large
@pytest.mark.parametrize("names_rows", [False, True])
def test_a_batch_with_a_wide_table_goes_in_parts_within_a_bounded_workspace(
    cuda, monkeypatch, names_rows
):
    asked, take = [], native.Workspace.__call__
    monkeypatch.setattr(native.Workspace, "__call__", lambda w, n: asked.append(n) or take(w, n))
    rows = Rows([3, 9, 70, 1, 20], 1, 256, torch.float32, cuda, page_size=1024)
    table = torch.nn.functional.pad(rows.table, (0, 2046))
    q, starts = queries(rows, 32), [0, 2, 5, 0, 7]
    out, lse = torch.empty_like(q), q.new_empty(5, 32)
    of_token = ints(range(5), cuda) if names_rows else None
    queue = queues.queue(q.device)
    queue.attention(
        out,
        lse,
        q,
        *rows.arguments[:2],
        table,
        rows.lengths,
        ints(starts, cuda),
        of_token,
        None,
        0,
        None,
        None,
    )
    assert queue.n_launches == 2 * 3
    assert max(asked) <= 64 << 20
    for row, start in enumerate(starts):
        for actual, expected in zip((out, lse), rows.attend(q[row], row, start), strict=True):
            assert_rounded(actual[row], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_queries_read_narrow_pages(device, dtype):
    rows = Rows([90, 33], 3, 64, dtype, device)
    check(rows, queries(rows, 3, torch.float32), scale=0.05)


@pytest.mark.parametrize("page_size", [1, 7, 1000])
def test_attention_takes_any_page_size(device, page_size):
    rows = Rows([530, 64], 2, 16, torch.float32, device, page_size)
    check(rows, queries(rows, 2))


@pytest.mark.parametrize("window", [None, 1, 16, 300, 5000])
def test_windows_and_starts_bound_the_keys(device, window):
    rows = Rows([700, 40, 40, 20, 9], 1, 32, torch.float16, device)
    check(rows, queries(rows, 2), starts=[13, 39, 40, 25, -3], window=window)


def test_slots_and_pages_before_the_window_are_never_read(device):
    rows = Rows([100], 1, 16, torch.float32, device)
    for pages in (rows.k_pages, rows.v_pages):
        pages[rows.table[0, 4], :, :6] = NAN
    rows.table[0, :4] = -1
    check(rows, queries(rows, 1), window=30)


def test_scores_far_apart_do_not_overflow(device):
    rows = Rows([600], 1, 8, torch.float32, device)
    q = queries(rows, 2)
    out = ops.decode_attention(q, *rows.arguments, scale=1e4)
    assert_rounded(out[0], rows.attend(q[0], 0, scale=1e4)[0])


def test_nan_in_a_used_slot_shows(device):
    rows = Rows([70, 70], 1, 16, torch.float16, device)
    rows.k_pages[rows.table[0, 2], 0, 1, 3] = NAN
    out = ops.decode_attention(queries(rows, 1), *rows.arguments)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.large
def test_a_very_long_row_matches_float64(device):
    rows = Rows([40_000], 1, 16, torch.float16, device)
    check(rows, queries(rows, 2))


def test_a_row_does_not_depend_on_its_batch_or_the_threads(device):
    rows = Rows([1100, 30, 600], 2, 32, torch.float32, device)
    q, threads = queries(rows, 3), torch.get_num_threads()
    together = ops.decode_attention(q, *rows.arguments)
    torch.set_num_threads(5)
    try:
        alone = ops.decode_attention(q[:1], *rows.arguments[:2], rows.table[:1], rows.lengths[:1])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone[0], together[0])


def test_no_rows_give_an_empty_result(device):
    rows = Rows([5], 1, 8, torch.float32, device)
    q = torch.empty(0, 2, 8, device=device)
    out = ops.decode_attention(q, rows.k_pages, rows.v_pages, rows.table[:0], rows.lengths[:0])
    assert out.shape == (0, 2, 8)


@pytest.mark.large
def test_attention_reaches_past_two_to_the_31_elements(device):
    k_pages, v_pages = far_apart_pages(torch.float16, device)
    k, v = torch.randn(2, 2, 4, 16).half()
    k_pages[2], v_pages[2] = k, v
    q = torch.randn(1, 2, 16).to(device)
    out = ops.decode_attention(q, k_pages, v_pages, ints([[2]], device), ints([4], device))
    assert_rounded(out[0], attend(q[0], k.transpose(0, 1), v.transpose(0, 1))[0])


@pytest.mark.parametrize(
    ("page", "length", "message"),
    [
        (2, 8, r"page_table\[0, 1\] is 2, but the pool has 2 pages"),
        (-1, 8, r"page_table\[0, 1\] is -1"),
        (2**31 - 1, 8, r"page_table\[0, 1\] is 2147483647"),
        (1, 9, r"kv_lens\[0\] is 9, but must be from 0 to the 8 tokens"),
        (1, -1, r"kv_lens\[0\] is -1"),
    ],
    ids=["next", "negative", "huge", "overlong", "negative_length"],
)
def test_a_page_outside_the_pool_is_never_read(build, device, page, length, message):
    k_pages, v_pages = (torch.ones(2, 1, 4, 8, device=device) for _ in "kv")
    q = torch.ones(2, 1, 8, device=device)
    arguments = q, k_pages, v_pages, ints([[0, page], [1, 0]], device), ints([length, 8], device)
    if build == "cuda":
        out = ops.decode_attention(*arguments)
    else:
        with pytest.raises(ValueError, match=message):
            ops.decode_attention(*arguments)
        out, recorder = torch.zeros_like(q), native.cpu_recorder()
        recorder.attention(out, None, *arguments, None, None, None, 0, None, None)
        recorder.replay(2)
    assert out[0].isnan().all()
    assert (out[1] == 1).all()


@pytest.mark.parametrize(
    ("head_dim", "group", "window", "sparsity"),
    [
        (64, 3, 0, None),
        (24, 1, 0, None),
        (96, 7, 50, None),
        (8, 16, 1, None),
        (32, 4, 0, (8, 2, 3, 1)),
        (16, 2, 0, (100, 1, 2, 0)),
    ],
)
def test_steps_of_many_tokens_attend_causally(device, head_dim, group, window, sparsity):
    n_new = [9, 2, 1] if device == "cuda" and pretend.IS_NEEDED else [150, 2, 1]
    rows = Rows([210, 700, 20], 2, head_dim, torch.float16, device)
    tokens = [
        (row, len(rows.dense[row][0]) - back)
        for row in range(3)
        for back in range(n_new[row])[::-1]
    ]
    q = torch.randn(len(tokens), 2 * group, head_dim).to(device)
    out = torch.full_like(q, NAN)
    of_token, kv_lens = (ints(column, device) for column in zip(*tokens, strict=True))
    queues.queue(q.device).attention(
        out, None, q, *rows.arguments[:3], kv_lens, None, of_token, None, window, sparsity, None
    )
    for index, (row, end) in enumerate(tokens):
        begin, seen = max(0, end - (window or end)), None
        if sparsity:
            size, local, stride, step = sparsity
            blocks, heads = torch.arange(end) // size, torch.arange(2 * group)[:, None]
            seen = (blocks[-1] - blocks < local) | ((blocks + heads * step + 1) % stride == 0)
        assert_rounded(out[index], rows.attend(q[index], row, begin, end, seen=seen)[0])
