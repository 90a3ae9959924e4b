"""The queue for tensors that belong to no model."""

import torch

from kvext.errors import InputError
from kvext.ops import native, self_check


def queue(device: torch.device) -> native.Kernels:
    """Return a queue that runs kernels on torch's threads, or on its current CUDA stream."""
    if device.type == "cpu":
        return native.cpu_queue(torch.get_num_threads())
    if device.type != "cuda":
        raise InputError(f"the pages are on {device}, but kvext runs on cpu and cuda")
    native.require_kernels_for(device)
    return native.cuda_queue(device, self_check.fast_paths(device))
