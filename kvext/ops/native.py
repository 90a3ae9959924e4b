"""Loads the native modules, and makes their queues."""

import functools
import importlib.util
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from kvext.errors import InputError
from kvext.ops import _cpu
from kvext.system import openmp

if TYPE_CHECKING:
    from kvext.ops import _cuda
    from kvext.ops._cpu import Kernels as Kernels
else:
    Kernels = Any

_OLDEST_GPU = (8, 0)
MAX_HEAD_DIM = 512
BLOCK_INPUTS = _cpu.BLOCK_INPUTS
PANEL_WIDTH = _cpu.PANEL_WIDTH
INSTRUCTION_SETS = _cpu.instruction_sets()
instruction_set = INSTRUCTION_SETS[-1]
SHARES_THREADS = _cpu.use_openmp(openmp.address_of)  # whether kernels run on torch's threads
# How CUDA's `choose` takes one row's sampling parameters, as in csrc/cuda/kernels.h.
RULE = np.dtype(
    [("uniform", "f8"), ("top_p", "f8"), ("seed", "u8")]
    + [(name, "f4") for name in ("penalty", "temperature", "min_p", "offset")]
    + [(name, "i4") for name in ("allowed", "penalised", "banned", "top_k", "samples", "n_ranked")]
)


class FastPaths(NamedTuple):
    """The optimisations that a CUDA queue may use. Each has a plain fallback."""

    attention: bool = True  # on tensor cores
    linear: bool = True  # on tensor cores
    fusion: bool = True
    graphs: bool = True


PLAIN = FastPaths(attention=False, linear=False, fusion=False, graphs=False)


@functools.cache
def has_cuda_build() -> bool:
    return importlib.util.find_spec("kvext.ops._cuda") is not None


def cuda_build() -> str:
    """Load the CUDA module and return a description of its build. Raise if there is none."""
    if not has_cuda_build():
        raise InputError(
            "this kvext was built without CUDA: reinstall it with nvcc on the PATH, under Linux"
        )
    from kvext.ops import _cuda

    return _cuda.BUILD


def old_driver() -> str | None:
    """Return what to tell the user, if NVIDIA's driver is too old for this build's CUDA runtime."""
    from kvext.ops import _cuda

    # A driver runs any runtime of its own major version, and all earlier ones.
    major, minor = divmod(_cuda.driver_version() // 10, 100)
    needed = _cuda.runtime_version() // 1000
    if major >= needed:
        return None
    return (
        f"NVIDIA's driver supports CUDA {major}.{minor}, but kvext was built with CUDA {needed}; "
        f"update the driver, or reinstall kvext with the nvcc of CUDA {major}"
    )


@functools.cache
def has_kernels_for(gpu: torch.device) -> bool:
    return has_cuda_build() and torch.cuda.get_device_capability(gpu) >= _OLDEST_GPU


def require_kernels_for(gpu: torch.device) -> None:
    if not has_kernels_for(gpu):
        cuda_build()  # This raises if kvext was built without CUDA.
        major, minor = torch.cuda.get_device_capability(gpu)
        raise InputError(f"{gpu} has compute capability {major}.{minor}, but kvext needs 8.0")


def cpu_queue(n_threads: int, attends_in_integers: bool = False) -> _cpu.Queue:
    return _cpu.Queue(n_threads, instruction_set, attends_in_integers)


def cpu_recorder(attends_in_integers: bool = False) -> _cpu.Queue:
    """Return a queue that keeps its kernels for `replay` instead of running them."""
    return _cpu.Queue(None, instruction_set, attends_in_integers)


class Workspace:
    """Scratch memory for CUDA kernels. It only grows, so a steady loop allocates nothing.

    It may be freed while a launch is still running, because torch's allocator reuses memory only
    after the stream's earlier work.
    """

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._memory: torch.Tensor | None = None

    def __call__(self, n_bytes: int) -> int:
        """Return the address of at least `n_bytes` of device memory."""
        if self._memory is None or n_bytes > self._memory.nbytes:
            self._memory = torch.empty(n_bytes, dtype=torch.uint8, device=self._gpu)
        return self._memory.data_ptr()


def current_stream(gpu: torch.device) -> int:
    stream: int = torch.cuda.current_stream(gpu).cuda_stream
    return stream


def cuda_queue(gpu: torch.device, fast: FastPaths) -> "_cuda.Queue":
    from kvext.ops import _cuda

    return _cuda.Queue(current_stream(gpu), gpu.index, fast, Workspace(gpu), 0)


def cuda_recorder(
    gpu: torch.device, fast: FastPaths, workspace: Workspace, counter: torch.Tensor
) -> "_cuda.Queue":
    """Return a queue that keeps its kernels for `replay` instead of running them.

    `counter` is one int32 zero. A kernel's blocks count with it to find which finishes last.
    """
    from kvext.ops import _cuda

    return _cuda.Queue(None, gpu.index, fast, workspace, counter.data_ptr())
