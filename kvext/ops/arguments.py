"""Checks of the tensors that torch works on before a native kernel sees them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvext.checks import INT32_MAX, checked_type
from kvext.errors import InputError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PAGE_AXES = ("n_pages", "n_kv_heads", "page_size", "head_dim")

_INT32_MIN = -INT32_MAX - 1
_INDEX_TYPES = (torch.int32, torch.int64)


def check_type(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    checked_type(name, tensor, Tensor, "a torch.Tensor")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, not sparse")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def check_shape(
    name: str, tensor: Tensor, axes: Mapping[str, int | None], device: torch.device
) -> None:
    """Check a tensor's device, and the size of each of its axes. None allows any size."""
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but must be on {device} with the pages")
    pairs = zip(tensor.shape, axes.values(), strict=False)
    if tensor.dim() != len(axes) or any(wanted not in (None, size) for size, wanted in pairs):
        sizes = ", ".join("any" if size is None else str(size) for size in axes.values())
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(axes)}] = [{sizes}]"
        )


def saturated(name: str, indices: Tensor) -> Tensor:
    """Return indices as int32. One that does not fit becomes the nearest that does."""
    check_type(name, indices, *_INDEX_TYPES)
    if indices.dtype == torch.int32:
        return indices
    return indices.clamp(_INT32_MIN, INT32_MAX).int().contiguous()


def narrowed(name: str, indices: Tensor) -> Tensor:
    """Return indices as int32. One that does not fit raises on the CPU, and becomes -1 on CUDA."""
    nearest = saturated(name, indices)
    if nearest is indices:
        return indices
    is_outside = nearest != indices
    if not indices.is_cpu:
        return nearest.masked_fill(is_outside, -1)
    refuse_any(name, indices, is_outside, "must fit in 32 bits")
    return nearest


def refuse_any(name: str, values: Tensor, is_bad: Tensor, limit: str) -> None:
    """Raise an error that names the first bad value, if there is one. This is for the CPU."""
    if is_bad.any():
        index = is_bad.nonzero()[0].tolist()
        raise InputError(f"{name}{index} is {int(values[tuple(index)])}, but {limit}")
