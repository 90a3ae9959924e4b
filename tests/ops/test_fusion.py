"""A recording joins kernels into fewer launches, which leave the same results."""

import pytest
import torch
from torch.nn import functional

from tests.ops.pages import DTYPES, NAN, assert_rounded, ints
from tests.ops.test_cuda_linear import KINDS, new_matrix, rounding_slack


def converts_inputs(kind, dtype):
    """Return whether such a product has a launch before it, which converts x."""
    return kind.startswith("int") or (kind == "exported" and dtype != torch.float32)


def check_norm(kind, dtype, n_tokens, width, centered, n_inputs=72):
    backend, matrix, weight, bias = new_matrix(kind, dtype, width, n_inputs)
    gain, offset, total = torch.randn(width), torch.randn(width), torch.randn(n_tokens, width) + 5
    x = torch.empty(n_tokens, n_inputs, dtype=dtype, device="cuda")
    update, normed = x.new_empty(2, n_tokens, width)
    held = [tensor.to("cuda") for tensor in (total, gain, offset)]
    recorder, slack = backend.recorder(), 3 * rounding_slack(kind, dtype)
    recorder.linear(update, x, *matrix)
    recorder.norm(normed, update, *held[:2], held[2] if centered else None, 0.01, centered, 1)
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
    assert recorder.has_graph
    return recorder.n_launches


@KINDS
@DTYPES
@pytest.mark.parametrize(
    ("n_tokens", "width", "centered"), [(1, 96, False), (2, 77, True), (11, 77, True)]
)
def test_a_linear_adds_to_the_residual_and_normalises_it(
    cuda, kind, dtype, n_tokens, width, centered
):
    n_launches = check_norm(kind, dtype, n_tokens, width, centered)
    assert (n_launches == 1) == (n_tokens <= 2 and not converts_inputs(kind, dtype))


def test_a_fused_norm_of_more_chunks_than_lanes(cuda):
    assert check_norm("dense", torch.bfloat16, 2, 8300, True, n_inputs=8) == 1


@pytest.mark.parametrize("kind", ["dense", "int4"])
def test_small_norm_joins_the_conversion_of_the_next_products_inputs(cuda, kind):
    backend, matrix, weight, bias = new_matrix(kind, torch.float16, 40, 600)
    x, total, gain = torch.randn(3, 600), torch.randn(3, 600), torch.randn(600)
    gain[500] = 1e6  # Only one warp sees the largest input.
    held = [tensor.clone().to(cuda) for tensor in (x, total, gain)]
    normed, out = torch.empty(3, 600, device=cuda), torch.empty(3, 40, device=cuda)
    recorder = backend.recorder()
    recorder.norm(normed, *held, None, 0.01, False, 1)
    recorder.linear(out, normed, *matrix)
    backend.replay(recorder)
    assert recorder.n_launches == 2
    assert_rounded(held[1], x.double() + total)
    assert_rounded(normed, functional.rms_norm(x.double() + total, [600], eps=0.01) * gain)
    expected = normed.cpu().double() @ weight.T + bias
    assert_rounded(out / 1e5, expected / 1e5, 2 * torch.finfo(torch.float16).eps)


def check_activation(kind, dtype, activation, width, n_tokens=9):
    """Return whether the activation was joined to the product."""
    n_outputs = width * (1 if activation == "gelu_tanh" else 2)
    backend, matrix, weight, bias = new_matrix(kind, dtype, n_outputs, 120)
    x = torch.randn(n_tokens, 120).to("cuda", dtype)
    up, out = x.new_full((n_tokens, n_outputs), NAN), x.new_full((n_tokens, width), NAN)
    recorder, slack = backend.recorder(), 5 * rounding_slack(kind, dtype)
    recorder.linear(up, x, *matrix)
    recorder.activate(out, up, activation, 1.5, None)
    backend.replay(recorder)
    y = x.cpu().double() @ weight.T + bias
    assert_rounded(up, y, slack)
    adds_up_sums = n_tokens > 16 and dtype != torch.float32
    is_joined = recorder.n_launches == 1 + converts_inputs(kind, dtype) + adds_up_sums
    if not is_joined:  # then the activation reads what the product has rounded
        y = up.cpu().double()
    gate, gated = y[:, :width], y[:, -width:]
    capped = gate.clamp(max=1.5)
    expected = {
        "gated_silu": functional.silu(gate) * gated,
        "gelu_tanh": functional.gelu(y, approximate="tanh"),
        "gegelu": capped * torch.sigmoid(1.702 * capped) * (gated.clamp(-1.5, 1.5) + 1),
    }[activation]
    assert_rounded(out, expected, slack)
    return is_joined


