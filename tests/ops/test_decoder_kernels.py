"""The private kernels that make up the rest of a step."""

import pytest
import torch
from torch.nn import functional

from kvext.ops import queues
from kvext.ops.cpu import CpuBackend
from tests.ops.pages import DTYPES, NAN, assert_rounded, bits, ints, looked_up


def activation_type(build, dtype):
    return dtype if build == "cuda" else torch.float32


@DTYPES
@pytest.mark.parametrize(("n_inputs", "n_outputs"), [(1, 1), (77, 33), (576, 200), (4100, 64)])
def test_linear_matches_float64_whatever_the_token_count(
    instruction_set, dtype, n_inputs, n_outputs
):
    weight, bias = (
        (torch.randn(n_outputs, n_inputs) / n_inputs**0.5).to(dtype),
        torch.randn(n_outputs),
    )
    matrix = CpuBackend(torch.float16).matrix(weight, bias)
    x = torch.randn(131, n_inputs)
    results = []
    for n_tokens in [*range(1, 14), 131]:
        out = torch.full((n_tokens, n_outputs + 1), 7.0)
        queues.queue(x.device).linear(out[:, :-1], x[:n_tokens], *matrix)
        assert_rounded(out[:, :-1], x[:n_tokens].double() @ weight.double().T + bias)
        assert (out[:, -1] == 7).all()
        results.append(out[0])
    assert all(torch.equal(result, results[0]) for result in results)
    for ids in ([n_outputs - 1], [0, n_outputs - 1, 0]):
        assert torch.equal(looked_up(matrix, ids, n_inputs), weight[ids].float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_sixteen_bit_weight_widens_exactly(instruction_set, dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    out = torch.empty(1, len(weight))
    queues.queue(out.device).linear(out, torch.ones(1, 1), *CpuBackend(dtype).matrix(weight, None))
    torch.testing.assert_close(out, weight.float().T, rtol=0, atol=0, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("width", [8, 203, 576, 8300])
@pytest.mark.parametrize("centered", [False, True])
def test_norm_adds_to_the_residual_then_normalises(build, device, dtype, width, centered):
    x = (torch.randn(3, width) + 2).to(device, activation_type(build, dtype))
    residual, weight, bias = (
        torch.randn(*shape).to(device) for shape in [x.shape, [width], [width]]
    )
    total = residual.cpu().double() + x.cpu().double()
    out = torch.full_like(x, NAN)
    queues.queue(x.device).norm(
        out, x, residual, weight, bias if centered else None, 0.01, centered, 1
    )
    assert_rounded(residual, total)
    if centered:
        expected = functional.layer_norm(total, [width], eps=0.01) * weight.cpu() + bias.cpu()
    else:
        expected = functional.rms_norm(total, [width], eps=0.01) * weight.cpu()
    assert_rounded(out, expected)


def test_a_norm_of_several_warps(device):
    x, weight = torch.randn(2, 1000) + 3, torch.randn(1000)
    out = x.to(device, copy=True)
    queues.queue(out.device).norm(out, out, None, weight.to(device), None, 1e-6, True, 1)
    assert_rounded(out, functional.layer_norm(x.double(), [1000], eps=1e-6) * weight)


def test_norm_works_in_place_on_each_head(device):
    qkv, weight = torch.randn(3, 5, 24).to(device), torch.randn(24)
    expected = qkv.cpu().double()
    expected[:, 1:3] = functional.rms_norm(expected[:, 1:3], [24], eps=1e-6) * weight
    heads = qkv[:, 1:3]
    queues.queue(qkv.device).norm(heads, heads, None, weight.to(device), None, 1e-6, False, 1)
    assert_rounded(qkv, expected)


@DTYPES
@pytest.mark.parametrize("kind", ["gated_silu", "gelu_tanh", "gegelu"])
def test_activations_match_float64(build, device, dtype, kind):
    x = torch.randn(2, 2 * 1101) * 4
    x[0, :4], x[0, 1101:1105] = torch.tensor([-300, 300, 0, -90]), 1
    x = x.to(device, activation_type(build, dtype))
    gate, up = x.cpu().double().chunk(2, 1)
    capped = gate.clamp(max=5)
    expected = {
        "gated_silu": functional.silu(gate) * up,
        "gelu_tanh": functional.gelu(x.cpu().double(), approximate="tanh"),
        "gegelu": capped * torch.sigmoid(1.702 * capped) * (up.clamp(-5, 5) + 1),
    }[kind]
    out = x.new_full(expected.shape, NAN)
    queues.queue(x.device).activate(out, x, kind, 5.0, None)
    assert_rounded(out, expected)


@DTYPES
@pytest.mark.parametrize(("head_dim", "n_pairs"), [(64, 32), (24, 12), (128, 48), (16, 0)])
def test_rope_append_rotates_q_and_stores_rotated_k(build, device, dtype, head_dim, n_pairs):
    qkv = torch.randn(3, 8, head_dim).to(device, activation_type(build, dtype))
    angles = torch.randn(3, n_pairs)
    phase = torch.polar(torch.ones_like(angles), angles)
    expected = qkv.cpu().double()
    a, b = expected[:, :6, :n_pairs], expected[:, :6, n_pairs : 2 * n_pairs]
    rotated = torch.complex(a, b) * phase[:, None]
    a[:], b[:] = rotated.real, rotated.imag

    pages = torch.zeros(2, 2, 2, 4, head_dim, dtype=dtype, device=device)
    rotation = torch.stack([phase.real, phase.imag], 1).to(device)
    queues.queue(qkv.device).rope_append(
        *pages, *qkv.split([4, 2, 2], 1), ints([6, -1, 8], device), rotation
    )
    assert_rounded(qkv[:, :4], expected[:, :4])
    assert_rounded(pages[:, 1, :, 2], expected[0, 4:].view(2, 2, -1))
    pages[:, 1, :, 2] = 0
    assert not pages.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_stored_values_round_to_nearest_even_and_float16_saturates(device, dtype):
    exact = torch.arange(0, 0x7BFF, 7).short().view(dtype)
    ties = (exact.double() + (exact.view(torch.int16) + 1).view(dtype).double()) / 2
    v = torch.cat([torch.tensor([1e6, -1e6, 65520, 1e-30]), ties.float(), -ties.float() * 1.0001])
    v = v[: len(v) // 256 * 256].view(1, -1, 256).to(device)
    pages = torch.zeros(2, 1, v.shape[1], 1, 256, dtype=dtype, device=device)
    rotation = torch.empty(1, 2, 0, device=device)
    queues.queue(v.device).rope_append(*pages, v.clone(), v, v, ints([0], device), rotation)
    limit = torch.finfo(dtype).max
    assert torch.equal(bits(pages[1, :, :, 0]), bits(v.clamp(-limit, limit).to(dtype)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_weights_are_narrowed_only_if_nothing_is_lost(dtype):
    backend, weight = CpuBackend(torch.float16), torch.randn(600, 8).to(dtype).float()
    assert backend.matrix(weight, None).weights.dtype == dtype
    weight[599, 7] = 1 + 2**-20
    assert torch.equal(looked_up(backend.matrix(weight, None), [599, 0], 8), weight[[599, 0]])


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize(
    ("value", "slot", "dtype", "expected"),
    [
        (65504, 1, torch.float16, 0),
        (65536, 1, torch.float16, 1),
        (-torch.inf, 1, torch.float16, 1),
        (1e6, -1, torch.float16, 0),
        (1e6, 1, torch.float32, 0),
    ],
    ids=str,
)
def test_rope_append_reports_a_value_that_it_clamps(device, part, value, slot, dtype, expected):
    heads = {name: torch.randn(2, 2, 40) for name in "qkv"}
    heads[part][1, 0, 39] = value
    pages = torch.zeros(2, 1, 2, 2, 40, dtype=dtype, device=device)
    overflowed = ints([0], device)
    queues.queue(pages.device).checked_rope_append(
        *pages,
        *(each.to(device) for each in heads.values()),
        ints([0, slot], device),
        torch.empty(2, 2, 0, device=device),
        overflowed,
    )
    assert overflowed.tolist() == [expected]


def test_rope_append_reports_a_key_that_only_its_rotation_takes_out_of_range(device):
    q, k, v = (torch.full((1, 1, 8), value, device=device) for value in (1.0, 60000.0, 1.0))
    pages = torch.zeros(2, 1, 1, 1, 8, dtype=torch.float16, device=device)
    rotation = torch.full((1, 2, 4), 0.5**0.5, device=device)
    overflowed = ints([0], device)
    queue = queues.queue(pages.device)
    queue.checked_rope_append(*pages, q, k, v, ints([0], device), rotation, overflowed)
    assert overflowed.tolist() == [1]
