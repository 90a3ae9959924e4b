"""A pretend cuda:0: marked host tensors, and the CUDA module as the shim builds it."""

import contextlib
import contextvars
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import kvext
from kvext.ops import native
from tests.pretend.tensors import PretendTensors, memory
from tests.shim import build

NAME = "pretend device"
IS_NEEDED = not torch.cuda.is_available()
# Transformers reads these to choose how it runs experts. The clock is in kHz, and the bus in bits.
_PROPERTIES = SimpleNamespace(major=9, minor=0, memory_clock_rate=2619000, memory_bus_width=5120)


class _Event:
    def __init__(self, enable_timing=False):
        pass

    def record(self):
        self._time = time.perf_counter()

    def synchronize(self):
        PretendTensors.wait()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1e3


class _Stream:
    """Only a name: all work is done by the time that its call returns."""

    synchronize = staticmethod(PretendTensors.wait)

    def __init__(self):
        self.cuda_stream = id(self)


_current_stream = contextvars.ContextVar("stream", default=_Stream())  # noqa: B039  (it is shared)


@contextlib.contextmanager
def _on_stream(stream):
    before = _current_stream.set(stream)
    try:
        yield
    finally:
        _current_stream.reset(before)


_TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_name": lambda device=None: NAME,
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_properties": lambda device=None: _PROPERTIES,
    "current_stream": lambda device=None: _current_stream.get(),
    "Stream": _Stream,
    "stream": _on_stream,
    "set_stream": _current_stream.set,
    "is_current_stream_capturing": lambda: False,
    "synchronize": lambda device=None: PretendTensors.wait(),
    "set_sync_debug_mode": lambda mode: setattr(PretendTensors, "warns_of_waits", mode == "warn"),
    "empty_cache": lambda: None,
    "mem_get_info": lambda device=None: (memory.total - memory.used, memory.total),
    "memory_allocated": lambda device=None: memory.used,
    "memory_stats": lambda: {"requested_bytes.all.allocated": memory.ever_allocated},
    "Event": _Event,
}


def use_module(module, patch):
    patch.setitem(sys.modules, "kvext.ops._cuda", module)
    patch.setattr(kvext.ops, "_cuda", module, raising=False)


@contextlib.contextmanager
def plugged_in():
    run = threading.Thread._bootstrap_inner  # A subclass may replace `run` itself.

    def run_with_the_device(thread):  # a mode holds only for the thread that entered it
        with PretendTensors():
            run(thread)

    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in _TORCH_CUDA.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(threading.Thread, "_bootstrap_inner", run_with_the_device)
        patch.setattr(native, "has_cuda_build", lambda: True)
        use_module(build.module("plain"), patch)
        with PretendTensors():
            yield
