"""The safetensors file that holds a saved generator, with a checksum.

The safetensors library would hold a second copy of all the K/V in memory. So this module writes
and reads the format itself, a piece of a tensor at a time.
"""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import safetensors
import torch
from torch import Tensor

from kvext.checks import checked_path
from kvext.errors import InputError
from kvext.settings import parse_object

_FORMAT = "kvext-state"
_VERSION = "4"
_VERSION_WITHOUT_IMAGES = "3"  # so that earlier releases can read such a file
_READABLE_VERSIONS = ("1", "2", "3", "4")
_PIECE_BYTES = 1 << 20
_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "I8": torch.int8,
}


class Streamed(NamedTuple):
    """Stands for a tensor, and fetches it in pieces along its first axis."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    fetch: Callable[[slice], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Streamed":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.__getitem__)

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> Tensor:
        return self.fetch(slice(0, self.shape[0]))

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        if self.n_bytes:
            size = max(_PIECE_BYTES * self.shape[0] // self.n_bytes, 1)
            for first in range(0, self.shape[0], size):
                piece = slice(first, min(first + size, self.shape[0]))
                yield piece, self.fetch(piece)


def write(file: BinaryIO, state: dict[str, Any], tensors: Mapping[str, Streamed]) -> None:
    text = json.dumps(state)
    version = _VERSION if "images" in state else _VERSION_WITHOUT_IMAGES
    type_names = {dtype: name for name, dtype in _TYPES.items()}
    entries = {}
    offset = 0
    for name, tensor in sorted(tensors.items()):
        entries[name] = {
            "dtype": type_names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.n_bytes],
        }
        offset += tensor.n_bytes

    def header(checksum: str) -> bytes:
        metadata = {"format": _FORMAT, "version": version, "state": text, "checksum": checksum}
        data = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
        data += b" " * (-len(data) % 8)
        return len(data).to_bytes(8, "little") + data

    # The header holds the checksum, so it is written last. Every checksum has the same length.
    file.seek(len(header(hashlib.sha256().hexdigest())))
    checksum = _checksum(text, tensors, file.write)
    file.seek(0)
    file.write(header(checksum))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], dict[str, Streamed]]]:
    """Verify a saved file, and yield its state and its tensors, to be read inside the block."""
    source = checked_path("path", path)
    if not source.is_file():
        raise InputError(f"there is no file at {os.fspath(path)!r}")
    with source.open("rb") as file:
        try:
            safetensors.safe_open(source, "numpy")  # this checks the header against the size
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{path} is damaged, cut short or no saved generator: {error}"
            ) from error
        header_size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(header_size))
        metadata = entries.pop("__metadata__", None) or {}
        start = file.tell()
        if metadata.get("format") != _FORMAT:
            raise InputError(f"{path} is a safetensors file, but no saved kvext generator")
        version = metadata.get("version")
        if version not in _READABLE_VERSIONS:
            raise InputError(
                f"{path} has format version {version!r:.20}, but this kvext reads only "
                f"up to version {_VERSION}: upgrade kvext"
            )
        for name, entry in entries.items():
            if not isinstance(entry, dict) or entry["dtype"] not in _TYPES or not entry["shape"]:
                raise InputError(f"{path} is damaged: {name:.100} has a wrong type or shape")
        tensors = {name: _stored(file, start, entry) for name, entry in entries.items()}
        text = metadata.get("state", "")
        if metadata.get("checksum") != _checksum(text, tensors):
            raise InputError(f"{path} is damaged: its checksum does not match")
        yield parse_object(text, f"the state in {path}"), tensors


def _stored(file: BinaryIO, start: int, entry: dict[str, Any]) -> Streamed:
    dtype = _TYPES[entry["dtype"]]
    shape = tuple(entry["shape"])

    def fetch(piece: slice) -> Tensor:
        found = torch.zeros(piece.stop - piece.start, *shape[1:], dtype=dtype, device="cpu")
        if found.numel():
            file.seek(start + entry["data_offsets"][0] + piece.start * found[0].nbytes)
            file.readinto(_bytes(found))  # type: ignore[attr-defined]
        return found

    return Streamed(dtype, shape, fetch)


def is_another_file(path: str) -> bool:
    """Return whether saving there would replace a file that is not a saved generator."""
    target = checked_path("path", path)
    if not target.is_file():
        return False
    try:
        with safetensors.safe_open(target, "pt") as file:
            return bool((file.metadata() or {}).get("format") != _FORMAT)
    except safetensors.SafetensorError:
        return True


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _checksum(
    text: str, tensors: Mapping[str, Streamed], write: Callable[[memoryview], object] | None = None
) -> str:
    """Return the checksum. With `write`, also write each piece, so that a save reads it once."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        described = [name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        digest.update(json.dumps(described).encode())
        for _, piece in tensor.pieces():
            data = _bytes(piece)
            digest.update(data)
            if write is not None:
                write(data)
    return digest.hexdigest()
