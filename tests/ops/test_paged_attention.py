"""The public attention of several queries a row, int8 pages, sinks and int64 indices."""

import inspect
import itertools
import warnings

import pytest
import torch

from kvext import ops
from tests.ops.pages import DTYPES, NAN, Rows, assert_rounded, bits, ints

LENGTHS = [150, 9, 70, 0, 41]
COUNTS = [35, 9, 0, 0, 1]


def starts_of(counts, device):
    return ints([0, *itertools.accumulate(counts)], device)


def in_float64(q, dense, counts, mask=None, kv_starts=None, window=None, sinks=None, scale=None):
    """Return each query's result and lse, from a plain list of the keys that it sees."""
    queries = [(row, own) for row, count in enumerate(counts) for own in range(count)]
    results, sums = [], []
    for token, (row, own) in enumerate(queries):
        first = dense[row].shape[1] - counts[row]
        new = range(own + 1) if mask is None else mask[token, : counts[row]].nonzero()[:, 0]
        keys = [*range(first), *(first + int(index) for index in new)]
        if window:
            keys = keys[max(0, sum(key < first + own for key in keys) + 1 - window) :]
        keys = [key for key in keys if kv_starts is None or key >= kv_starts[row]]
        query = q[token].cpu().double()
        k, v = dense[row][:, keys].double().repeat_interleave(len(query) // dense[row].shape[2], 2)
        scores = torch.einsum("hd,thd->ht", query, k) * (scale or query.shape[1] ** -0.5)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None].double()], 1)
        results.append(torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(keys)], v))
        sums.append(scores.logsumexp(1))
    return torch.stack(results), torch.stack(sums)


def on(device, options):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in options.items()}


def check(rows, counts, dtype=torch.float32, scales=None, **options):
    device = rows.table.device
    q = torch.randn(sum(counts), 2 * rows.k_pages.shape[1], rows.k_pages.shape[3]).to(device, dtype)
    arguments = q, *rows.arguments, starts_of(counts, device)
    found = ops.paged_attention(*arguments, return_lse=True, **on(device, options), **scales or {})
    assert found[0].dtype == dtype
    for ours, theirs in zip(found, in_float64(q, rows.dense, counts, **options), strict=True):
        assert_rounded(ours, theirs)


def random_mask(counts, share=0.4):
    """Queries may see later tokens and miss their own. Unused columns hold anything."""
    return torch.rand(sum(counts), max(counts)) < share


@DTYPES
def test_ragged_causal_queries_match_float64(device, dtype):
    check(Rows(LENGTHS, 1, 64, dtype, device), COUNTS, dtype)


@pytest.mark.parametrize("is_masked", [False, True], ids=["causal", "masked"])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": -0.3},
        {"window": 1},
        {"window": 20},
        {"kv_starts": torch.tensor([100, 4, 0, 0, 50]), "window": 30},
        {"sinks": torch.tensor([3.0, -1.0]).half()},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option_matches_float64(device, options, is_masked):
    mask = random_mask(COUNTS) if is_masked else None
    check(Rows(LENGTHS, 1, 16, torch.float32, device, page_size=7), COUNTS, mask=mask, **options)


@pytest.mark.parametrize("n_ahead", [-3, 0, 2])
def test_masks_that_end_before_their_rows_do_match_float64(device, n_ahead):
    mask = torch.cat([torch.rand(count, max(COUNTS)).tril(n_ahead) > 0.3 for count in COUNTS])
    check(Rows(LENGTHS, 1, 16, torch.float32, device), COUNTS, mask=mask, window=25)


def test_a_query_that_sees_nothing_gives_zeros(device):
    mask = random_mask([20])
    mask[3] = False
    check(Rows([20], 1, 16, torch.float32, device), [20], mask=mask)


def test_a_long_row_is_cut_into_tiles_with_one_mask(each_device):
    check(Rows([230], 1, 8, torch.float32, each_device), [130], mask=random_mask([130]), window=40)


def test_a_token_that_no_query_sees_may_hold_nan(device):
    rows = Rows([40], 1, 16, torch.float32, device)
    mask = random_mask([20])
    mask[:, 5] = False
    for pages in rows.arguments[:2]:
        pages[rows.table[0, 1], :, 25 - 16] = NAN
    check(rows, [20], mask=mask)


