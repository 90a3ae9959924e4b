"""The fast paths are the default, unless they disagree with torch on the device."""

import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch

from kvext import ops
from kvext.ops import native, self_check
from kvext.ops.native import FastPaths
from tests.checkpoints import NO_EOS, generate, mean_kl, new_generator, random_tokens, tiny
from tests.ops.pages import NAN, Rows
from tests.pretend.tensors import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "_found", {})


def break_path(path, spoil, monkeypatch):
    """Queues that may take that path spoil their results."""

    class Faulty:
        def __init__(self, queue):
            self._queue, self._last_output = queue, None

        def __getattr__(self, name):
            def call(*arguments):
                getattr(self._queue, name)(*arguments)
                if name != "replay":
                    self._last_output = arguments[0]
                if name in (path, "replay"):
                    spoil(self._last_output)

            return call

    def faulty(make, gpu, fast, *rest):
        queue = make(gpu, fast, *rest)
        return Faulty(queue) if getattr(fast, path) else queue

    for name in ("cuda_queue", "cuda_recorder"):
        monkeypatch.setattr(native, name, partial(faulty, getattr(native, name)))


def refuse(_):
    raise RuntimeError("CUDA: operation not supported")


def assert_decodes_rightly():
    checkpoint = tiny("llama3", torch.float16)
    generator = new_generator(checkpoint.load("cuda", "auto"), random_tokens(3), **NO_EOS)
    tokens = generate(generator, 3)
    assert mean_kl([checkpoint.logits(tokens)], generator.get_logits()[0]) < 1e-4


def test_a_sound_device_takes_every_fast_path_in_silence():
    tiny("llama3", torch.float16)
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_decodes_rightly()
    assert self_check._found == {GPU: FastPaths(True, True, True, True)}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("path", "spoil", "message"),
    [
        ("attention", lambda out: out.mul_(1.1), "tensor-core attention kernel differs"),
        ("linear", lambda out: out[-1:, -1:].fill_(NAN), "tensor-core linear kernel differs"),
        ("fusion", lambda out: out[:1].zero_(), "fused linear kernel differs"),
        ("graphs", refuse, r"CUDA graph failed \(CUDA: operation not supported\)"),
    ],
)
def test_a_path_that_disagrees_is_named_once_and_not_taken(path, spoil, message, monkeypatch):
    break_path(path, spoil, monkeypatch)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert_decodes_rightly(), assert_decodes_rightly()
    [warning] = [each for each in caught if each.category is RuntimeWarning]
    assert f"on cuda:0 ({torch.cuda.get_device_name(0)})" in str(warning.message)
    assert self_check._found == {GPU: FastPaths()._replace(**{path: False})}


def test_the_kernels_alone_are_checked_too_but_not_inside_a_capture(monkeypatch):
    rows = Rows([9], 1, 64, torch.float16, "cuda")
    q = torch.ones(1, 1, 64).half().to("cuda")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        ops.decode_attention(q, *rows.arguments)
    assert not self_check._found
    ops.decode_attention(q, *rows.arguments)
    assert self_check._found == {GPU: FastPaths()}


@pytest.mark.large
def test_the_variable_that_once_chose_them_is_still_accepted(tmp_path):
    script = tmp_path / "script.py"
    load = f"kvext.Model({str(tiny('llama').folder)!r}, device='cuda')"
    script.write_text(f"import kvext\nprint({load}.device_type)")
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "tests.pretend", script]
    printed = subprocess.check_output(command, env=os.environ | {"KVEXT_CUDA_EXPERIMENTAL": "1"})
    assert printed.endswith(b"CUDA\n")
