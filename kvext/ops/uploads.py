"""Copies from the host that do not wait for the device. The source may be reused at once."""

import torch
from torch import Tensor


def upload(target: Tensor, source: Tensor) -> None:
    if target is source:
        return
    if target.is_cuda:
        # A copy from unpinned memory would wait for the GPU. Torch keeps the pinned copy alive
        # until the GPU has read it.
        target.copy_(source.pin_memory(), non_blocking=True)
    else:
        target.copy_(source)


def uploaded(source: Tensor, device: torch.device) -> Tensor:
    target = source if device.type == "cpu" else torch.empty_like(source, device=device)
    upload(target, source)
    return target
