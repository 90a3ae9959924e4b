"""Fixtures that run one test on each build of the kernels."""

import gc
import os
import signal

import huggingface_hub
import pytest
import torch

from kvext.ops import native, self_check
from kvext.runtime import device_check
from tests.pretend import device as pretend
from tests.pretend.limits import NEED_A_REAL_GPU
from tests.pretend.tensors import GPU

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# As if every fast path had failed the self-check.
CUDA_PLAIN = pytest.param("cuda_plain", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests if there is no real GPU"
    )


def pytest_configure():
    """Let tests raise Ctrl-C even in a shell's background job, which starts with it ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Start the two slowest files first, so that no worker is left to finish one of them alone."""
    items.sort(key=lambda item: item.path.name not in ("test_docs.py", "test_shim.py"))


def pytest_collection_finish():
    """Hide the imported modules from the garbage collector, which many tests call."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _gpu(request):
    """Without a GPU, a test that is marked for one gets the pretend device."""
    if not request.node.get_closest_marker("gpu"):
        yield
    elif not pretend.IS_NEEDED:
        yield
        _leave_a_broken_context(request)
    elif request.config.getoption("--require-gpu", default=False):
        pytest.fail("no CUDA device")
    elif reason := NEED_A_REAL_GPU.get(request.node.originalname):
        pytest.skip(f"needs a real GPU: {reason}")
    else:
        with pretend.plugged_in():
            yield


def _leave_a_broken_context(request):
    """After an illegal access, every CUDA call of the process fails. pytest-xdist reports the test
    whose worker ended, and gives the other tests to a new one."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if hasattr(request.config, "workerinput"):
            os._exit(1)
        raise


def use_build(name, monkeypatch):
    """Route kvext to that build, and return the device that its tensors go on."""
    if name.startswith("cuda"):
        # The self-check is skipped, because it would hide a broken fast path from its tests.
        paths = native.FastPaths() if name == "cuda" else native.PLAIN
        monkeypatch.setattr(self_check, "_found", {GPU: paths})
        monkeypatch.setattr(device_check, "_checked", {GPU})
        return "cuda"
    if name != "cpu":
        if name not in native.INSTRUCTION_SETS:
            pytest.skip(f"this processor lacks {name}")
        monkeypatch.setattr(native, "instruction_set", name)
    return "cpu"


@pytest.fixture(params=["portable", "neon", "avx2", "avx512", CUDA])
def build(request):
    return request.param


@pytest.fixture
def two_threads():
    """`make test` gives torch one thread. A test with this fixture can also show a race."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def device(build, monkeypatch, two_threads):
    """Every build of the kernels."""
    return use_build(build, monkeypatch)


@pytest.fixture(params=["portable", "neon", "avx2", "avx2vnni", "avx512", "avx512vnni"])
def instruction_set(request, monkeypatch, two_threads):
    use_build(request.param, monkeypatch)


@pytest.fixture(params=[CUDA])
def cuda(request, monkeypatch):
    return use_build(request.param, monkeypatch)


@pytest.fixture(params=[CUDA, CUDA_PLAIN])
def each_cuda_path(request, monkeypatch):
    return use_build(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def each_device(request, monkeypatch):
    """The best CPU build, and CUDA. The pretend device makes the second run a slow test."""
    return use_build(request.param, monkeypatch)


@pytest.fixture(scope="module")
def local_ray(tmp_path_factory):
    """A Ray with two CPUs, which talks only to itself."""
    home = tmp_path_factory.getbasetemp() / "home"  # the same each time: Ray keeps a token there
    home.mkdir(exist_ok=True)
    # Without this file, Ray asks the clouds' metadata servers which of them it is on.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", huggingface_hub.constants.HF_HUB_CACHE)
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED", "1")  # or it looks for Prometheus
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: loopback only
        import ray

        ray.init(
            "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=2**27
        )
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        yield ray  # with the settings still in place: Ray Data reads them at each run
        ray.shutdown()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
