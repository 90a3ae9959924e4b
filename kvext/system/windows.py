"""The functions of Windows that Python's library does not wrap."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint32, c_void_p, c_wchar_p
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *arguments: Any, failure: int = 0) -> Callable[..., int]:
    """Wrap a function of kernel32, so that it raises OSError where it would return `failure`."""
    native = _kernel32[name]
    native.restype = result
    native.argtypes = arguments

    def call(*values: object) -> int:
        returned = native(*values)
        if returned == failure:
            raise ctypes.WinError(ctypes.get_last_error())
        return int(returned)

    return call


_Handle = ctypes.c_ssize_t
_Word = c_uint32
virtual_alloc = _function("VirtualAlloc", c_size_t, c_size_t, c_size_t, _Word, _Word)
virtual_free = _function("VirtualFree", c_int, c_size_t, c_size_t, _Word)
memory_status = _function("GlobalMemoryStatusEx", c_int, c_void_p)
module_handle = _function("GetModuleHandleW", _Handle, c_wchar_p)
create_file = _function(
    "CreateFileW", _Handle, c_wchar_p, _Word, _Word, c_void_p, _Word, _Word, _Handle, failure=-1
)
