"""A saved state's tensors. Anyone can write a good checksum, so each is checked as it is taken."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from kvext.saving.state_file import Streamed
from kvext.settings import Settings

Ints = NDArray[np.int32]


class StoredTensors:
    """In a shape, a size of None is free."""

    def __init__(self, tensors: Mapping[str, Streamed], state: Settings) -> None:
        self._tensors, self.error = tensors, state.error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Streamed:
        if (found := self._tensors.get(name)) is None:
            raise self.error(f"the tensor {name} is missing")
        sizes = zip(shape, found.shape, strict=False)
        fits = len(found.shape) == len(shape) and all(own in (None, size) for own, size in sizes)
        if not fits or found.dtype not in dtypes:
            raise self.error(
                f"{name} is {found.dtype} {list(found.shape)}, "
                f"but must be {dtypes[0]} {list(shape)}"
            )
        return found

    def floats(self, name: str, *shape: int | None) -> NDArray[np.float32] | None:
        return self.tensor(name, (torch.float32,), *shape).whole().numpy() if name in self else None

    def ints(self, name: str, length: int | None, low: int, end: int) -> Ints:
        values: Ints = self.tensor(name, (torch.int32,), length).whole().numpy()
        if (outside := values[(values < low) | (values >= end)]).size:
            raise self.error(f"{name} holds {outside[0]}, outside {low} to {end - 1}")
        return values

    def ascending(self, name: str, length: int | None, end: int) -> list[int]:
        values = self.ints(name, length, 0, end)
        if np.any(np.diff(values) <= 0):
            raise self.error(f"{name} does not ascend")
        return list(values.tolist())
