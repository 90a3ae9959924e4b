"""The fast paths are the default, and CUDA is used at all, only if they agree with the CPU."""

import re
import warnings
from functools import partial

import pytest
import torch

import kvext
from kvext import ops
from kvext.cli.main import main
from kvext.ops import cublas, native, sdpa, self_check
from kvext.ops.native import FastPaths
from kvext.runtime import device_check
from tests.checkpoints import NO_EOS, generate, mean_kl, new_generator, random_tokens, tiny
from tests.ops.pages import NAN, Rows
from tests.pretend.tensors import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "_found", {})
    monkeypatch.setattr(device_check, "_checked", set())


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
@pytest.mark.slow
def test_a_path_that_disagrees_is_named_once_and_not_taken(path, spoil, message, monkeypatch):
    break_path(path, spoil, monkeypatch)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert_decodes_rightly(), assert_decodes_rightly()
    [warning] = [each for each in caught if each.category is RuntimeWarning]
    assert f"on cuda:0 ({torch.cuda.get_device_name(0)})" in str(warning.message)
    assert self_check._found == {GPU: FastPaths()._replace(**{path: False})}


def break_kernel(kernel, spoil, monkeypatch, is_broken=lambda fast: True):
    """Make that kernel spoil its first argument, in the queues whose paths make it `is_broken`."""

    class Faulty:
        def __init__(self, queue):
            self._queue = queue

        def __getattr__(self, name):
            def call(*arguments):
                getattr(self._queue, name)(*arguments)
                if name == kernel:
                    spoil(arguments[0])

            return call

    def faulty(gpu, fast):
        return Faulty(make(gpu, fast)) if is_broken(fast) else make(gpu, fast)

    make = native.cuda_queue
    monkeypatch.setattr(native, "cuda_queue", faulty)


def assert_is_ruled_out(message):
    checkpoint = tiny("llama")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = checkpoint.load("auto")
        assert not kvext.is_cuda_available()
    [warning] = caught
    assert warning.category is RuntimeWarning
    assert re.search(rf"cannot use cuda:0 .*{message}.*runs on the CPU", str(warning.message))
    assert model.device_type == "CPU"
    checkpoint.assert_exact(new_generator(model, random_tokens(5)))
    with pytest.raises(ValueError, match=message):
        checkpoint.load("cuda")
    with pytest.raises(ValueError, match=message):
        kvext.sample(torch.ones(1, 4, device="cuda"))


def test_a_driver_too_old_for_the_build_leaves_auto_on_the_cpu(monkeypatch, capsys):
    from kvext.ops import _cuda

    monkeypatch.setattr(_cuda, "driver_version", lambda: 11040)
    assert_is_ruled_out(r"driver supports CUDA 11\.4, but kvext was built with CUDA 1\d; update")
    main(["info"])
    assert re.search("CUDA device +none, because .*driver", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("attention", "plain attention kernel"),
        ("linear", "plain linear kernel"),
        ("expert_linear", "plain linear kernel"),
        ("add_linear", "plain linear kernel"),
        ("look_up", "plain linear kernel"),
        ("rope_append", "writing of pages"),
        ("compact", "writing of pages"),
        ("mix", "routing of experts"),
        ("delta_rule", "recurrent layer"),
    ],
)
@pytest.mark.slow
def test_a_wrong_plain_kernel_rules_the_device_out(kernel, message, monkeypatch):
    break_kernel(kernel, lambda out: out.mul_(1.1), monkeypatch)
    assert_is_ruled_out(f"its {message} differs")


def test_wrong_sampling_rules_the_device_out(monkeypatch):
    break_kernel("choose", lambda results: results[-1, 0, :1].add_(1), monkeypatch)
    with pytest.raises(ValueError, match="its sampling differs"):
        kvext.sample(torch.ones(1, 4, device="cuda"))
    assert_is_ruled_out("its sampling differs")


def test_a_full_device_is_reported_and_checked_again_later(monkeypatch, capsys):
    def run_out(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        break_kernel("attention", run_out, patch)
        main(["info"])
        assert kvext.is_cuda_available()
    assert "no memory free for the self-check" in capsys.readouterr().out
    assert tiny("llama").load("auto").device_type == "CUDA"


@pytest.mark.parametrize("part", ["attention", "products"])
def test_a_wrong_prefill_rules_the_device_out(part, monkeypatch):
    if part == "attention":
        monkeypatch.setattr(sdpa, "attend", lambda q, *_: q)
    else:
        monkeypatch.setattr(cublas, "multiply", lambda out, *_: out.zero_())
    assert_is_ruled_out("its test model differs")


def test_an_illegal_address_is_not_taken_for_a_slower_path(monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nand some advice")

    def break_the_context(out):
        break_kernel("route", fail, monkeypatch)
        fail(out)

    break_kernel("linear", break_the_context, monkeypatch, lambda fast: fast.linear)
    assert_is_ruled_out(r"tensor-core linear kernel failed \(.*illegal memory access")


def test_fast_paths_that_spoil_only_a_whole_model_give_way_to_the_plain_ones(monkeypatch):
    break_kernel("activate", lambda out: out.zero_(), monkeypatch, lambda fast: fast.graphs)
    with pytest.warns(RuntimeWarning, match="test model differs.*slower path"):
        assert_decodes_rightly()
    assert self_check._found == {GPU: native.PLAIN}


def test_the_kernels_alone_are_checked_too_but_not_inside_a_capture(monkeypatch):
    rows = Rows([9], 1, 64, torch.float16, "cuda")
    q = torch.ones(1, 1, 64).half().to("cuda")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        ops.decode_attention(q, *rows.arguments)
    assert not self_check._found
    ops.decode_attention(q, *rows.arguments)
    assert self_check._found == {GPU: FastPaths()}
