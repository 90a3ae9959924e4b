"""Address space that costs memory only as it is used."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor


def _rounded_up(n_bytes: int, unit: int) -> int:
    return -(-n_bytes // unit) * unit


if sys.platform == "win32":
    import weakref

    from kvext.system import windows

    _COMMIT, _RESERVE, _DECOMMIT, _RELEASE, _READ_WRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4
    _COMMIT_BYTES = 64 << 20

    class Reservation:
        """Windows charges for committed memory, used or not, so we commit 64 MiB at a time."""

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

        def release_behind(self, n_bytes: int) -> None:
            if (start := _rounded_up(n_bytes, mmap.PAGESIZE)) < len(self._bytes):
                windows.virtual_free(self._address + start, len(self._bytes) - start, _DECOMMIT)

else:
    _FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if sys.platform == "linux":
        _FLAGS |= 0x4000  # MAP_NORESERVE, or a fork would need as much memory again
        _RELEASE = mmap.MADV_DONTNEED
    else:
        _RELEASE = mmap.MADV_FREE  # on macOS, MADV_DONTNEED keeps the contents

    class Reservation:
        """Bytes that start as zeros and never move. They last while any view of them does."""

        def __init__(self, n_bytes: int) -> None:
            self._mapped = mmap.mmap(-1, n_bytes, flags=_FLAGS)
            if sys.platform == "linux":
                # Streaming through small pages loses much of the read bandwidth to TLB misses.
                with contextlib.suppress(AttributeError, OSError):
                    self._mapped.madvise(mmap.MADV_HUGEPAGE)

        def usable(self, n_bytes: int) -> Tensor:
            """The first `n_bytes` or more. Raises OSError if the system has no memory for them."""
            return torch.frombuffer(self._mapped, dtype=torch.uint8)

        def release_behind(self, n_bytes: int) -> None:
            """Bytes after the first `n_bytes` become undefined, and need `usable` again."""
            if (start := _rounded_up(n_bytes, mmap.PAGESIZE)) < len(self._mapped):
                self._mapped.madvise(_RELEASE, start)


def reserve(n_bytes: int) -> Tensor:
    """Zeroed bytes that become resident only once they are written."""
    return Reservation(n_bytes).usable(n_bytes)


def trim_heap() -> None:
    """Has glibc return freed memory to the system. Other allocators need no asking."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
