"""CUDA's linear and look-up kernels, against float64 on weights that are decoded here."""

import functools

import pytest
import torch

from kvext.ops import cublas, queues
from kvext.ops import cuda as cuda_backend
from kvext.ops.blocks import Blocks
from kvext.ops.cpu import CpuBackend
from kvext.ops.cuda import CudaBackend
from tests.conftest import use_build
from tests.ops.formats import EVERY_LOOP, FORMATS, STACKS, random_stack
from tests.ops.pages import DTYPES, NAN, assert_rounded, ints, looked_up
from tests.pretend.tensors import GPU

KINDS = pytest.mark.parametrize("kind", ["dense", "int8", "int4", "exported"])
SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def decoded(records):
    """Decode kvext's own int4 or int8, as csrc/blocks.h describes it, to [n_outputs, n_inputs]."""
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
    """Return a back end, a matrix, and the float64 weight and bias that the matrix encodes."""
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
    """On tensor cores, an input times its scale is rounded again, to float16."""
    is_rounded = kind.startswith("int") and dtype != torch.float32
    return 3 * torch.finfo(torch.float16).eps if is_rounded else 1e-5


def product(backend, matrix, x, n_outputs, dtype=None):
    out = x.new_full((len(x), n_outputs + 1), 7.0, dtype=dtype)
    backend.multiply(backend.queue(), out[:, :-1], x, matrix)
    assert (out[:, -1] == 7).all()
    return out[:, :-1]


