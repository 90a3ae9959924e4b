"""Checks the types, shapes and values of a saved state's tensors as they are read.

The file's checksum only detects damage. A file that was made by hand can have a valid checksum and
still hold wrong values.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.saving.state_file import Streamed
from kvext.settings import Settings

Ints = NDArray[np.int32]


class StoredTensors:
    """Returns the file's tensors if their types, shapes and values are as the caller expects.

    In an expected shape, None allows any size.
    """

    def __init__(self, tensors: Mapping[str, Streamed], state: Settings) -> None:
        self._tensors = tensors
        self.error = state.error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Streamed:
        found = self._tensors.get(name)
        if found is None:
            raise self.error(f"the tensor {name} is missing")
        fits = len(found.shape) == len(shape) and all(
            expected in (None, size) for expected, size in zip(shape, found.shape, strict=True)
        )
        if not fits or found.dtype not in dtypes:
            raise self.error(
                f"{name} is {found.dtype} {list(found.shape)}, "
                f"but must be {dtypes[0]} {list(shape)}"
            )
        return found

    def floats(self, name: str, *shape: int | None) -> NDArray[np.float32] | None:
        if name not in self:
            return None
        return self.tensor(name, (torch.float32,), *shape).whole().numpy()

    def ints(self, name: str, length: int | None, low: int, end: int) -> Ints:
        values: Ints = self.tensor(name, (torch.int32,), length).whole().numpy()
        outside = values[(values < low) | (values >= end)]
        if outside.size:
            raise self.error(f"{name} holds {outside[0]}, outside {low} to {end - 1}")
        return values

    def ascending(self, name: str, length: int | None, end: int) -> list[int]:
        values = self.ints(name, length, 0, end)
        if np.any(np.diff(values) <= 0):
            raise self.error(f"{name} does not ascend")
        return list(values.tolist())
