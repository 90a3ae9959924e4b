"""A recording joins kernels into fewer launches, which leave the same results."""

import pytest
import torch
from torch.nn import functional

from tests.ops.pages import DTYPES, NAN, assert_rounded, ints
from tests.ops.test_cuda_linear import KINDS, new_matrix, rounding_slack


def check_norm(kind, dtype, n_tokens, width, centered, n_inputs=72):
    backend, matrix, weight, bias = new_matrix(kind, dtype, width, n_inputs)
    gain, offset, total = torch.randn(width), torch.randn(width), torch.randn(n_tokens, width) + 5
    x = torch.empty(n_tokens, n_inputs, dtype=dtype, device="cuda")
    update, normed = x.new_empty(2, n_tokens, width)
    held = [tensor.to("cuda") for tensor in (total, gain, offset)]
    recorder, slack = backend.recorder(), 3 * rounding_slack(kind, dtype)
    recorder.linear(update, x, *matrix)
    recorder.norm(normed, update, *held[:2], held[2] if centered else None, 0.01, centered)
    for _ in range(3):  # plainly, then as a graph; the blocks' counter must be 0 each time
        x.copy_(torch.randn(x.shape))
        backend.replay(recorder)
        y = x.cpu().double() @ weight.T + bias
        total = total + y
        assert_rounded(update, y, slack)
        assert_rounded(held[0], total, slack)
        if centered:
            expected = functional.layer_norm(total, [width], eps=0.01) * gain + offset
        else:
            expected = functional.rms_norm(total, [width], eps=0.01) * gain
        assert_rounded(normed, expected, slack)
    assert (recorder.n_launches, recorder.has_graph) == (1, True)


@KINDS
@DTYPES
@pytest.mark.parametrize(("n_tokens", "width", "centered"), [(1, 96, False), (11, 77, True)])
def test_a_linear_adds_to_the_residual_and_normalises_it(
    cuda, kind, dtype, n_tokens, width, centered
):
    check_norm(kind, dtype, n_tokens, width, centered)


def test_a_fused_norm_of_more_panels_than_lanes(cuda):
    check_norm("dense", torch.bfloat16, 16, 1100, True)


def check_activation(kind, dtype, activation, width):
    n_outputs = width * (1 if activation == "gelu_tanh" else 2)
    backend, matrix, weight, bias = new_matrix(kind, dtype, n_outputs, 136)
    x = torch.randn(9, 136).to("cuda", dtype)
    up, out = x.new_full((9, n_outputs), NAN), x.new_full((9, width), NAN)
    recorder, slack = backend.recorder(), 5 * rounding_slack(kind, dtype)
    recorder.linear(up, x, *matrix)
    recorder.activate(out, up, activation, 1.5)
    backend.replay(recorder)
    y = x.cpu().double() @ weight.T + bias
    assert_rounded(up, y, slack)
    if recorder.n_launches > 1:  # then the activation reads what the product has rounded
        y = up.cpu().double()
    gate, gated = y[:, :width], y[:, -width:]
    capped = gate.clamp(max=1.5)
    expected = {
        "gated_silu": functional.silu(gate) * gated,
        "gelu_tanh": functional.gelu(y, approximate="tanh"),
        "gegelu": capped * torch.sigmoid(1.702 * capped) * (gated.clamp(-1.5, 1.5) + 1),
    }[activation]
    assert_rounded(out, expected, slack)
    return recorder.n_launches


@KINDS
@DTYPES
@pytest.mark.parametrize("activation", ["gated_silu", "gelu_tanh", "gegelu"])
def test_a_linear_applies_the_activation(cuda, kind, dtype, activation):
    has_gates_of_two_formats = kind == "exported" and activation != "gelu_tanh"
    assert check_activation(kind, dtype, activation, 44) == 1 + has_gates_of_two_formats


@KINDS
def test_gates_that_end_inside_a_lanes_codes_take_a_launch_of_their_own(cuda, kind):
    assert check_activation(kind, torch.float32, "gated_silu", 37) == 1 + (kind != "dense")


def test_small_fused_step(cuda):
    check_norm("dense", torch.float32, 8, 300, True, n_inputs=512)
    backend, matrix, weight, bias = new_matrix("dense", torch.float32, 16, 16)
    x = torch.randn(3, 1, 16).to(cuda)
    recorder = backend.recorder()
    for layer in (0, 1):
        recorder.linear(x[layer + 1], x[layer], *matrix)
    for _ in range(2):
        x[0] = first = torch.randn(1, 16)
        backend.replay(recorder)
        assert_rounded(x[2], (first.double() @ weight.T + bias) @ weight.T + bias)


@pytest.mark.parametrize(("head_dim", "n_pairs", "centered"), [(256, 128, False), (24, 4, True)])
def test_rope_append_normalises_each_head_first(cuda, head_dim, n_pairs, centered):
    backend, *_ = new_matrix("dense", torch.float32, 1, 1)
    qkv, angles, gains = (
        torch.randn(2, 5, head_dim) + 1,
        torch.randn(2, n_pairs),
        torch.randn(2, head_dim),
    )
    norm = functional.layer_norm if centered else functional.rms_norm
    normed = norm(qkv[:, :4].double(), [head_dim], eps=1e-6) * gains[[0, 0, 0, 1]]
    turned, (a, b) = normed.clone(), normed[..., : 2 * n_pairs].chunk(2, 2)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    turned[..., : 2 * n_pairs] = torch.cat([a * cos - b * sin, b * cos + a * sin], 2)

    (q, k, v), gains = qkv.to(cuda).split([3, 1, 1], 1), gains.to(cuda)
    pages, slots = torch.zeros(2, 1, 1, 2, head_dim, device=cuda), ints([0, 1], cuda)
    rotation, recorder = torch.cat([cos, sin], 1).to(cuda), backend.recorder()
    for heads, gain in zip((q, k), gains, strict=True):
        recorder.norm(heads, heads, None, gain, None, 1e-6, centered)
    recorder.rope_append(*pages, q, k, v, slots, rotation)
    backend.replay(recorder)
    assert recorder.n_launches == 1
    assert_rounded(q, turned[:, :3])
    assert_rounded(k, normed[:, 3:])
    assert_rounded(pages[:, 0, 0], torch.stack([turned[:, 3], qkv[:, 4].double()]))


def test_a_kernel_that_reads_something_else_is_not_joined(cuda):
    backend, matrix, _, _ = new_matrix("dense", torch.float32, 16, 16)
    x, update, other, out = torch.randn(4, 2, 16).to(cuda)
    recorder = backend.recorder()
    recorder.linear(update, x, *matrix)
    recorder.activate(out, other, "gelu_tanh", 0)
    backend.replay(recorder)
    assert recorder.n_launches == 2
    assert_rounded(out, functional.gelu(other.cpu().double(), approximate="tanh"))
