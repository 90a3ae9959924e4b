"""Finds the OpenMP runtime that torch has loaded, and never loads another."""

import contextlib
import ctypes
import functools
import sys
from typing import Any

import torch


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    if sys.platform == "win32":
        from kvext.system import windows

        for name in "libiomp5md.dll", "libomp.dll":
            with contextlib.suppress(OSError):
                return [ctypes.CDLL(name, handle=windows.module_handle(name))]
        return []
    # Looking up a symbol in torch's library also searches the libraries that it links.
    own = ctypes.CDLL(torch._C.__file__)
    # On Linux, torch's own calls go first to what is global, such as a runtime in LD_PRELOAD.
    return [ctypes.CDLL(None), own] if sys.platform == "linux" else [own]


def function(name: str) -> Any:
    """Return that OpenMP function, or None if torch's runtime lacks it or torch has no OpenMP."""
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            return library[name]
    return None


def address_of(name: str) -> int:
    return ctypes.cast(function(name), ctypes.c_void_p).value or 0
