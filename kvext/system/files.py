"""Locking a file, and moving or removing one while it is open.

A lock lasts until its file is closed. One that another holds, and that we do not wait for, raises
BlockingIOError. A file is replaced in one step.
"""

import os
import sys
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import ctypes
    import errno
    import msvcrt
    import time

    from kvext.system import windows

    _READ_WRITE, _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 0xC0000000, 7, 1, 3
    _FAIL_AT_ONCE, _EXCLUSIVE, _LOCK_VIOLATION = 1, 2, 33
    _REPLACE_SECONDS = 2

    def open_movable(path: Path, is_new: bool) -> BinaryIO:
        """Windows moves or removes an open file only if all who opened it allowed that."""
        how = _CREATE_NEW if is_new else _OPEN_EXISTING
        handle = windows.create_file(str(path), _READ_WRITE, _SHARE_ALL, None, how, 0, 0)
        return open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "r+b")

    def lock(file: BinaryIO, waits: bool = False) -> None:
        # A lock here also keeps readers out of its bytes, so it takes one far past the file's end.
        overlapped = (ctypes.c_uint64 * 4)(0, 0, 1 << 62, 0)
        flags = _EXCLUSIVE if waits else _EXCLUSIVE | _FAIL_AT_ONCE
        try:
            windows.lock_file(msvcrt.get_osfhandle(file.fileno()), flags, 0, 1, 0, overlapped)
        except OSError as error:
            if error.winerror == _LOCK_VIOLATION:
                raise BlockingIOError(errno.EAGAIN, error.strerror) from None
            raise

    def replace(source: Path, target: Path) -> None:
        """Windows replaces no file that is open. Most readers, such as virus scanners, soon go."""
        end = time.monotonic() + _REPLACE_SECONDS
        while True:
            try:
                return os.replace(source, target)
            except PermissionError as error:
                if time.monotonic() > end:
                    cause = "it is read-only, or another program has it open"
                    raise PermissionError(errno.EACCES, cause) from error
                time.sleep(0.02)

else:
    import fcntl
    from functools import partial

    def open_movable(path: Path, is_new: bool) -> BinaryIO:
        """Opens a file for writing. Only its owner can read a new one."""
        return open(path, "xb" if is_new else "r+b", opener=partial(os.open, mode=0o600))

    def lock(file: BinaryIO, waits: bool = False) -> None:
        fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def replace(source: Path, target: Path) -> None:
        """Whoever has the target open goes on reading the old file."""
        os.replace(source, target)
