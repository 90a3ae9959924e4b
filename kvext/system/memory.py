"""Address space that costs memory only as it is used."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor

from kvext.checks import ceil_div


def _rounded_up(n_bytes: int, unit: int) -> int:
    return ceil_div(n_bytes, unit) * unit


if sys.platform == "win32":
    import weakref

    from kvext.system import windows

    _COMMIT = 0x1000
    _RESERVE = 0x2000
    _DECOMMIT = 0x4000
    _RELEASE = 0x8000
    _READ_WRITE = 4
    _COMMIT_BYTES = 64 << 20

    class Reservation:
        """Reserves address space, and commits it 64 MiB at a time.

        Windows charges for committed memory whether it is used or not.
        """

        def __init__(self, n_bytes: int) -> None:
            self._address = windows.virtual_alloc(0, n_bytes, _RESERVE, _READ_WRITE)
            buffer = (ctypes.c_uint8 * n_bytes).from_address(self._address)
            # At exit it is left alone: another thread may still be running a kernel in it.
            finalizer = weakref.finalize(buffer, windows.virtual_free, self._address, 0, _RELEASE)
            finalizer.atexit = False
            self._bytes = torch.frombuffer(buffer, dtype=torch.uint8)

        def usable(self, n_bytes: int) -> Tensor:
            usable = self._bytes[: _rounded_up(n_bytes, _COMMIT_BYTES)]
            windows.virtual_alloc(self._address, len(usable), _COMMIT, _READ_WRITE)
            return usable

        def release_after(self, n_bytes: int) -> None:
            start = _rounded_up(n_bytes, mmap.PAGESIZE)
            if start < len(self._bytes):
                windows.virtual_free(self._address + start, len(self._bytes) - start, _DECOMMIT)

else:
    _FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if sys.platform == "linux":
        _FLAGS |= 0x4000  # MAP_NORESERVE, or a fork would need as much memory again
        _RELEASE = mmap.MADV_DONTNEED
    else:
        _RELEASE = mmap.MADV_FREE  # on macOS, MADV_DONTNEED keeps the contents

    class Reservation:
        """Reserves bytes that start as zeros, never move, and last as long as any view of them."""

        def __init__(self, n_bytes: int) -> None:
            self._mapped = mmap.mmap(-1, n_bytes, flags=_FLAGS)
            if sys.platform == "linux":
                # Streaming through small pages loses much of the read bandwidth to TLB misses.
                with contextlib.suppress(AttributeError, OSError):
                    self._mapped.madvise(mmap.MADV_HUGEPAGE)

        def usable(self, n_bytes: int) -> Tensor:
            """Return the first `n_bytes` or more. Raise OSError if there is no memory for them."""
            return torch.frombuffer(self._mapped, dtype=torch.uint8)

        def release_after(self, n_bytes: int) -> None:
            """Free all but the first `n_bytes`. The rest is undefined, and needs `usable` again."""
            start = _rounded_up(n_bytes, mmap.PAGESIZE)
            if start < len(self._mapped):
                self._mapped.madvise(_RELEASE, start)


def reserve(n_bytes: int) -> Tensor:
    """Return zeroed bytes that become resident only once they are written."""
    return Reservation(n_bytes).usable(n_bytes)


def trim_heap() -> None:
    """Ask glibc to return freed memory to the system. Other allocators do that by themselves."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
