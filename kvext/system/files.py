"""Opens a file so that it can be moved while open, replaces one, and keeps a folder private."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import errno
    import msvcrt
    import time

    from kvext.system import windows

    _READ_WRITE = 0xC0000000
    _SHARE_ALL = 7
    _CREATE_NEW = 1
    _OPEN_EXISTING = 3
    _REPLACE_SECONDS = 2

    def open_movable(path: Path, is_new: bool) -> BinaryIO:
        """Open a file for writing, and let it be moved or removed, which Windows would forbid."""
        how = _CREATE_NEW if is_new else _OPEN_EXISTING
        handle = windows.create_file(str(path), _READ_WRITE, _SHARE_ALL, None, how, 0, 0)
        return open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "r+b")

    def replace(source: Path, target: Path) -> None:
        """Move `source` over `target`, and wait a little for the target's readers to close it.

        Windows replaces no file that is open. Most readers, such as virus scanners, are soon done.
        """
        deadline = time.monotonic() + _REPLACE_SECONDS
        while True:
            try:
                return os.replace(source, target)
            except PermissionError as error:
                if time.monotonic() > deadline:
                    cause = "it is read-only, or another program has it open"
                    raise PermissionError(errno.EACCES, cause) from error
                time.sleep(0.02)

    def check_private_folder(path: Path) -> None:
        """Do nothing: on Windows, a folder gets its access list when it is made."""

else:
    from functools import partial

    def open_movable(path: Path, is_new: bool) -> BinaryIO:
        """Open a file for writing. Only its owner can read a new one."""
        return open(path, "xb" if is_new else "r+b", opener=partial(os.open, mode=0o600))

    def replace(source: Path, target: Path) -> None:
        """Move `source` over `target`. Whoever has the target open still reads the old file."""
        os.replace(source, target)

    def check_private_folder(path: Path) -> None:
        """Make the folder private to this user, or raise an OSError if another user owns it."""
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if status.st_mode & 0o077:
            path.chmod(status.st_mode & 0o700)
