"""Quantised matrices. Multiplying one by one-hot vectors reads back the weights that it encodes."""

import pytest
import torch

from kvext.ops import blocks, queues
from kvext.ops.blocks import Role
from kvext.ops.cpu import CpuBackend
from tests.ops.formats import FORMATS, STACKS, random_stack
from tests.ops.pages import looked_up


def quantized(weight, kind, bias=None, role=Role.LAYER, n_sensitive=0):
    return CpuBackend(torch.float16, quantize=kind).matrix(weight, bias, role, n_sensitive)


def product(matrix, x, n_outputs):
    out = torch.full((len(x), n_outputs + 1), 7.0)
    queues.queue(x.device).linear(out[:, :-1], x, *matrix)
    assert (out[:, -1] == 7).all()
    return out[:, :-1]


def stood_for(matrix, n_outputs, n_inputs):
    return product(matrix, torch.eye(n_inputs), n_outputs).T


def plain_error(weight, zero):
    """Return the error of rounding that gives each block's extreme weight the lowest code."""
    groups = weight.double().view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -zero
    return ((groups / scales).round().clamp(-zero, zero - 1) * scales - groups).square().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize(("kind", "zero"), [("int8", 128), ("int4", 8)])
def test_the_search_beats_plain_rounding(instruction_set, kind, zero, size, dtype):
    weight = (torch.randn(1100, 64) * size).to(dtype)
    matrix = quantized(weight, kind)
    found = stood_for(matrix, 1100, 64)
    assert (found.double() - weight).square().mean() < 0.95 * plain_error(weight, zero)


@pytest.mark.parametrize(("bits", "step"), [(4, 0.17), (5, 0.22), (8, 0.7)])
def test_the_rounding_is_the_one_that_saved_generators_were_computed_with(
    instruction_set, bits, step
):
    weight = torch.randn(200, 64).bfloat16()
    role = Role.SENSITIVE if bits == 5 else Role.LAYER
    found = stood_for(quantized(weight, "int8" if bits == 8 else "int4", role=role), 200, 64)

    zero = 1 << (bits - 1)
    sizes = weight.double().square().mean(0).sqrt()
    groups = (weight / sizes).view(-1, 32)
    extremes = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scales = (extremes / (torch.arange(16)[:, None, None] * step - zero - 1.1)).bfloat16()
    tries = (groups / scales).round().clamp(-zero, zero - 1) * scales
    best = (tries - groups).square().sum(2).argmin(0)
    expected = tries[best, range(len(groups))].view(200, 64) * sizes
    # Float32 may decide a near tie the other way.
    assert torch.isclose(found.double(), expected, atol=0, rtol=1e-4).double().mean() > 0.995


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (7, 9), (32, 8), (77, 100)], ids=str)
def test_dense_panels_hold_each_weight_and_then_zeros(shape, dtype):
    weight = torch.randn(shape[::-1]).to(dtype).T
    panels = blocks.dense_panels(
        queues.queue(weight.device), lambda size, kind: torch.full(size, 7, dtype=kind), weight
    )
    rows = panels.transpose(1, 2).flatten(0, 1)
    assert torch.equal(rows[: len(weight)], weight)
    assert not rows[len(weight) :].any()


def test_a_tables_rows_are_the_weights_that_it_multiplies_by():
    table = quantized(torch.randn(1100, 70), "int4", role=Role.TABLE)
    found = stood_for(table, 1100, 70)[[1099, 0, 33]]
    torch.testing.assert_close(looked_up(table, [1099, 0, 33], 70), found, atol=0, rtol=1e-5)


def test_small_inputs_and_sensitive_outputs_keep_their_accuracy():
    weight = torch.randn(96, 64)
    weight[:, 5] *= 1e-3
    errors = stood_for(quantized(weight, "int4", n_sensitive=26), 96, 64) - weight
    assert errors[:, 5].abs().max() < 1e-3
    assert errors[64:].square().mean() < errors[:64].square().mean() / 12  # two more bits
    finer = stood_for(quantized(weight, "int4", role=Role.SENSITIVE), 96, 64) - weight
    assert finer.square().mean() < errors[:64].square().mean() / 3


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(("n_inputs", "n_outputs"), [(1, 1), (77, 33), (576, 200), (2100, 64)])
def test_the_product_matches_float64_whatever_the_token_count(
    instruction_set, kind, n_inputs, n_outputs
):
    weight, bias = torch.randn(n_outputs, n_inputs) / n_inputs**0.5, torch.randn(n_outputs)
    matrix = quantized(weight, kind, bias, n_sensitive=n_outputs // 2)
    held = stood_for(quantized(weight, kind, n_sensitive=n_outputs // 2), n_outputs, n_inputs)
    x = torch.randn(131, n_inputs)
    whole = product(matrix, x, n_outputs)
    expected = x.double() @ held.double().T + bias
    torch.testing.assert_close(whole.double(), expected, rtol=0, atol=2e-4)
    for n_tokens in range(18):
        assert torch.equal(product(matrix, x[:n_tokens], n_outputs), whole[:n_tokens])


@pytest.mark.parametrize("formats", [*([kind] for kind in FORMATS), *STACKS], ids=str)
def test_a_files_values_are_kept_exactly(instruction_set, formats):
    parts, expected = random_stack(formats, 110, 300)
    matrix = quantized(parts, "int8", role=Role.TABLE)
    assert torch.equal(looked_up(matrix, range(110), 300), expected.float())
    assert torch.equal(torch.cat([part.dense() for part in parts]), expected.float())
    x = torch.randn(19, 300)
    x[0] = 1  # with the extreme codes, the largest sums that there can be
    whole = product(matrix, x, 110)
    torch.testing.assert_close(whole.double(), x.double() @ expected.T, rtol=1e-5, atol=3e-4)
    for n_tokens in range(1, 10):
        assert torch.equal(product(matrix, x[:n_tokens], 110), whole[:n_tokens])


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_a_format_takes_its_codes_scales_and_offsets_and_no_more(kind):
    parts, _ = random_stack([kind], 1056, 512)
    bits = kind.bits + (8 * kind.scale_type.itemsize + 16 * kind.has_offsets) / kind.group
    assert quantized(parts, None).weights.nbytes == 1056 * 512 * bits / 8


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_zeros_stay_zero_and_what_is_not_finite_shows(instruction_set, kind):
    weight, x = torch.randn(32, 64), torch.randn(4, 64)
    weight[0], weight[:, 1], x[0], x[1, 40], x[2, 3] = 0, 0, 0, torch.nan, torch.inf
    out = product(quantized(weight, kind), x, 32)
    assert not out[0].any()
    assert out[1:3].isnan().all()
    assert out[3, 0] == 0
    assert out[3].isfinite().all()
    weight[7, 7] = torch.nan
    assert product(quantized(weight, kind), x, 32)[3, 7].isnan()
