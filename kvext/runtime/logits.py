"""Logits that stay on their device until their values are needed."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Logits = NDArray[np.float32]


class RowLogits:
    """Holds the logits that follow one token, [vocab_size], on the device that computed them.

    Sampling runs on that device too, so a step on a GPU never reads `values`.
    """

    def __init__(self, stored: Tensor | Logits) -> None:
        self.stored = stored
        self.is_on_gpu = not isinstance(stored, np.ndarray)

    @property
    def values(self) -> Logits:
        """The logits on the host. Each read of a GPU's logits copies them."""
        return self.stored if isinstance(self.stored, np.ndarray) else self.stored.cpu().numpy()


def split_rows(logits: Tensor) -> list[RowLogits]:
    return [RowLogits(row) for row in (logits if logits.is_cuda else logits.numpy())]
