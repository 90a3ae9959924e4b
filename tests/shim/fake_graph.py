"""Stands in for CUDA graph capture. As in a real one, nothing runs while it captures, and a replay
repeats the same launches on the same memory, whatever has changed in Python since."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

calls = None  # while capturing


class Recorder:
    def __init__(self, new_queue):
        self._new_queue = new_queue

    def __getattr__(self, kernel):
        def record(*arguments):
            calls.append(lambda: getattr(self._new_queue(), kernel)(*arguments))

        return record


class _RecordTorch(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        # Under inference mode, composite operators arrive whole.
        if operator.is_view or operator is torch.ops.aten.numpy_T.default:
            return operator(*arguments, **keywords or {})
        assert "out" in keywords, f"{operator} would allocate, or wait for the device"
        calls.append(functools.partial(operator, *arguments, **keywords))
        return keywords["out"]


def capture(launch, device):
    global calls
    calls = recorded = []
    try:
        with _RecordTorch():
            launch()
    finally:
        calls = None

    def replay():
        for call in recorded:
            call()

    return replay
