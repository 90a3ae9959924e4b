"""CUDA's linear and look-up kernels, against float64 on weights that are decoded here."""

import pytest
import torch

from kvext.ops import cuda as cuda_backend
from kvext.ops import queues
from kvext.ops.blocks import Blocks
from kvext.ops.cuda import CudaBackend
from tests.conftest import use_build
from tests.ops.formats import FORMATS, STACKS, random_stack
from tests.ops.pages import DTYPES, NAN, assert_rounded, ints, looked_up
from tests.pretend.tensors import GPU

KINDS = pytest.mark.parametrize("kind", ["dense", "int8", "int4", "exported"])
SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def decoded(records):
    """Of our own int4 or int8, as csrc/blocks.h describes them: [n_outputs, n_inputs]."""
    bits = records.format.bits
    records = records.words.cpu().unflatten(1, (-1, 16 + bits * 32))
    words = records[..., 16:].unflatten(2, (bits, 32)).long()
    scales = records[..., :16].contiguous().view(torch.bfloat16)
    codes = []
    for i in range(32):
        halves = words >> i % 8 // 4 * 16
        places = (divmod((i // 8 * 4 + i % 4) * bits + bit, 16) for bit in range(bits))
        codes.append(
            sum((halves[:, :, row] >> at & 1) << bit for bit, (row, at) in enumerate(places))
        )
    weights = (torch.stack(codes, 3) - 2 ** (bits - 1)) * scales.double()[..., None]
    return weights.transpose(1, 2).flatten(2).flatten(0, 1)


def new_matrix(kind, dtype, n_outputs, n_inputs, n_sensitive=0, has_bias=True):
    """The back end, a matrix, and the float64 weight and bias that it stands for."""
    weight = (torch.randn(n_outputs, n_inputs) / n_inputs**0.5).to(dtype)
    if kind == "exported":
        weight, values = random_stack(STACKS[0], n_outputs, n_inputs)
    bias = torch.randn(n_outputs) if has_bias else None
    backend = CudaBackend(GPU, dtype, kind if kind.startswith("int") else None)
    matrix = backend.matrix(weight, bias, n_sensitive=n_sensitive)
    if kind == "exported":
        weight = values
    elif isinstance(stored := matrix.weights, Blocks):
        weight = torch.cat([decoded(part) for part in stored[:2] if len(part.words)])
        weight = weight[:n_outputs, :n_inputs] * stored.input_scales.cpu()
    return backend, matrix, weight.double(), bias.double() if has_bias else 0


def rounding_slack(kind, dtype):
    """On tensor cores, an input times its scale is rounded to the type again."""
    return max(3 * torch.finfo(dtype).eps, 1e-5) if kind.startswith("int") else 1e-5


def product(matrix, x, n_outputs, dtype=None):
    out = x.new_full((len(x), n_outputs + 1), 7.0, dtype=dtype)
    queues.queue(GPU).linear(out[:, :-1], x, *matrix)
    assert (out[:, -1] == 7).all()
    return out[:, :-1]


@KINDS
@DTYPES
@pytest.mark.parametrize(("n_inputs", "n_outputs"), [(1, 1), (77, 33), (200, 70), (2312, 8)])
def test_linear_matches_float64_whatever_the_token_count(cuda, kind, dtype, n_inputs, n_outputs):
    _, matrix, weight, bias = new_matrix(kind, dtype, n_outputs, n_inputs, n_outputs // 2)
    x = torch.randn(16, n_inputs).to(dtype)
    whole = product(matrix, x.to(cuda), n_outputs)
    assert_rounded(whole, x.double() @ weight.T + bias, rounding_slack(kind, dtype))
    for n_tokens in (0, 1, 3, 8, 9):
        assert torch.equal(product(matrix, x[:n_tokens].to(cuda), n_outputs), whole[:n_tokens])


@KINDS
@SIXTEEN_BITS
def test_small_linear_gives_unrounded_float32_on_either_path(each_cuda_path, kind, dtype):
    _, matrix, weight, _ = new_matrix(kind, dtype, 40, 168, has_bias=False)
    x = torch.randn(2, 168).to(dtype)
    out = product(matrix, x.to(GPU), 40, torch.float32)
    assert_rounded(out, x.double() @ weight.T, rounding_slack(kind, dtype))


@SIXTEEN_BITS
@pytest.mark.parametrize("formats", [*([kind] for kind in FORMATS), *STACKS], ids=str)
def test_a_files_values_reach_either_kernel_and_look_up_exactly(each_cuda_path, formats, dtype):
    parts, expected = random_stack(formats, 70, 136)
    matrix = CudaBackend(GPU, dtype).matrix(parts, None)
    assert torch.equal(looked_up(matrix, range(70), 136, GPU), expected.float())
    inputs = torch.randperm(136)[:16]
    x = torch.eye(136, dtype=dtype)[inputs].to(GPU)
    assert torch.equal(product(matrix, x, 70, torch.float32).cpu(), expected.float().T[inputs])


def test_only_aligned_sixteen_bit_inputs_take_the_tensor_cores(cuda, monkeypatch):
    _, matrix, weight, bias = new_matrix("dense", torch.float16, 64, 256)
    x = torch.randn(4, 264).half().to(cuda)
    fast, shifted = (product(matrix, x[:, at : at + 256], 64, torch.float32) for at in (0, 1))
    assert_rounded(shifted, x[:, 1:257].cpu().double() @ weight.T + bias)
    use_build("cuda_plain", monkeypatch)
    assert torch.equal(product(matrix, x[:, 1:257], 64, torch.float32), shifted)
    assert not torch.equal(product(matrix, x[:, :256], 64, torch.float32), fast)


@KINDS
def test_a_token_that_is_not_finite_spoils_no_other(each_cuda_path, kind):
    _, matrix, _, _ = new_matrix(kind, torch.bfloat16, 32, 72)
    x = torch.randn(3, 80).bfloat16()
    x[1, 5], x[:, 72:] = NAN, NAN
    out = product(matrix, x.to(GPU)[:, :72], 32)
    assert out[1].isnan().all()
    assert out[::2].isfinite().all()


@KINDS
@DTYPES
def test_look_up_scales_rows_and_leaves_those_of_ids_outside_the_matrix(cuda, kind, dtype):
    _, matrix, weight, _ = new_matrix(kind, dtype, 70, 203, 30)
    ids = [69, -1, 0, 2**31 - 1, *range(25, 36)]
    out = torch.full((len(ids), 204), 7.0, dtype=dtype, device=cuda)
    queues.queue(GPU).look_up(out[:, :-1], matrix.weights, ints(ids, cuda), 3)
    expected = torch.full(out.shape, 7.0, dtype=torch.float64)
    for row, token in zip(expected, ids, strict=True):
        if 0 <= token < 70:
            row[:-1] = 3 * weight[token]
    assert_rounded(out, expected)


@KINDS
@pytest.mark.parametrize("n_tokens", [16, 17])
def test_more_than_sixteen_tokens_take_cublas_with_blocks_widened_in_parts(
    cuda, kind, n_tokens, monkeypatch
):
    monkeypatch.setattr(cuda_backend, "_MOST_WIDENED_BYTES", 64 * 77 * 4)
    backend, matrix, weight, bias = new_matrix(kind, torch.float32, 150, 77, 50)
    x, out = torch.randn(n_tokens, 77), torch.full((n_tokens, 150), NAN, device=cuda)
    queue, calls = backend.queue(), []

    class Noting:
        def __getattr__(self, kernel):
            calls.append(kernel)
            return getattr(queue, kernel)

    backend.multiply(Noting(), out, x.to(cuda), matrix)
    assert_rounded(out, x.double() @ weight.T + bias)
    assert calls == (["linear"] if n_tokens == 16 else ["look_up"] * 3 * (kind != "dense"))
