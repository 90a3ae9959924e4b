"""A linear layer for a few tokens, beside torch's product with 16-bit weights."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.micro.harness import Call, Harness, Result
from kvext.ops import devices
from kvext.ops.backend import Matrix
from kvext.ops.native import Kernels


def _ours(queue: Kernels, out: torch.Tensor, x: torch.Tensor, matrix: Matrix) -> Call:
    def call() -> torch.Tensor:
        queue.linear(out, x, *matrix)
        return out

    out.zero_()
    return call


def measure(
    harness: Harness, n_outputs: int, n_inputs: int, token_counts: Sequence[int]
) -> Iterator[Result]:
    device, peer = devices.choose_device(harness.device), "cuBLAS" if harness.is_cuda else "torch"
    weight = torch.empty(n_outputs, n_inputs, dtype=torch.bfloat16, device=device).normal_()
    for kind, most_error in {"bfloat16": 0.005, "int8": 0.015, "int4": 0.12}.items():
        quantize = kind if kind.startswith("int") else None
        backend = devices.backend_for(device, weight.dtype, False, 0, quantize)
        matrix = backend.matrix(weight.cpu(), None)
        for n_tokens in token_counts:
            narrow = torch.randn(n_tokens, n_inputs, device=device).bfloat16()
            x = narrow.to(backend.activation_dtype)
            out, expected = x.new_empty(n_tokens, n_outputs), x.double() @ weight[-256:].double().T

            def check(
                found: torch.Tensor, expected: torch.Tensor = expected, most: float = most_error
            ) -> None:
                error = (found[:, -256:] - expected).norm() / expected.norm()
                assert error < most, f"a relative error of {error:.1e}"

            makers = {
                name: partial(_ours, queue, out, x, matrix)
                for name, queue in harness.queues().items()
            }
            makers[peer] = partial(partial, torch.mm, narrow, weight.T)
            case = {"weights": kind, "outputs": n_outputs, "inputs": n_inputs, "tokens": n_tokens}
            result = Result("linear", case, backend.weight_bytes, {peer: weight.nbytes})
            yield harness.compare(result, makers, check)
