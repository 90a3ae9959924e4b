"""Stand-ins for the rest of onnxruntime-genai: what its scripts call, set or name at start-up."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from kvext.checks import checked_flag, checked_float, checked_int, checked_type
from kvext.errors import InputError, shown
from kvext.ops import devices, self_check

# Scripts set these search options. Neither changes a result, here or in onnxruntime-genai.
IGNORED_OPTIONS: dict[str, Any] = {"diversity_penalty": 0.0, "past_present_share_buffer": True}


def ignored_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the search options that have no effect, with their values checked."""
    found: dict[str, Any] = {}
    for name, default in IGNORED_OPTIONS.items():
        if name in options:
            check = checked_flag if isinstance(default, bool) else checked_float
            found[name] = check(name, options[name])
    return found


def checked_provider(name: str) -> str:
    """Return "cpu" or "cuda", for any spelling of those execution providers."""
    checked_type("the provider", name, str, "a string")
    short = name.lower().removesuffix("executionprovider")
    if short not in ("cpu", "cuda"):
        raise InputError(f"the provider is {shown(name)}, but kvext has only 'cpu' and 'cuda'")
    return short


def is_cuda_available() -> bool:
    """Return whether kvext was built with CUDA and has a GPU to run on."""
    device = devices.choose_device("auto")
    return device.type == "cuda" and not self_check.is_ruled_out(device)


def is_dml_available() -> bool:
    """Return False, since kvext has only the CPU and CUDA."""
    return False


is_openvino_available = is_qnn_available = is_webgpu_available = is_dml_available


def get_current_gpu_device_id() -> int:
    return devices.choose_device("cuda").index


def set_current_gpu_device_id(device_id: int) -> None:
    torch.cuda.set_device(devices.choose_device(f"cuda:{checked_int('device_id', device_id)}"))


def register_execution_provider_library(provider: str, path: str) -> None:
    """Load nothing, since the CPU and CUDA are built in. Refuse any other provider."""
    checked_provider(provider)
    checked_type("path", path, str, "a string")


def unregister_execution_provider_library(provider: str) -> None:
    checked_provider(provider)


def set_log_options(**options: bool | str) -> None:
    """Check the options and do nothing, since kvext keeps no log."""
    for name, value in options.items():
        if not isinstance(value, bool | str):
            raise InputError(f"the log option {name} is {shown(value)}, but must be a bool or text")


def set_log_callback(callback: Callable[[str], object] | None) -> None:
    """Check the callback and never call it, since kvext keeps no log."""
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function or None, not {type(callback).__name__}")


def disable_telemetry_events() -> None:
    """Do nothing, since kvext has no telemetry."""


enable_telemetry_events = disable_telemetry_events


class _Missing(type):
    """Makes a class that can be named, as in an annotation, but not used."""

    def __call__(cls, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise NotImplementedError(f"kvext lacks onnxruntime-genai's {cls.__name__}")

    open = open_bytes = __call__


class Audios(metaclass=_Missing):
    """Stands in for onnxruntime-genai's audio, which kvext cannot take."""
