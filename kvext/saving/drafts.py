"""Replacing a file whole or not at all, through a draft beside it."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kvext.checks import checked_path
from kvext.errors import InputError
from kvext.system import files

_DRAFT = ".kvext-{}.tmp"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft is locked while its writer lives, so one that can be locked was left by a crash."""
    target = checked_path("path", path).resolve()
    if os.fspath(path).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
        raise InputError(f"cannot save to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise InputError(f"cannot save to {path}: there is no folder {target.parent}")
    _remove_abandoned(target.parent)
    while True:
        draft = target.with_name(_DRAFT.format(secrets.token_hex(8)))
        try:
            with files.open_movable(draft, is_new=True) as file:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    files.lock(file, waits=True)
                if not draft.exists():  # another save removed it just before it was locked
                    continue
                yield file
                file.flush()
                os.fsync(file.fileno())
                files.replace(draft, target)
                return
        except OSError as error:
            raise OSError(f"cannot save to {path}: {error.strerror or error}") from error
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError), files.open_movable(draft, is_new=False) as file:
            files.lock(file)
            draft.unlink()
