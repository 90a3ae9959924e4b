"""Reads tensors from a checkpoint's safetensors files, sharded or not."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from kvext.errors import InputError
from kvext.loading.source import Source

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = _WHOLE, _INDEX
_BYTES_PER_MAPPING = 32 << 20


class SafetensorsFiles:
    """Finds each tensor's file, and reads the tensor when it is asked for."""

    def __init__(self, source: Source) -> None:
        self._paths: dict[str, Path] = {}
        self._opened: dict[Path, Any] = {}
        self._n_bytes_read = 0  # from those
        names = _file_names(source)
        source.fetch(names)
        for name in names:
            path = source.file(name)
            try:
                with _open(path) as file:
                    self._paths.update(dict.fromkeys(file.keys(), path))
            except safetensors.SafetensorError as error:
                raise source.damaged(name, error) from error

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __getitem__(self, name: str) -> Tensor:
        path = self._paths[name]
        if path not in self._opened:
            self._opened[path] = _open(path)
        tensor: Tensor = self._opened[path].get_tensor(name)
        # A file's pages leave memory only with the last tensor of their mapping. But each opening
        # parses the whole header. So a few tensors share each mapping.
        self._n_bytes_read += tensor.nbytes
        if self._n_bytes_read >= _BYTES_PER_MAPPING:
            self._opened = {}
            self._n_bytes_read = 0
        return tensor


def _file_names(source: Source) -> list[str]:
    if source.has(_WHOLE):
        return [_WHOLE]
    if not source.has(_INDEX):
        remedy = source.choices() or (
            "kvext reads weights only from safetensors files, which transformers' save_pretrained "
            f"writes{'' if source.is_local else '; if it has one, check the network'}"
        )
        raise InputError(f"found neither {_WHOLE} nor {_INDEX} in {source.name}; {remedy}")
    shards = source.settings(_INDEX).section("weight_map")
    return sorted({shards.text(tensor) for tensor in shards.values})


def _open(path: Path) -> Any:
    return safetensors.safe_open(path, "pt")
