"""Replaces a file whole or not at all, by writing a temporary file beside it and renaming that.

A temporary file is locked for as long as its writer lives. So one that can be locked was left by a
crash, and the next save to its folder removes it.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kvext.checks import checked_path
from kvext.errors import InputError
from kvext.system import files

_TEMPORARY_NAME = ".kvext-{}.tmp"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file to write, which takes the place of `path` if the block ends without an error."""
    target = checked_path("path", path).resolve()
    if os.fspath(path).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
        raise InputError(f"cannot save to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise InputError(f"cannot save to {path}: there is no folder {target.parent}")
    _remove_abandoned(target.parent)
    while True:
        temporary = target.with_name(_TEMPORARY_NAME.format(secrets.token_hex(8)))
        try:
            with files.open_movable(temporary, is_new=True) as file:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    _lock(file.fileno(), blocking=True)
                if not temporary.exists():  # another save removed it just before it was locked
                    continue
                yield file
                file.flush()
                os.fsync(file.fileno())
                files.replace(temporary, target)
                return
        except OSError as error:
            raise OSError(f"cannot save to {path}: {error.strerror or error}") from error
        finally:
            temporary.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    for temporary in folder.glob(_TEMPORARY_NAME.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError), files.open_movable(temporary, is_new=False) as file:
            if _lock(file.fileno(), blocking=False):
                temporary.unlink()


def _lock(descriptor: int, blocking: bool) -> bool:
    import filelock  # It is slow to import, and most programs never save.

    return filelock.lock_descriptor(descriptor, blocking=blocking)