@KINDS
@DTYPES
@pytest.mark.parametrize(("n_inputs", "n_outputs"), [(1, 1), (77, 33), (200, 170), (2312, 8)])
def test_linear_matches_float64_whatever_the_token_count(cuda, kind, dtype, n_inputs, n_outputs):
    backend, matrix, weight, bias = new_matrix(kind, dtype, n_outputs, n_inputs, n_outputs // 2)
    x = torch.randn(64, n_inputs).to(dtype)
    whole = product(backend, matrix, x.to(cuda), n_outputs)
    assert_rounded(whole, x.double() @ weight.T + bias, rounding_slack(kind, dtype))
    for n_tokens in (0, 1, 3, 8, 9, 33):
        own = product(backend, matrix, x[64 - n_tokens :].to(cuda), n_outputs)
        assert torch.equal(own, whole[64 - n_tokens :])


@KINDS
@SIXTEEN_BITS
@pytest.mark.parametrize("n_tokens", [2, 19])
def test_small_linear_gives_unrounded_float32_on_either_path(each_cuda_path, kind, dtype, n_tokens):
    backend, matrix, weight, _ = new_matrix(kind, dtype, 40, 424, has_bias=False)
    x = torch.randn(n_tokens, 424).to(dtype)
    out = product(backend, matrix, x.to(GPU), 40, torch.float32)
    assert_rounded(out, x.double() @ weight.T, rounding_slack(kind, dtype))


def test_small_products_of_each_shape_of_block(cuda):
    """Each has more stages than its ring, and the last has a tile of each size."""
    for n_tokens, n_inputs in (8, 5000), (20, 128), (70, 2100):
        backend, matrix, weight, bias = new_matrix("exported", torch.float16, 130, n_inputs)
        x = torch.randn(n_tokens, n_inputs).half()
        assert_rounded(product(backend, matrix, x.to(cuda), 130), x.double() @ weight.T + bias)


@pytest.mark.parametrize(
    "formats", [*([kind] for kind in dict.fromkeys(FORMATS + EVERY_LOOP)), *STACKS], ids=str
)
def test_a_files_values_reach_each_kernel_and_look_up_exactly(each_cuda_path, formats):
    parts, expected = random_stack(formats, 70, 168)
    backend = CudaBackend(GPU, torch.float16)
    matrix = backend.matrix(parts, None)
    assert torch.equal(looked_up(matrix, range(70), 168, GPU), expected.float())
    # Between them, the tokens pick every place in a block, and some of each block.
    inputs = torch.arange(32) + torch.randint(5, (32,)) * 32
    inputs = torch.cat([inputs, torch.arange(160, 168)])
    for own in inputs[-8:], inputs[torch.randperm(32)[:8]], inputs:
        found = product(backend, matrix, torch.eye(168)[own].to(GPU), 70)
        assert torch.equal(found.cpu(), expected.float().T[own])


def test_inputs_of_any_alignment_give_the_same_bits_on_tensor_cores(cuda, monkeypatch):
    backend, matrix, weight, bias = new_matrix("dense", torch.bfloat16, 64, 256)
    x = torch.randn(4, 264).bfloat16().to(cuda)[:, 1:257]
    found = product(backend, matrix, x, 64, torch.float32)
    assert_rounded(found, x.cpu().double() @ weight.T + bias)
    assert torch.equal(product(backend, matrix, x.clone(), 64, torch.float32), found)
    use_build("cuda_plain", monkeypatch)  # The plain kernel sums in another order.
    assert not torch.equal(product(CudaBackend(GPU, x.dtype), matrix, x, 64, torch.float32), found)


@KINDS
@pytest.mark.parametrize("n_tokens", [3, 12])
@pytest.mark.parametrize("value", [NAN, float("inf")])
def test_a_token_that_is_not_finite_spoils_no_other(each_cuda_path, kind, n_tokens, value):
    backend, matrix, _, _ = new_matrix(kind, torch.bfloat16, 32, 75)
    x = torch.randn(n_tokens, 80).bfloat16()
    x[1, 5], x[:, 75:] = value, NAN
    is_finite = product(backend, matrix, x.to(GPU)[:, :75], 32).isfinite().cpu()
    assert is_finite.sum(1).tolist() == [32, 0] + [32] * (n_tokens - 2)


@KINDS
@pytest.mark.parametrize("n_tokens", [5, 40, 300])
def test_float16_products_hold_tokens_of_any_size(cuda, kind, n_tokens):
    backend, matrix, weight, _ = new_matrix(kind, torch.float16, 40, 72, has_bias=False)
    sizes = torch.logspace(-20, 20, n_tokens)[:, None]
    x = torch.randn(n_tokens, 72) * sizes
    found = product(backend, matrix, x.to(cuda), 40) / sizes.to(cuda)
    assert_rounded(found, x.double() @ weight.T / sizes, 3 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("torch_gives_float32", [True, False])
@pytest.mark.parametrize("n_tokens", [1, 32, 65, 300])
def test_a_float32_result_never_passes_through_sixteen_bits(
    cuda, n_tokens, torch_gives_float32, monkeypatch
):
    monkeypatch.setattr(cublas, "GIVES_FLOAT32", cublas.GIVES_FLOAT32 and torch_gives_float32)
    backend, matrix, weight, bias = new_matrix("dense", torch.bfloat16, 40, 72)
    x = torch.randn(n_tokens, 72).bfloat16()
    out = product(backend, matrix, x.to(cuda), 40, torch.float32)
    assert_rounded(out, x.double() @ weight.T + bias)
    backend.multiply(backend.queue(), out, x.to(cuda), matrix, adds=True)
    assert_rounded(out, 2 * (x.double() @ weight.T + bias))


@pytest.mark.parametrize(
    ("dtype", "name", "lossy", "exact"),
    [
        (torch.float32, "fp32_precision", "tf32", "ieee"),
        (torch.bfloat16, "allow_bf16_reduced_precision_reduction", True, False),
        (torch.float16, "allow_fp16_reduced_precision_reduction", True, False),
        (torch.float16, "allow_fp16_accumulation", True, False),
    ],
)
def test_cublas_ignores_a_users_choice_of_less_precision_and_leaves_it_set(
    cuda, dtype, name, lossy, exact, monkeypatch, request
):
    settings, seen, mm = torch.backends.cuda.matmul, [], torch.mm

    def noting(*arguments, **keywords):
        seen.append(getattr(settings, name))
        return mm(*arguments, **keywords)

    backend, matrix, weight, _ = new_matrix("dense", dtype, 256, 256, has_bias=False)
    x = torch.randn(128, 256).to(cuda, dtype)
    request.addfinalizer(functools.partial(setattr, settings, name, getattr(settings, name)))
    setattr(settings, name, lossy)
    monkeypatch.setattr(torch, "mm", noting)
    backend.multiply(backend.queue(), out := torch.empty_like(x), x, matrix)
    assert (seen, getattr(settings, name)) == ([exact], lossy)
    assert_rounded(out, x.cpu().double() @ weight.T)


def test_tf32_that_was_set_for_all_of_torch_can_still_be_turned_off(cuda):
    backend, matrix, _, _ = new_matrix("dense", torch.float32, 8, 8)
    with torch.backends.flags(fp32_precision="tf32"):
        product(backend, matrix, torch.randn(70, 8).to(cuda), 8)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"


@pytest.mark.parametrize("n_tokens", [5, 20])
def test_a_masked_token_is_left_as_it_was_whatever_the_weights(device, n_tokens):
    is_cuda = device == "cuda"
    backend = CudaBackend(GPU, torch.bfloat16) if is_cuda else CpuBackend(torch.float16)
    weight, x = torch.randn(40, 12).bfloat16(), torch.randn(n_tokens, 12).bfloat16()
    weight[3] = NAN
    before, mask = torch.randn(n_tokens, 40), torch.arange(n_tokens) % 3
    out, matrix = before.clone().to(device), backend.matrix(weight, None)
    on_device = x.to(device, backend.activation_dtype), matrix
    backend.multiply(backend.queue(), out, *on_device, adds=True, mask=mask.int().to(device))
    assert torch.equal(out.cpu()[mask == 0], before[mask == 0])
    expected = before + x.double() @ weight.double().T
    assert_rounded(out.cpu()[mask != 0, 4:], expected[mask != 0, 4:])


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


class Noting:
    """A queue that notes the names of the kernels that it is given."""

    def __init__(self, queue):
        self._queue, self.calls = queue, []

    def __getattr__(self, kernel):
        self.calls.append(kernel)
        return getattr(self._queue, kernel)


@KINDS
@pytest.mark.parametrize("n_tokens", [64, 65, 256, 257])
def test_only_many_tokens_take_cublas_with_blocks_widened_in_parts(
    cuda, kind, n_tokens, monkeypatch
):
    monkeypatch.setattr(cuda_backend, "_MOST_WIDENED_BYTES", 64 * 37 * 4)
    backend, matrix, weight, bias = new_matrix(kind, torch.float32, 150, 37, 50)
    x, out = torch.randn(n_tokens, 37), torch.full((n_tokens, 150), NAN, device=cuda)
    backend.multiply(queue := Noting(backend.queue()), out, x.to(cuda), matrix)
    assert_rounded(out, x.double() @ weight.T + bias)
    if kind == "dense":
        assert queue.calls == (["linear"] if n_tokens <= 64 else [])
    else:
        assert queue.calls == (["linear"] if n_tokens <= 256 else ["look_up"] * 3)