@pytest.mark.parametrize("n_rows", [0, 2])
@pytest.mark.parametrize("mask", [None, torch.zeros(0, 0, dtype=torch.bool)])
def test_no_queries_give_an_empty_result(device, n_rows, mask):
    rows = Rows([5, 5], 1, 8, torch.float32, device)
    arguments = *rows.arguments[:2], rows.table[:n_rows], rows.lengths[:n_rows]
    q = torch.zeros(0, 2, 8, device=device)
    starts = starts_of([0] * n_rows, device)
    assert ops.paged_attention(q, *arguments, starts, **on(device, {"mask": mask})).shape == q.shape


def round_to_int8(rows, dtype=torch.float32):
    """Give the rows int8 pages, which `append` fills, and return their scales."""
    device, shape = rows.table.device, rows.k_pages.shape
    rows.k_pages, rows.v_pages = (torch.ones(shape, dtype=torch.int8, device=device) for _ in "kv")
    scales = {f"{part}_scales": torch.full(shape[:3], NAN, device=device) for part in "kv"}
    for row, kv in enumerate(rows.dense):
        at = torch.arange(kv.shape[1])
        pages, offsets = rows.table[row].cpu()[at // 16].long(), at % 16
        kv = kv.to(dtype)
        slots = (pages * 16 + offsets).to(device)
        ops.append(rows.k_pages, rows.v_pages, *kv.to(device), slots, **scales)
        codes = torch.stack([part.cpu()[pages, :, offsets] for part in rows.arguments[:2]])
        steps = torch.stack([part.cpu()[pages, :, offsets, None] for part in scales.values()])
        torch.testing.assert_close(steps, kv.float().abs().amax(3, keepdim=True) / 127)
        rows.dense[row] = codes.double() * steps
        assert ((rows.dense[row] - kv).abs() <= steps * 0.5001).all()
    return scales


@DTYPES
def test_int8_pages_are_filled_by_append_and_read_by_both_attentions(device, dtype):
    rows = Rows([70, 20], 2, 64, torch.float32, device)
    scales = round_to_int8(rows, dtype)
    sinks = torch.randn(4)
    check(rows, [9, 2], dtype, scales, sinks=sinks)
    check(rows, [9, 2], dtype, scales, mask=random_mask([9, 2]))
    q = torch.randn(2, 4, 64).to(device, dtype)
    out = ops.decode_attention(q, *rows.arguments, sinks=sinks.to(device), **scales)
    assert_rounded(out, in_float64(q, rows.dense, [1, 1], sinks=sinks)[0])


@pytest.mark.parametrize("layers", [(), (3,)], ids=["one_layer", "three_layers"])
@pytest.mark.parametrize(
    "moves", [[(-1, 0), (5, 0), (0, 5), (7, -1), (1, 2), (2, 11)], [(3, -1)], []], ids=len
)
def test_compact_moves_int8_codes_with_their_scales(device, layers, moves):
    codes = torch.randint(-128, 128, (2, *layers, 3, 2, 4, 8), dtype=torch.int8)
    scales = torch.randn(codes.shape[:-1])
    moved = [part.to(device, copy=True) for part in (codes, scales)]
    slots = torch.tensor(moves, dtype=torch.int64).view(-1, 2).T.to(device)
    ops.compact(*moved[0], *slots, k_scales=moved[1][0], v_scales=moved[1][1])
    for found, before in (moved[0], codes), (moved[1][..., None], scales[..., None]):
        expected = before.clone()
        for source, target in (move for move in moves if min(move) >= 0):
            expected[..., target // 4, :, target % 4, :] = before[
                ..., source // 4, :, source % 4, :
            ]
        assert torch.equal(bits(found), bits(expected))


def good(device, dtype=torch.float32):
    """Return arguments for all four ops, with int64 indices."""
    pages = torch.ones(2, 3, 1, 4, 16).cumsum(3).to(dtype)
    arguments = {
        "k_pages": pages[0].clone(),
        "v_pages": pages[1].clone(),
        "k": torch.ones(2, 1, 16),
        "v": torch.ones(2, 1, 16),
        "q": torch.ones(3, 2, 16),
        "slots": torch.tensor([1, 2]),
        "src_slots": torch.tensor([0, 1]),
        "dst_slots": torch.tensor([2, 3]),
        "page_table": torch.tensor([[0, 1], [2, 2**40], [1, 0]]),
        "kv_lens": torch.tensor([6, 3, 2]),
        "q_starts": torch.tensor([0, 2, 3, 3]),
        "kv_starts": torch.tensor([1, -(2**32) + 2, 0]),
        "mask": torch.ones(3, 2, dtype=torch.bool),
        "sinks": torch.ones(2),
    }
    if dtype == torch.int8:
        arguments |= {"k_scales": torch.rand(3, 1, 4), "v_scales": torch.rand(3, 1, 4)}
    return on(device, arguments)


def call(op, arguments):
    names = inspect.signature(op).parameters
    return op(**{name: value for name, value in arguments.items() if name in names})


OPS = [ops.append, ops.compact, ops.decode_attention, ops.paged_attention]
PAGE_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)


