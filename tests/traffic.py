"""What passes between the host and a GPU, real or pretend."""

import contextlib
import warnings

import torch
from torch.overrides import TorchFunctionMode


class Traffic(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.n_waits = self.most_read = 0  # the latter in elements
        self.calls = []  # each torch function, with its arguments

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        self.calls.append((name, arguments, keywords or {}))
        result = function(*arguments, **keywords or {})
        if name in ("cpu", "to", "tolist", "numpy") and arguments[0].is_cuda:
            stays = isinstance(result, torch.Tensor) and result.is_cuda
            self.most_read = max(self.most_read, 0 if stays else arguments[0].numel())
        return result


@contextlib.contextmanager
def watched():
    with warnings.catch_warnings(record=True) as caught, Traffic() as traffic:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield traffic
        finally:
            torch.cuda.set_sync_debug_mode("default")
    traffic.n_waits = sum("called a synchronizing" in str(each.message) for each in caught)
