"""Wherever Ctrl-C strikes, torch's settings are the caller's again, and no lock stays held."""

import functools

import pytest
import torch

import kvext
from examples.ternary_model import Config, Model
from kvext.ops import cublas, sdpa
from tests.checkpoints import tiny
from tests.editing.faults import stages, watched


def assert_restored_after_each_interrupt(call, settings):
    before = settings()
    call()  # The first call may do more than later ones.
    n_interrupted = 0
    for stage in stages(call):
        numbers = iter(range(stage + 1))

        def on_point(_, numbers=numbers, stage=stage):
            if next(numbers) == stage:
                raise KeyboardInterrupt

        try:
            watched(call, on_point)
        except KeyboardInterrupt:
            n_interrupted += 1
            # This is checked here because the traceback keeps an unfinished context manager open.
            assert settings() == before
    assert n_interrupted > 5
    assert settings() == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_precision_of_products(dtype, request):
    matmul = torch.backends.cuda.matmul
    lossy = {name: value for name, value, _ in cublas._LOSSY_SETTINGS[dtype]}
    lossy = {name: value for name, value in lossy.items() if hasattr(matmul, name)}
    for name, value in lossy.items():
        request.addfinalizer(functools.partial(setattr, matmul, name, getattr(matmul, name)))
        setattr(matmul, name, value)
    x = torch.ones(2, 2, dtype=dtype)
    assert_restored_after_each_interrupt(
        lambda: cublas.multiply(torch.empty_like(x), x, x, None, False),
        lambda: ([getattr(matmul, name) for name in lossy], cublas._settings_lock._is_owned()),
    )


def test_the_choice_of_attention_kernels(cuda):
    x = torch.ones(1, 1, 2, 8, device=cuda)
    assert_restored_after_each_interrupt(
        lambda: sdpa.attend(x, x, x, None),
        lambda: (torch.backends.cuda.cudnn_sdp_enabled(), sdpa._flags_lock._is_owned()),
    )


def test_the_stream_and_autocast(cuda):
    engine = kvext.Engine(tiny("llama").load(cuda))
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        assert_restored_after_each_interrupt(
            engine.has_pending_requests,
            lambda: (torch.cuda.current_stream(), torch.is_autocast_enabled("cuda")),
        )


# Python swallows an error in the finaliser of a generator, and only reports it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_gradients_and_the_modes_of_a_users_own_model():
    model = Model(Config(max_seq_len=24)).train()
    assert_restored_after_each_interrupt(
        lambda: kvext.generate(model, torch.tensor([[1, 2]]), 0),
        lambda: (torch.is_grad_enabled(), [module.training for module in model.modules()]),
    )
