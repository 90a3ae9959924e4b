"""The file that holds a saved generator: written whole or not at all, and checked when read."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from kvext.checks import checked_path
from kvext.errors import InputError
from kvext.settings import parse_object

_FORMAT, _VERSION = "kvext-state", "2"
_READABLE = ("1", "2")


def write(path: str | os.PathLike[str], state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    target = checked_path("path", path).resolve()
    if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
        raise InputError(f"cannot save to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise InputError(f"cannot save to {path}: there is no folder {target.parent}")
    text = json.dumps(state)
    metadata = {"format": _FORMAT, "version": _VERSION, "state": text}
    draft = target.with_name(f".kvext-{secrets.token_hex(8)}.tmp")
    try:
        safetensors.torch.save_file(
            tensors, draft, metadata | {"checksum": _checksum(text, tensors)}
        )
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot save to {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (source := checked_path("path", path)).is_file():
        raise InputError(f"there is no file at {os.fspath(path)!r}")
    try:
        with safetensors.safe_open(source, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise InputError(f"{path} is a safetensors file, but no saved kvext generator")
            if (version := metadata.get("version")) not in _READABLE:
                raise InputError(
                    f"{path} has format version {version!r:.20}, but this kvext reads only "
                    f"up to version {_VERSION}: upgrade kvext"
                )
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged, cut short or no saved generator: {error}") from error
    text = metadata.get("state", "")
    if metadata.get("checksum") != _checksum(text, tensors):
        raise InputError(f"{path} is damaged: its checksum does not match")
    return parse_object(text, f"the state in {path}"), tensors


def is_another_file(path: str) -> bool:
    """Whether saving there would replace something that is no saved generator."""
    if not (target := checked_path("path", path)).is_file():
        return False
    try:
        with safetensors.safe_open(target, "pt") as file:
            return bool((file.metadata() or {}).get("format") != _FORMAT)
    except safetensors.SafetensorError:
        return True


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        described = [name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        digest.update(json.dumps(described).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
