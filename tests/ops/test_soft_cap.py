"""Attention whose scores are soft-capped, as Gemma 2's are."""

import pytest
import torch

from kvext.cache.step import Segment
from kvext.ops import native, prefill, queues
from kvext.ops.backend import AttentionRule, StepIndices, attend_in_pages
from tests.ops.pages import DTYPES, NAN, Rows, assert_rounded, attend, ints
from tests.ops.test_attention import queries
from tests.ops.test_shared_pages import forked_tables, int8_pool, keys_of
from tests.pretend import device as pretend

SCALE = 0.2


def step_of(table, lengths, n_new):
    """Return a step over the last `n_new[row]` tokens of each row."""
    rows, kv_lens, segments = [], [], []
    for row, (length, count) in enumerate(zip(lengths, n_new, strict=True)):
        segments.append(Segment(len(rows), count, length))
        rows += [row] * count
        kv_lens += range(length + 1 - count, length + 1)
    indices = (ints(values, table.device) for values in ([-1] * len(rows), rows, kv_lens))
    return StepIndices(*indices, table, segments)


def run(q, pages, step, rule, attention=attend_in_pages, queue=None):
    out = q.new_full(q.shape, NAN)
    attention(queue or queues.queue(q.device), out, q, pages, step, rule)
    return out


def in_float64(q, pages, step, rule):
    pages = [part.cpu() for part in pages]
    table = step.page_table.cpu()
    results = []
    for query, row, end in zip(q.cpu(), step.rows.tolist(), step.kv_lens.tolist(), strict=True):
        begin = max(0, end - (rule.window or end))
        k, v = (keys_of(part, table[row], begin, end) for part in pages)
        results.append(attend(query, k, v, rule.scale, cap=rule.score_cap)[0])
    return torch.stack(results)


def check(q, pages, step, rule, attention=attend_in_pages):
    assert_rounded(run(q, pages, step, rule, attention), in_float64(q, pages, step, rule))


def decode_step(rows):
    return step_of(rows.table, rows.lengths.tolist(), [1] * len(rows.lengths))


@DTYPES
@pytest.mark.parametrize(("head_dim", "group", "window"), [(40, 3, 0), (128, 2, 70), (256, 2, 0)])
def test_a_decode_step_matches_float64(device, dtype, head_dim, group, window):
    rows = Rows([300, 17, 1], 1, head_dim, dtype, device)
    rule = AttentionRule(SCALE, window, score_cap=3.0)
    check(queries(rows, group), rows.arguments[:2], decode_step(rows), rule)


def test_both_cuda_kernels_cap_the_same_shape(each_cuda_path):
    rows = Rows([150, 5], 1, 128, torch.bfloat16, each_cuda_path)
    rule = AttentionRule(SCALE, score_cap=3.0)
    check(queries(rows, 2, torch.float32), rows.arguments[:2], decode_step(rows), rule)


@pytest.mark.parametrize(
    ("scale", "cap"), [(SCALE, 0.01), (SCALE, 10.0), (0.5, 50.0), (SCALE, 1e30), (1e30, 5.0)]
)
def test_scores_far_below_and_far_above_the_cap_lose_nothing(device, scale, cap):
    rows = Rows([90], 1, 64, torch.float16, device)
    rule = AttentionRule(scale, score_cap=cap)
    check(queries(rows, 4, torch.float32), rows.arguments[:2], decode_step(rows), rule)


@pytest.mark.parametrize("window", [0, 50])
def test_a_step_of_many_tokens_matches_float64(device, window):
    n_new = [9, 2, 1] if device == "cuda" and pretend.IS_NEEDED else [70, 2, 1]
    rows = Rows([110, 300, 20], 2, 64, torch.float16, device)
    q = torch.randn(sum(n_new), 6, 64).to(device)
    step = step_of(rows.table, rows.lengths.tolist(), n_new)
    check(q, rows.arguments[:2], step, AttentionRule(SCALE, window, score_cap=3.0))


def test_rows_that_share_pages_match_float64(device):
    table, lengths, n_pages = forked_tables(9, 300, 16, seed=3)
    pages = torch.randn(2, n_pages, 1, 16, 64).half().to(device).unbind()
    step = step_of(table.to(device), lengths, [1] * 9)
    check(torch.randn(9, 3, 64).to(device), pages, step, AttentionRule(SCALE, score_cap=3.0))


@pytest.mark.parametrize(("head_dim", "n_new"), [(40, 1), (64, 1), (64, 20)])
def test_the_cap_follows_the_scales_of_int8_keys(device, head_dim, n_new):
    pool = int8_pool(5, head_dim, device)
    q, k, v = torch.randn(70, 10, head_dim).to(device).split([6, 2, 2], 1)
    no_rope = torch.empty(70, 2, 0, device=device)
    queues.queue(q.device).rope_append(*pool, q, k, v, ints(range(70), device), no_rope)
    kept = [codes.cpu().double() * scales.cpu() for codes, scales in pool]
    step = step_of(ints([range(5)], device), [70], [n_new])
    rule = AttentionRule(SCALE, score_cap=3.0)
    assert_rounded(run(q[:n_new], pool, step, rule), in_float64(q[:n_new], kept, step, rule))


def test_integer_products_are_capped_too(instruction_set):
    rows = Rows([150], 1, 64, torch.float16, "cpu")
    step = step_of(rows.table, [150], [37])
    arguments = torch.randn(37, 3, 64), rows.arguments[:2], step, AttentionRule(SCALE, score_cap=3)
    out = run(*arguments, queue=native.cpu_queue(2, attends_in_integers=True))
    assert (out - in_float64(*arguments)).abs().max() < 2**-10


@DTYPES
@pytest.mark.parametrize("window", [0, 50])
@pytest.mark.parametrize("largest_mask", [1 << 28, 1 << 16], ids=["whole", "in_pieces"])
def test_a_prefill_on_cuda_matches_float64(cuda, monkeypatch, dtype, window, largest_mask):
    monkeypatch.setattr(prefill, "_LARGEST_MASK", largest_mask)
    rows = Rows([70, 20, 130], 2, 64, dtype, cuda)
    step = step_of(rows.table, rows.lengths.tolist(), [70, 1, 66])
    assert list(map(prefill.is_prefill, step.segments)) == [True, False, True]
    q = torch.randn(137, 4, 64).to(cuda, dtype)
    rule = AttentionRule(SCALE, window, score_cap=3.0)
    check(q, rows.arguments[:2], step, rule, prefill.attend)


@pytest.mark.parametrize("n_new", [1, 20])
def test_the_cap_does_not_hide_a_nan(device, n_new):
    rows = Rows([70], 1, 64, torch.float16, device)
    rows.k_pages[rows.table[0, 2], 0, 1, 3] = NAN
    q = torch.randn(n_new, 2, 64).to(device)
    step = step_of(rows.table, [70], [n_new])
    assert run(q, rows.arguments[:2], step, AttentionRule(SCALE, score_cap=3.0)).isnan().all()


@pytest.mark.parametrize("cap", [-1.0, NAN, float("inf")])
def test_a_cap_that_is_no_positive_number_is_refused(device, cap):
    rows = Rows([5], 1, 8, torch.float32, device)
    rule = AttentionRule(SCALE, score_cap=cap)
    with pytest.raises(ValueError, match="score_cap must be above 0"):
        run(queries(rows, 1), rows.arguments[:2], decode_step(rows), rule)