@KINDS
@DTYPES
@pytest.mark.parametrize("activation", ["gated_silu", "gelu_tanh", "gegelu"])
@pytest.mark.parametrize("n_tokens", [3, 9])
def test_a_linear_applies_the_activation(cuda, kind, dtype, activation, n_tokens):
    has_gates_of_two_formats = kind == "exported" and activation != "gelu_tanh"
    assert check_activation(kind, dtype, activation, 44, n_tokens) != has_gates_of_two_formats


@pytest.mark.parametrize("kind", ["dense", "int4"])
def test_many_tokens_take_the_activation_where_their_sums_are_added_up(cuda, kind):
    assert check_activation(kind, torch.bfloat16, "gated_silu", 44, n_tokens=20)


@KINDS
def test_gates_that_end_inside_a_lanes_codes_take_a_launch_of_their_own(cuda, kind):
    assert check_activation(kind, torch.float32, "gated_silu", 37) == (kind == "dense")


def test_small_fused_step(cuda):
    assert check_norm("dense", torch.float32, 2, 600, True, n_inputs=512) == 1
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
    rotated, (a, b) = normed.clone(), normed[..., : 2 * n_pairs].chunk(2, 2)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    rotated[..., : 2 * n_pairs] = torch.cat([a * cos - b * sin, b * cos + a * sin], 2)

    (q, k, v), gains = qkv.to(cuda).split([3, 1, 1], 1), gains.to(cuda)
    pages, slots = torch.zeros(2, 1, 1, 2, head_dim, device=cuda), ints([0, 1], cuda)
    rotation, recorder = torch.cat([cos, sin], 1).to(cuda), backend.recorder()
    for heads, gain in zip((q, k), gains, strict=True):
        recorder.norm(heads, heads, None, gain, None, 1e-6, centered, 1)
    recorder.rope_append(*pages, q, k, v, slots, rotation)
    backend.replay(recorder)
    assert recorder.n_launches == 1
    assert_rounded(q, rotated[:, :3])
    assert_rounded(k, normed[:, 3:])
    assert_rounded(pages[:, 0, 0], torch.stack([rotated[:, 3], qkv[:, 4].double()]))


def test_a_kernel_that_reads_something_else_is_not_joined(cuda):
    backend, matrix, _, _ = new_matrix("dense", torch.float32, 16, 16)
    x, update, other, out = torch.randn(4, 2, 16).to(cuda)
    recorder = backend.recorder()
    recorder.linear(update, x, *matrix)
    recorder.activate(out, other, "gelu_tanh", 0, None)
    backend.replay(recorder)
    assert recorder.n_launches == 2
    assert_rounded(out, functional.gelu(other.cpu().double(), approximate="tanh"))


def test_a_graph_launches_one_kernel_with_two_large_sizes_of_shared_memory(cuda):
    backend, matrix, weight, bias = new_matrix("dense", torch.bfloat16, 32, 1024)
    x = torch.randn(8, 1024).to(cuda, torch.bfloat16)
    outs, recorder = [x.new_empty(n_tokens, 32) for n_tokens in (1, 8)], backend.recorder()
    for out in outs:
        recorder.linear(out, x[: len(out)], *matrix)
    for _ in range(2):
        backend.replay(recorder)
    assert recorder.has_graph
    for out in outs:
        assert_rounded(out, x[: len(out)].cpu().double() @ weight.T + bias)
