"""Fixtures that run one test on each build of the kernels."""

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


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
