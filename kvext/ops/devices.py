"""Turns a model's `device` and `dtype` arguments into a back end."""

import re

import torch

from kvext.checks import checked_choice, checked_type
from kvext.errors import InputError, shown
from kvext.ops import native
from kvext.ops.backend import Backend
from kvext.ops.cpu import CpuBackend
from kvext.ops.cuda import CudaBackend


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        try:
            return choose_device("cuda")
        except InputError:
            return torch.device("cpu")
    if str(device) in ("cpu", "cpu:0"):
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d{1,9}))?", str(device))
    if not match:
        raise InputError(
            f"device is {shown(device)}, but must be 'auto', 'cpu', 'cuda' or 'cuda:N'"
        )
    if native.has_cuda_build() and not torch.cuda.is_available():
        raise InputError(f"device is {device!r}, but torch {torch.__version__} sees no CUDA device")
    native.cuda_build()  # This raises if kvext was built without CUDA.
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device is {device!r}, but the last is cuda:{count - 1}")
    gpu = torch.device("cuda", index)
    native.require_kernels_for(gpu)
    return gpu


def is_reference_precision(dtype: str | torch.dtype) -> bool:
    checked_type("dtype", dtype, str | torch.dtype, "a string")
    if dtype not in ("auto", "float32", torch.float32):
        raise InputError(f"dtype is {shown(dtype)}, but must be 'auto' or 'float32'")
    return dtype != "auto"


def check_quantize(quantize: str | None) -> None:
    if quantize is not None:
        checked_choice("quantize", quantize, ("int8", "int4"))


def check_cache_dtype(cache_dtype: str) -> None:
    checked_choice("cache_dtype", cache_dtype, ("auto", "int8"))


def backend_for(
    device: torch.device,
    stored: torch.dtype,
    reference_precision: bool,
    n_threads: int,
    quantize: str | None,
) -> Backend:
    if device.type == "cpu":
        kv_dtype = torch.float32 if reference_precision else torch.float16
        return CpuBackend(kv_dtype, n_threads, quantize)
    return CudaBackend(device, torch.float32 if reference_precision else stored, quantize)
