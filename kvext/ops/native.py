"""Loads the native modules, and picks the one for a device."""

import functools
import importlib.util
import os
from typing import TYPE_CHECKING, Any

# Torch comes first, so that our OpenMP calls bind to the runtime that it has loaded.
import torch

from kvext.errors import InputError
from kvext.ops import _cpu

if TYPE_CHECKING:
    from kvext.ops._cpu import Kernels as Kernels
else:
    Kernels = Any

_OLDEST_GPU = (8, 0)
MAX_HEAD_DIM = 256
BLOCK_INPUTS = _cpu.BLOCK_INPUTS
PANEL_WIDTH = _cpu.PANEL_WIDTH
INSTRUCTION_SETS = _cpu.instruction_sets()
instruction_set = INSTRUCTION_SETS[-1]
# Tensor cores and graphs: only a GPU can prove them, and none has yet.
experimental = os.environ.get("KVEXT_CUDA_EXPERIMENTAL") == "1"


@functools.cache
def has_cuda_build() -> bool:
    return importlib.util.find_spec("kvext.ops._cuda") is not None


def cuda_build() -> str:
    """Loads the CUDA module, and describes it."""
    if not has_cuda_build():
        raise InputError("this kvext was built without CUDA: reinstall it with nvcc on the PATH")
    from kvext.ops import _cuda

    return _cuda.BUILD


@functools.cache
def has_kernels_for(gpu: torch.device) -> bool:
    return has_cuda_build() and torch.cuda.get_device_capability(gpu) >= _OLDEST_GPU


def require_kernels_for(gpu: torch.device) -> None:
    if not has_kernels_for(gpu):
        cuda_build()
        major, minor = torch.cuda.get_device_capability(gpu)
        raise InputError(f"{gpu} has compute capability {major}.{minor}, but kvext needs 8.0")


def recorder() -> _cpu.Queue:
    """A CPU queue that keeps its kernels for `replay` instead of running them."""
    return _cpu.Queue(instruction_set, 0)


def cpu_queue(n_threads: int) -> _cpu.Queue:
    return _cpu.Queue(instruction_set, n_threads)


class Workspace:
    """Scratch memory for CUDA kernels. It only grows, so a steady loop allocates nothing."""

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=torch.int32, device=device)

    def __call__(self, n_bytes: int) -> torch.Tensor:
        if n_bytes > self._memory.nbytes:
            self._memory = self._memory.new_empty(-(-n_bytes // 4096), 1024)
        return self._memory


def queue(device: torch.device, workspace: Workspace | None = None) -> Kernels:
    """Runs kernels on torch's threads, or on its current stream."""
    if device.type == "cpu":
        return cpu_queue(torch.get_num_threads())
    if device.type != "cuda":
        raise InputError(f"the pages are on {device}, but kvext runs on cpu and cuda")
    require_kernels_for(device)
    from kvext.ops import _cuda

    stream = torch.cuda.current_stream(device).cuda_stream
    return _cuda.Queue(device.index, stream, experimental, workspace or Workspace(device))
