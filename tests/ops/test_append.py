import pytest
import torch

from kvext import ops
from kvext.ops import native
from tests.ops.pages import DTYPES, HEAD_DIMS, bits, far_apart_pages, ints, random_bits


def check_append(device, dtype, head_dim, slots, page_size=4, n_pages=6):
    block = random_bits(n_pages, 2, 2, 3, page_size, head_dim, dtype=dtype, device=device)
    new = random_bits(len(slots), 2, 3, head_dim, dtype=dtype, device=device)
    expected = bits(block).clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[slot // page_size, 1, :, :, slot % page_size] = bits(new[token])
    ops.append(block[:, 1, 0], block[:, 1, 1], new[:, 0], new[:, 1], ints(slots, device))
    assert torch.equal(bits(block), expected)


@DTYPES
def test_append_writes_its_slots_and_nothing_else_at_every_head_size(device, dtype):
    for head_dim in HEAD_DIMS:
        check_append(device, dtype, head_dim, [23, 0, -1, 5, 4, -9, 11])


@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_append_of_many_tokens_takes_any_page_size(device, page_size):
    slots = torch.randperm(300 * page_size)[:250].tolist()
    check_append(device, torch.float16, 64, slots, page_size, n_pages=300)


def test_append_of_no_tokens_changes_nothing(device):
    check_append(device, torch.float32, 8, [])


@pytest.mark.large
def test_append_reaches_past_two_to_the_31_elements(device):
    k_pages, v_pages = far_apart_pages(torch.float16, device)
    k, v = torch.randn(2, 1, 2, 16).half().to(device)
    ops.append(k_pages, v_pages, k, v, ints([11], device))
    assert torch.equal(k_pages[2, :, 3], k[0])
    assert torch.equal(v_pages[2, :, 3], v[0])


def test_a_slot_past_the_pool_touches_nothing(build, device):
    block = torch.zeros(6, 2, 1, 4, 8, device=device)
    pool, new = block[2:4].unbind(1), torch.ones(3, 1, 8, device=device)
    arguments = (*pool, new, new, ints([8, 2**31 - 1, 15], device))
    if build == "cuda":
        ops.append(*arguments)
    else:
        with pytest.raises(ValueError, match=r"slots\[0\] is 8, but the pool has 8 slots"):
            ops.append(*arguments)
        recorder = native.cpu_recorder()  # which cannot check indices, so the kernel must
        recorder.append(*arguments)
        recorder.replay(2)
    assert not block.any()
