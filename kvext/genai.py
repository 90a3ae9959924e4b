"""The rest of onnxruntime-genai's module: what scripts call at start-up, or name at import."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from kvext.checks import checked_int, checked_type
from kvext.config import checked_provider
from kvext.errors import InputError, shown
from kvext.ops import devices, self_check


def is_cuda_available() -> bool:
    """Whether kvext was built with CUDA and has a GPU to run on."""
    device = devices.choose_device("auto")
    return device.type == "cuda" and not self_check.is_ruled_out(device)


def is_dml_available() -> bool:
    """kvext has only the CPU and CUDA."""
    return False


is_openvino_available = is_qnn_available = is_webgpu_available = is_dml_available


def get_current_gpu_device_id() -> int:
    return devices.choose_device("cuda").index


def set_current_gpu_device_id(device_id: int) -> None:
    torch.cuda.set_device(devices.choose_device(f"cuda:{checked_int('device_id', device_id)}"))


def register_execution_provider_library(provider: str, path: str) -> None:
    """The CPU and CUDA are built in, so nothing is loaded. Any other provider is refused."""
    checked_provider(provider)
    checked_type("path", path, str, "a string")


def unregister_execution_provider_library(provider: str) -> None:
    checked_provider(provider)


def set_log_options(**options: bool | str) -> None:
    """Has no effect: kvext keeps no log."""
    for name, value in options.items():
        if not isinstance(value, bool | str):
            raise InputError(f"the log option {name} is {shown(value)}, but must be a bool or text")


def set_log_callback(callback: Callable[[str], object] | None) -> None:
    """It is never called: kvext keeps no log."""
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function or None, not {type(callback).__name__}")


def disable_telemetry_events() -> None:
    """Has no effect: kvext has no telemetry."""


enable_telemetry_events = disable_telemetry_events


class _Missing(type):
    """A class that can be named, as in an annotation, but not used."""

    def __call__(cls, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise NotImplementedError(f"kvext lacks onnxruntime-genai's {cls.__name__}")

    open = open_bytes = __call__


class Images(metaclass=_Missing): ...


class Audios(metaclass=_Missing): ...