@pytest.mark.parametrize("op", OPS)
def test_int64_indices_give_what_int32_ones_do(device, op):
    wide, narrow = good(device), good(device)
    for name, value in wide.items():
        if value.dtype == torch.int64:
            narrow[name] = value.clamp(-1, 99).int()
    torch.testing.assert_close(call(op, wide), call(op, narrow), rtol=0, atol=0)
    assert torch.equal(wide["k_pages"], narrow["k_pages"])


@PAGE_TYPES
@pytest.mark.parametrize(
    ("op", "name"),
    [(ops.append, "slots"), (ops.compact, "src_slots"), (ops.compact, "dst_slots")]
    + [(op, name) for op in OPS[2:] for name in ("page_table", "kv_lens")]
    + [(ops.paged_attention, "q_starts")],
)
def test_an_index_past_32_bits_does_not_wrap_around(device, dtype, op, name):
    arguments = good(device, dtype)
    arguments[name] += 2**32
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"{name}\[0.*\] is \d{{10}}, but"):
            call(op, arguments)
    elif op in OPS[2:]:
        assert call(op, arguments).isnan().all()
    else:
        call(op, arguments)
    assert torch.equal(arguments["k_pages"], good(device, dtype)["k_pages"])


@pytest.mark.parametrize(
    ("name", "value", "message", "n_nan"),
    [
        ("q_starts", [1, 2, 3, 3], r"q_starts\[0\] is 1, but must be 0", 3),
        ("q_starts", [0, 2, 2, 2], r"q_starts\[3\] is 2, but must be the 3 tokens", 3),
        ("q_starts", [0, 2, 1, 3], r"q_starts\[2\] is 1, but must be from the 2 before", 3),
        ("kv_lens", [1, 3, 2], r"kv_lens\[0\] is 1, but must be from the row's 2 queries", 2),
        ("kv_lens", [9, 3, 2], r"kv_lens\[0\] is 9, .* to the 8 tokens", 2),
        ("page_table", [[0, 1], [3, 0], [0, 0]], r"page_table\[1, 0\] is 3", 1),
        ("mask", [[True]] * 3, r"mask has shape \[3, 1\], but must be .* = \[3, 2\]", 3),
        ("mask", [[True] * 3] * 3, r"mask has shape \[3, 3\], but must be .* = \[3, 2\]", 3),
    ],
)
def test_bad_rows_raise_on_the_cpu_and_give_nan_on_cuda(device, name, value, message, n_nan):
    arguments = good(device) | {name: torch.tensor(value).to(device)}
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            call(ops.paged_attention, arguments)
    else:
        assert call(ops.paged_attention, arguments).isnan().all(2).all(1).sum() == n_nan


FAULTS = {
    "rank": (lambda t: t[None, None], ValueError, "has shape"),
    "type": (lambda t: t.double(), (TypeError, ValueError), "(must be|is) torch"),
    "device": (lambda t: t.to("meta"), ValueError, "on meta"),
    "list": (lambda t: t.tolist(), TypeError, "must be a torch.Tensor, not list"),
}


