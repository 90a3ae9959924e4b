"""The block that finishes last reads what all the others have written. A missing fence there would
spoil a rare replay, and compute-sanitizer's racecheck sees only shared memory."""

import pytest
import torch
from torch.nn import functional

from tests.ops.pages import assert_rounded
from tests.ops.test_cuda_linear import new_matrix
from tests.pretend import device as pretend

WIDTH = 4096  # Llama-3-8B's
N_INPUTS = 16  # that the replays take in turn, so that a stale value is a wrong one


@pytest.mark.large
@pytest.mark.parametrize("n_inputs", [4096, 14336], ids=["attention", "mlp"])
@pytest.mark.parametrize("n_tokens", [1, 2])
def test_ten_thousand_replays_give_the_bits_of_a_separate_launch(cuda, n_inputs, n_tokens):
    n_replays = 10_000
    if pretend.IS_NEEDED:  # It runs one block at a time, so it can only rehearse this.
        n_replays, n_inputs = 3, n_inputs // 256
    backend, matrix, weight, _ = new_matrix(
        "dense", torch.bfloat16, WIDTH, n_inputs, has_bias=False
    )
    inputs = torch.randn(N_INPUTS, n_inputs).to("cuda", torch.bfloat16)
    streams, gain = torch.randn(N_INPUTS, WIDTH).to("cuda"), torch.randn(WIDTH).to("cuda")

    def recorded(x, residual):
        update, normed = x.new_empty(2, len(x), WIDTH)
        recorder = backend.recorder()
        recorder.linear(update, x, *matrix)
        recorder.norm(normed, update, residual, gain, None, 1e-5, False, 1)
        return recorder, normed, update

    separate, expected, _held = recorded(inputs, sums := streams.clone())
    backend.replay(separate)
    total = inputs.cpu().double() @ weight.T + streams.cpu()
    assert_rounded(expected, functional.rms_norm(total, [WIDTH], eps=1e-5) * gain.cpu(), 3e-5)

    x, residual = inputs[:n_tokens].clone(), streams[:n_tokens].clone()
    fused, normed, _also_held = recorded(x, residual)
    n_wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for replay in range(n_replays):
        first = replay * n_tokens % N_INPUTS
        own = slice(first, first + n_tokens)
        x.copy_(inputs[own])
        residual.copy_(streams[own])
        backend.replay(fused)
        n_wrong += (normed != expected[own]).any() | (residual != sums[own]).any()
    assert (n_wrong.item(), fused.n_launches, fused.has_graph) == (0, 1, True)
