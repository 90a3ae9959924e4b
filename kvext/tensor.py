"""onnxruntime-genai's wrapper for an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvext.checks import as_array


class Tensor:
    """Wraps an array, as `encode_batch` returns it. Any call that takes one also takes an array."""

    def __init__(self, array: Any) -> None:
        self._array = as_array("array", array)
        if self._array.dtype.kind not in "biuf":
            raise TypeError(f"array must hold numbers, not {self._array.dtype}")

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def as_numpy(self) -> NDArray[Any]:
        """Return the array itself, not a copy."""
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)