@PAGE_TYPES
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_argument_is_checked_before_anything_changes(each_device, dtype, op, fault):
    spoil, error, message = FAULTS[fault]
    arguments = good(each_device, dtype)
    before = {name: value.clone() for name, value in arguments.items()}
    for name in arguments.keys() & inspect.signature(op).parameters.keys():
        with pytest.raises(error, match=f"({name}|the pages) .*{message}"):
            call(op, arguments | {name: spoil(arguments[name])})
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        (ops.paged_attention, "mask", lambda t: t[:2], r"mask has shape \[2, 2\]"),
        (ops.paged_attention, "mask", lambda t: t.repeat(1, 3), r"mask has shape \[3, 6\]"),
        (ops.paged_attention, "mask", lambda t: t[:, :0], r"mask has shape \[3, 0\]"),
        (ops.paged_attention, "q_starts", lambda t: t[:3], r"\[n_rows \+ 1\] = \[4\]"),
        (ops.paged_attention, "kv_starts", lambda t: t[:2], r"kv_starts has shape \[2\]"),
        (ops.paged_attention, "sinks", lambda t: t[:1], r"sinks has shape \[1\]"),
        (ops.paged_attention, "sinks", lambda t: t.requires_grad_(), "sinks requires grad"),
        (ops.decode_attention, "v_scales", lambda _: None, "int8, so v_scales must be given"),
        (ops.decode_attention, "k_pages", lambda t: t.float(), "k_scales is only for int8 pages"),
        (ops.decode_attention, "k_scales", lambda t: t[:2], r"k_scales has shape \[2, 1, 4\]"),
        (ops.decode_attention, "v_scales", lambda t: t.repeat(2, 1, 1)[::2], "has a stride of 8"),
        (ops.append, "v", lambda t: t[:1], r"v has shape \[1, 1, 16\]"),
        (ops.append, "k_scales", lambda t: t[:1].expand(3, 1, 4), "k_scales .* expanded"),
        (ops.compact, "v_scales", lambda t: t[:1].expand(3, 1, 4), "v_scales .* expanded"),
    ],
)
def test_masks_sinks_and_scales_must_fit(each_device, op, name, spoil, message):
    arguments = good(each_device, torch.int8)
    with pytest.raises(ValueError, match=message):
        call(op, arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize(("op", "name"), [(ops.append, "slots"), (ops.compact, "dst_slots")])
@pytest.mark.parametrize(
    ("slots", "message"), [([5, 5], " holds 5 twice"), ([0, 12], r"\[1\] is 12, but the pool")]
)
def test_the_cpu_refuses_bad_slots_of_int8_pages(op, name, slots, message):
    with pytest.raises(ValueError, match=name + message):
        call(op, good("cpu", torch.int8) | {name: ints(slots)})


@PAGE_TYPES
@pytest.mark.parametrize("op", OPS)
def test_no_op_waits_for_the_gpu(cuda, dtype, op):
    arguments = good(cuda, dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call(op, arguments)
            arguments["q"].sum().item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def split_for(op, arguments):
    own = [each for each in inspect.signature(op).parameters.values() if each.name in arguments]
    keywords = {each.name: arguments[each.name] for each in own if each.kind == each.KEYWORD_ONLY}
    return tuple(arguments[each.name] for each in own if each.name not in keywords), keywords


@pytest.mark.parametrize("op", OPS)
def test_torch_ops_pass_opcheck_with_every_keyword(each_device, op):
    arguments = split_for(op, good(each_device, torch.int8))
    results = torch.library.opcheck(getattr(torch.ops.kvext, op.__name__), *arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.large
def test_torch_ops_on_int8_pages_compile_into_one_graph(each_device):
    def step(calls):
        (a, a_named), (b, b_named), _, (c, c_named) = calls
        torch.ops.kvext.append(*a, **a_named)
        torch.ops.kvext.compact(*b, **b_named)
        return torch.ops.kvext.paged_attention(*c, **c_named, window=4, return_lse=True)

    eager = good(each_device, torch.int8)
    compiled = {name: value.clone() for name, value in eager.items()}
    found = torch.compile(step, fullgraph=True)([split_for(op, compiled) for op in OPS])
    call(ops.append, eager)
    call(ops.compact, eager)
    expected = call(ops.paged_attention, eager | {"window": 4, "return_lse": True})
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(compiled, eager)
