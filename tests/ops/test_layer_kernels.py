"""The kernels of experts, recurrent layers and attention sinks, against float64."""

import pytest
import torch
from torch.nn import functional

from kvext.checks import ceil_div
from kvext.ops import queues
from kvext.ops.cpu import CpuBackend
from kvext.ops.cuda import CudaBackend
from kvext.ops.quantized import MXFP4, QuantizedWeight, mxfp4_groups
from tests.ops.pages import DTYPES, NAN, Rows, assert_rounded, ints
from tests.pretend.tensors import GPU


def kernel_type(device, dtype):
    return dtype if device == "cuda" else torch.float32


@pytest.mark.parametrize("kind", ["softmax", "softmax_of_chosen"])
@pytest.mark.parametrize(("n_experts", "n_chosen"), [(1, 1), (5, 5), (130, 8)])
def test_routing_takes_the_best_experts(device, kind, n_experts, n_chosen):
    scores = torch.randn(7, n_experts) * 3
    scores[5], scores[6] = 1, NAN
    chosen, weights = ints([[0] * n_chosen] * 7, device), torch.empty(7, n_chosen, device=device)
    queues.queue(chosen.device).route(chosen, weights, scores.to(device), kind, 0)
    best, indices = scores[:5].double().softmax(1).topk(n_chosen)
    assert chosen.tolist() == indices.tolist() + [list(range(n_chosen))] * 2
    assert_rounded(weights[:5], best / (1 if kind == "softmax" else best.sum(1, keepdim=True)))


@DTYPES
@pytest.mark.parametrize("is_mxfp4", [False, True])
@pytest.mark.parametrize("n_tokens", [1, 5, 40])
def test_each_token_goes_through_its_own_experts(device, dtype, is_mxfp4, n_tokens):
    dtype, n_experts, n_outputs, n_inputs = kernel_type(device, dtype), 4, 50, 96
    backend = CudaBackend(GPU, dtype) if device == "cuda" else CpuBackend(dtype)
    stored = weight = (torch.randn(n_experts * 64, n_inputs) / 10).to(dtype)
    if is_mxfp4:
        floats, exponents = torch.randint(16, (256, 3, 32)), torch.randint(121, 124, (256, 3))
        stored = [QuantizedWeight(MXFP4, n_inputs, (floats.byte(), exponents.byte()), mxfp4_groups)]
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[floats % 8] * (1 - floats // 8 * 2)
        weight = (sizes * 2.0 ** (exponents[..., None] - 127)).flatten(1)
    bias, x = torch.randn(256).to(dtype).float(), torch.randn(n_tokens, n_inputs).to(device, dtype)
    chosen, shares = torch.rand(n_tokens, n_experts).argsort(1)[:, :2], torch.rand(n_tokens, 2)
    out, mixed = x.new_full((2 * n_tokens, n_outputs), NAN), x.new_full((n_tokens, n_outputs), NAN)
    queue, matrix = backend.queue(), backend.matrix(stored, bias)
    backend.multiply_experts(queue, out, x, matrix, chosen.int().to(device), n_experts)
    queue.mix(mixed, out.view(n_tokens, 2, -1), shares.to(device))
    every = (x.cpu().double() @ weight.double().T + bias).view(n_tokens, n_experts, 64)
    expected = every[torch.arange(n_tokens)[:, None], chosen, :n_outputs]
    # The CPU rounds the inputs of blocks to 16 bits.
    assert_rounded(out, expected.flatten(0, 1), 2e-4 if is_mxfp4 and device == "cpu" else 1e-5)
    assert_rounded(mixed, (out.cpu().double().view(n_tokens, 2, -1) * shares[..., None]).sum(1))


def in_two_steps(run, n_cells, n_tokens, device):
    """Run all tokens as one row, then resume two rows from its snapshots, in shuffled pages."""
    n_pages = ceil_div(n_cells + 3, 7)
    cells = torch.full((2 * n_pages, 7, 16), NAN, device=device)
    table, targets = torch.randperm(2 * n_pages).int().view(2, -1).to(device), [-1] * n_tokens
    targets[0], targets[5] = 0, 1
    whole = run(
        list(range(n_tokens)),
        (cells, table, ints([[0, n_tokens, -1]], device), ints(targets, device)),
    )
    tokens, runs = [6, 1, 2, 3], ints([[0, 1, 1], [1, 3, 0], [0, 0, 0]], device)
    again = run(tokens, (cells, table, runs, ints([-1] * 4, device)))
    assert torch.equal(again.cpu(), whole.cpu()[tokens])
    return whole


@DTYPES
@pytest.mark.parametrize(("width", "has_silu"), [(5, False), (275, True)])
def test_a_convolution_resumes_exactly_from_a_snapshot(device, dtype, width, has_silu):
    x = torch.randn(9, width).to(kernel_type(device, dtype))
    taps, bias = torch.randn(4, width), torch.randn(width)

    def run(tokens, states):
        own, weights = x[tokens].to(device), (taps.to(device), bias.to(device))
        queues.queue(own.device).convolve(
            out := torch.empty_like(own), own, *weights, has_silu, states, 3
        )
        return out

    padded = functional.pad(x.double().T, (3, 0))
    expected = functional.conv1d(padded, taps.double().T[:, None], bias.double(), groups=width).T
    found = in_two_steps(run, ceil_div(width, 16) * 3, 9, device)
    assert_rounded(found, functional.silu(expected) if has_silu else expected)


@DTYPES
@pytest.mark.parametrize(("key_dim", "value_dim"), [(3, 5), (128, 40)])
def test_the_delta_rule_resumes_exactly_from_a_snapshot(device, dtype, key_dim, value_dim):
    q, k = functional.normalize(torch.randn(2, 9, 2, key_dim), dim=3)
    inputs = q, k, torch.randn(9, 4, value_dim), torch.randn(9, 4), torch.randn(9, 4) * 10
    inputs = [part.to(kernel_type(device, dtype)) for part in inputs]
    rates, biases = torch.rand(4) / 10, torch.randn(4)

    def run(tokens, states):
        own = [part[tokens].to(device) for part in inputs]
        out, weights = torch.empty_like(own[2]), (rates.to(device), biases.to(device))
        queues.queue(out.device).delta_rule(out, *own, *weights, states, 3)
        return out

    state, expected = torch.zeros(4, key_dim, value_dim).double(), []
    for q, k, v, beta, dt in zip(*(part.double() for part in inputs), strict=True):
        q, k = q.repeat_interleave(2, 0), k.repeat_interleave(2, 0)
        state = state * torch.exp(-rates * functional.softplus(dt + biases))[:, None, None]
        change = (v - torch.einsum("hk,hkv->hv", k, state)) * beta.sigmoid()[:, None]
        state = state + k[:, :, None] * change[:, None]
        expected.append(torch.einsum("hk,hkv->hv", q, state))
    found = in_two_steps(run, 4 * ceil_div(value_dim, 16) * key_dim, 9, device)
    assert_rounded(found, torch.stack(expected))


@DTYPES
def test_a_sink_takes_its_share_of_the_attention(device, dtype):
    rows, sinks = Rows([1, 600], 2, 64, dtype, device), torch.tensor([-100.0, 0, 5, 100])
    q = torch.randn(2, 4, 64).to(device, dtype)
    out, queue = torch.empty_like(q), queues.queue(q.device)
    queue.attention(out, None, q, *rows.arguments, None, None, None, 0, None, sinks.to(device))
    for row in range(2):
        plain, lse = rows.attend(q[row], row)
        assert_rounded(out[row], plain * torch.sigmoid(lse - sinks)[:, None])
