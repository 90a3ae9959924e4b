"""Hashes all that a model's K/V depends on, so that no model reads another's pages."""

import dataclasses
import hashlib
import os
import secrets
import time
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvext.disk.folder import Folder
from kvext.ops import native
from kvext.version import __version__

# A file that changed this recently may change again without getting another timestamp. The longer
# time is for file systems that keep only whole seconds.
_SETTLING_NS = 20_000_000
_COARSE_SETTLING_NS = 2_000_000_000


def model_identity(
    folder: Folder, opened: Mapping[Path, os.stat_result], device: torch.device, settings: Any
) -> bytes:
    """Return a hash of every byte of a checkpoint's files, of the settings, and of the kernels.

    `opened` has each file's status from before the weights were read.
    """
    contents = [_file_digest(folder, path, status) for path, status in opened.items()]
    # Other kernels may round in another way.
    kernels = native.instruction_set if device.type == "cpu" else torch.cuda.get_device_name(device)
    return digest_of([__version__, kernels, contents, settings])


def digest_of(value: Any) -> bytes:
    """Hash a structure of records, collections, arrays and plain values, exactly."""
    known: dict[int, bytes] = {}  # by their ids, because layers share large tables

    def digest(value: Any) -> bytes:
        if isinstance(value, torch.Tensor):
            if id(value) not in known:
                data = value.cpu().contiguous().view(-1).view(torch.uint8).numpy()
                known[id(value)] = digest([value.dtype, [*value.shape], data])
            return known[id(value)]
        if isinstance(value, np.ndarray):
            contents = f"{value.dtype}{value.shape}".encode() + value.tobytes()
        elif dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            contents = digest([getattr(value, field.name) for field in fields])
        elif isinstance(value, list | tuple):
            contents = b"".join(map(digest, value))
        elif isinstance(value, frozenset):
            contents = b"".join(sorted(map(digest, value)))
        elif isinstance(value, Mapping):
            contents = digest([*value.items()])
        elif isinstance(value, str | bytes | int | float | Enum | torch.dtype | None):
            contents = repr(value).encode()
        else:
            raise TypeError(f"cannot hash a {type(value).__name__}")
        return hashlib.sha256(f"{type(value).__name__}:".encode() + contents).digest()

    return digest(value)


def _file_digest(folder: Folder, path: Path, status: os.stat_result) -> bytes:
    """Return the hash of the file as it was when it had that status. The folder remembers it.

    If the file has changed since, nobody knows what was loaded, and the result matches no other.
    """
    stamp = _stamp(path, status)
    digest = folder.digest(stamp)
    is_new = digest is None
    started_at = time.time_ns()
    try:
        if digest is None:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        is_unchanged = _stamp(path, path.stat()) == stamp
    except OSError:
        is_unchanged = False
    if digest is None or not is_unchanged:
        return secrets.token_bytes(32)
    is_coarse = status.st_ctime_ns % 1_000_000_000 == 0
    settling = _COARSE_SETTLING_NS if is_coarse else _SETTLING_NS
    if is_new and abs(started_at - status.st_ctime_ns) > settling:
        folder.add_digest(stamp, digest)
    return digest


def _stamp(path: Path, status: os.stat_result) -> bytes:
    """Hash what tells one version of a file from another. No program can set back `st_ctime`."""
    times = status.st_mtime_ns, status.st_ctime_ns
    return digest_of([os.fsencode(path.resolve()), status.st_ino, status.st_size, *times])
