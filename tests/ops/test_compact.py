import pytest
import torch

from kvext import ops
from kvext.ops import native
from tests.ops.pages import DTYPES, HEAD_DIMS, bits, far_apart_pages, ints, random_bits

N = 40
ORDER = torch.randperm(N, generator=torch.Generator().manual_seed(1)).tolist()
MOVES = {
    "none": ([], []),
    "disjoint": (range(20, 40), range(20)),
    "down": (range(1, N), range(N - 1)),
    "up": (range(N - 1), range(1, N)),
    "down_listed_backwards": (range(N - 1, 0, -1), range(N - 2, -1, -1)),
    "reversal": (range(N), range(N - 1, -1, -1)),
    "permutation": (ORDER, range(N)),
    "one_source_to_many": ([7, 7, 7, 3], [3, 7, 9, 1]),
    "padding": ([-1, 4, 2, 6], [5, -1, 4, 2]),
}


def check_compact(device, dtype, head_dim, src, dst, layered=True):
    block = random_bits(8, 3, 2, 2, 5, head_dim, dtype=dtype, device=device)
    before = bits(block).clone()
    expected, layers = before.clone(), slice(None) if layered else 1
    for s, d in zip(src, dst, strict=True):
        if min(s, d) >= 0:
            expected[d // 5, layers, :, :, d % 5] = before[s // 5, layers, :, :, s % 5]
    k_pages, v_pages = block.transpose(0, 1)[layers].unbind(-4)
    ops.compact(k_pages, v_pages, ints(list(src), device), ints(list(dst), device))
    assert torch.equal(bits(block), expected)


@pytest.mark.parametrize("layered", [True, False])
@pytest.mark.parametrize("moves", MOVES)
def test_compact_acts_as_if_all_reads_came_first(device, moves, layered):
    check_compact(device, torch.float16, 24, *MOVES[moves], layered)


@DTYPES
def test_compact_moves_bytes_unchanged_at_every_head_size(device, dtype):
    for head_dim in HEAD_DIMS:
        check_compact(device, dtype, head_dim, [3, 39, 8, 0], [39, 8, 3, 1])


@pytest.mark.large
def test_compact_reaches_past_two_to_the_31_elements(device):
    k_pages, v_pages = far_apart_pages(torch.float16, device)
    k_pages[0], k_pages[2], v_pages[0], v_pages[2] = 1, 2, 3, 4
    ops.compact(k_pages, v_pages, ints([0, 11], device), ints([11, 0], device))
    assert k_pages[::2, 0, :, 0].tolist() == [[2, 1, 1, 1], [2, 2, 2, 1]]
    assert v_pages[::2, 1, :, 15].tolist() == [[4, 3, 3, 3], [4, 4, 4, 3]]


def test_a_move_past_the_pool_touches_nothing(build, device):
    block = torch.randn(6, 2, 1, 4, 8).to(device)
    before = block.clone()
    arguments = (*block[2:4].unbind(1), ints([8, 0, 1], device), ints([0, 9, 2**31 - 1], device))
    if build == "cuda":
        ops.compact(*arguments)
    else:
        with pytest.raises(ValueError, match=r"src_slots\[0\] is 8, but the pool has 8 slots"):
            ops.compact(*arguments)
        recorder = native.cpu_recorder()
        recorder.compact(*arguments)
        recorder.replay(2)
    assert torch.equal(block, before)


@pytest.mark.parametrize("n_layers", [1, 100, 400])
@pytest.mark.parametrize("kind", ["down", "up", "gaps", "permutation"])
def test_moves_that_span_several_batches_and_ranges(device, kind, n_layers):
    n = 70 if n_layers > 1 else 200
    src = {
        "down": torch.arange(3, n),
        "up": torch.arange(n - 3),
        "gaps": torch.randperm(n)[: n * 3 // 4].sort().values,
        "permutation": torch.randperm(n),
    }[kind]
    dst = torch.arange(len(src)) + 3 * (kind == "up")
    pages = random_bits(2, n_layers, n, 1, 1, 136, dtype=torch.float32, device=device)
    expected = bits(pages).clone()
    expected[:, :, dst] = expected[:, :, src]
    ops.compact(*pages, src.int().to(device), dst.int().to(device))
    assert torch.equal(bits(pages), expected)
