"""CUDA's products of experts, which sort a step's tokens into tiles on the device."""

import pytest
import torch
from torch.nn import functional

from tests.ops.pages import NAN, assert_rounded
from tests.ops.test_cuda_linear import KINDS, Noting, new_matrix, rounding_slack


def routed(n_tokens, n_experts, n_chosen):
    """Every token has the second expert, and none has the last."""
    preferences = torch.rand(n_tokens, n_experts)
    preferences[:, 1], preferences[:, -1] = 2, -1
    return preferences.topk(n_chosen).indices


def through_experts(x, chosen, weight, bias, n_experts):
    every = (x.cpu().double() @ weight.T + bias).view(len(x), n_experts, -1)
    return every[torch.arange(len(x))[:, None], chosen].flatten(0, 1)


@KINDS
def test_a_token_has_the_same_bits_whatever_the_others_choose(each_cuda_path, kind):
    # Where there are two formats, they meet inside an expert.
    backend, matrix, weight, bias = new_matrix(kind, torch.bfloat16, 5 * 96, 40, 200)
    x, chosen = torch.randn(70, 40).to("cuda", torch.bfloat16), routed(70, 5, 2)

    def last(n_tokens):
        out, own = x.new_full((2 * n_tokens, 96), NAN), chosen[-n_tokens:].int().cuda()
        backend.multiply_experts(backend.queue(), out, x[-n_tokens:], matrix, own, 5)
        return out

    whole = last(70)
    expected = through_experts(x, chosen, weight, bias, 5)
    assert_rounded(whole, expected, rounding_slack(kind, x.dtype))
    for n_tokens in 1, 2, 8, 20:
        assert torch.equal(last(n_tokens), whole[-2 * n_tokens :])


@pytest.mark.parametrize("kind", ["dense", "int4"])
@pytest.mark.parametrize("n_tokens", [1, 6, 30])
def test_a_recording_follows_the_routing_and_applies_the_activation(cuda, kind, n_tokens):
    backend, matrix, weight, bias = new_matrix(kind, torch.bfloat16, 6 * 96, 40)
    x = torch.randn(n_tokens, 40).to(cuda, torch.bfloat16)
    up, out = x.new_empty(3 * n_tokens, 96), x.new_empty(3 * n_tokens, 48)
    on_device, recorder = (
        torch.empty(n_tokens, 3, dtype=torch.int32, device=cuda),
        backend.recorder(),
    )
    backend.multiply_experts(recorder, up, x, matrix, on_device, 6)
    recorder.activate(out, up, "gated_silu", 0, None)
    for _ in range(3):
        on_device.copy_(chosen := routed(n_tokens, 6, 3))
        backend.replay(recorder)
        gate, gated = through_experts(x, chosen, weight, bias, 6).chunk(2, 1)
        assert_rounded(out, functional.silu(gate) * gated, 5 * rounding_slack(kind, x.dtype))
    converts, sorts = kind == "int4", n_tokens > 1
    assert recorder.n_launches == 1 + converts + sorts


def test_small_sort_by_several_warps(cuda):
    backend, matrix, weight, bias = new_matrix("dense", torch.bfloat16, 70 * 32, 8)
    x, chosen = torch.randn(8, 8).to(cuda, torch.bfloat16), routed(8, 70, 20)
    out = x.new_full((8 * 20, 32), NAN)
    for _ in range(2):
        backend.multiply_experts(backend.queue(), out, x, matrix, chosen.int().cuda(), 70)
        assert_rounded(out, through_experts(x, chosen, weight, bias, 70))


@pytest.mark.parametrize("kind", ["dense", "int4"])
@pytest.mark.parametrize("n_tokens", [384, 385])
def test_only_an_average_of_over_256_tokens_an_expert_takes_cublas(cuda, kind, n_tokens):
    backend, matrix, weight, bias = new_matrix(kind, torch.float32, 3 * 32, 8)
    x, chosen = torch.randn(n_tokens, 8).to(cuda), routed(n_tokens, 3, 2)
    out, queue = x.new_full((2 * n_tokens, 32), NAN), Noting(backend.queue())
    backend.multiply_experts(queue, out, x, matrix, chosen.int().cuda(), 3)
    assert_rounded(out, through_experts(x, chosen, weight, bias, 3))
    assert (queue.calls == ["expert_linear"]) == (n_tokens == 384)
