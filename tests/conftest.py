"""Fixtures that run one test on each build of the kernels."""

import huggingface_hub
import pytest
import torch

from kvext.ops import devices, graph, native
from kvext.ops.cuda import CudaBackend
from tests.shim import build as shim
from tests.shim import fake_graph

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# With tensor cores and graphs.
EXPERIMENTAL = ["shim_experimental", pytest.param("cuda_experimental", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests instead of skipping"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("no CUDA device")


def use_build(name, monkeypatch):
    """Routes kvext to that build, and returns the device that its tensors go on."""
    name, _, flavour = name.partition("_")
    monkeypatch.setattr(native, "experimental", bool(flavour))
    if name == "shim":
        monkeypatch.setattr(graph, "capture", fake_graph.capture)
        monkeypatch.setattr(native, "queue", shim.queue)
        monkeypatch.setattr(
            devices,
            "backend_for",
            lambda device, stored, exact, *_: CudaBackend(
                device, torch.float32 if exact else stored
            ),
        )
    elif name not in ("cpu", "cuda"):
        if name not in native.INSTRUCTION_SETS:
            pytest.skip(f"this processor lacks {name}")
        monkeypatch.setattr(native, "instruction_set", name)
    return "cuda" if name == "cuda" else "cpu"


@pytest.fixture(params=["portable", "avx2", "avx512", "shim", CUDA])
def build(request):
    return request.param


@pytest.fixture
def device(build, monkeypatch):
    """Every build of the kernels."""
    return use_build(build, monkeypatch)


@pytest.fixture(params=["portable", "avx2", "avx2vnni", "avx512", "avx512vnni"])
def instruction_set(request, monkeypatch):
    use_build(request.param, monkeypatch)


@pytest.fixture(params=EXPERIMENTAL)
def experimental(request, monkeypatch):
    return use_build(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "shim", CUDA, EXPERIMENTAL[1]])
def each_backend(request, monkeypatch):
    """The best CPU build, and the CUDA back end."""
    return use_build(request.param, monkeypatch)


@pytest.fixture(params=["cpu", CUDA])
def each_device(request):
    """For tests too long for the shim."""
    return request.param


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
